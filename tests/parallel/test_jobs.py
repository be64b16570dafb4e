"""The methods among ranks that were started as torchrun would. A rank takes seconds to start, so they share jobs."""

from pathlib import Path

import pytest
import ranks
import toys


@pytest.mark.parametrize("machines", [[0, 0], [0, 1, 0], [0, 0, 0, 0]])
def test_every_rank_of_a_job_ends_as_a_serial_run_would(machines, tmp_path):
    files = [
        str(Path(__file__).with_name(f"test_{name}.py")) for name in ("data_parallel", "parameter_server", "averaging")
    ]
    script = f"""
        import runpy
        for file in {files!r}:
            runpy.run_path(file)["check_as_rank"](rank, {len(machines)})
    """
    for process in ranks.start_job(script, machines, tmp_path):
        toys.output_of(process)
