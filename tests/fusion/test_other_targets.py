"""The kernels' tests again, compiled differently."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}


@pytest.mark.parametrize("settings", [AVX2, {"NUMBA_BOUNDSCHECK": "1"}], ids=["avx2", "bounds checked"])
def test_kernels(settings):
    if settings is AVX2 and platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 processor")
    files = sorted(Path(__file__).parent.glob("test_kernels_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-m", "not cuda", *files]
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]


def test_bounds_checking_catches_a_kernel_that_strays():
    script = """
import numpy as np
from lanista.fusion.compiled import lanes, program
rows = np.array([5])
call = lanes.move_rows, (program.Slot(64), program.Slot(64), rows, rows, 1, 0, 0)
program.Program([call], []).run(1, {})
"""
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "a kernel went outside its operand" in run.stderr
