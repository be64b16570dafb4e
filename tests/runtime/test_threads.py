import time
from types import SimpleNamespace

import psutil
import pytest

from lanista.runtime.threads import KernelThreads


@pytest.mark.parametrize("memory, most", [(400, 1), (200, 2), (9000, 1)])
def test_jobs_that_run_together_stay_within_half_of_the_free_memory(memory, most, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    running, counts = [], []

    def job(stop):
        running.append(None)
        time.sleep(0.02)
        counts.append(len(running))
        running.pop()

    with KernelThreads(4) as threads:
        for future in [threads.submit(job, memory) for _ in range(6)]:
            future.result()
    assert len(counts) == 6 and max(counts) <= most
