"""Running a function on several ranks of this machine, or of a Ray cluster. The calling process is rank 0."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from lanista.errors import UsageError, WorkerError
from lanista.runtime import payloads, processes, ray_cluster
from lanista.runtime.collectives import joining
from lanista.runtime.collectives.group import Group
from lanista.runtime.collectives.meetings import Board, ClusterMeeting, LocalMeeting, Meeting
from lanista.runtime.cores import core_count
from lanista.runtime.failures import Failure

Result = TypeVar("Result")


def on_ranks(
    work: Callable[[Group], Result],
    size: int | None,
    is_own_module: Callable[[str], bool],
    *,
    needs_network: bool = False,
    timeout: float = joining.TIMEOUT,
    backend: ray_cluster.Backend = "local",
    uses_gpus: bool = False,
) -> Result:
    """Run `work` on `size` ranks, and return this one's result. Under torchrun, those are the ranks that exist.

    Otherwise each new worker gets a copy of `work`, and the first error of any is raised here. On Ray they are a
    placement group, with a core each, or a GPU if `uses_gpus`.
    """
    is_on_ray = ray_cluster.checked_backend(backend) == "ray"
    if joining.is_one_of_several_ranks():
        with _announcing_errors(joining.join(timeout)) as group:
            if size not in (None, group.size):
                raise UsageError(
                    f"workers={size}, but this job has {group.size} ranks. Leave workers out to use them all."
                )
            return work(group)
    size = size or (ray_cluster.capacity("GPU" if uses_gpus else "CPU") if is_on_ray else core_count())
    if size <= 1:
        return work(Group(0, [0]))
    with contextlib.ExitStack() as stack:
        payload = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lanista-"))) / "work"
        try:
            payloads.write_payload(work, payload, is_own_module)
        except Exception as error:
            raise UsageError(f"The model and task must be sent to other processes, but cannot be: {error!r}") from error
        meeting: Meeting
        if is_on_ray:
            meeting = ClusterMeeting(size, timeout)
            places = stack.enter_context(ray_cluster.reserved(size - 1, uses_gpus, timeout))
            shipment = ray_cluster.Shipment(payload)
        else:
            meeting = LocalMeeting(size, timeout, payload.with_name("store"), needs_network or uses_gpus)
        workers = stack.enter_context(_Workers(meeting))
        for rank in range(1, size):
            job = processes.job_of(_serve, meeting, rank)
            if is_on_ray:
                workers.add(ray_cluster.RayWorker(job, shipment, places[rank - 1]))
            else:
                workers.add(processes.LocalWorker(job, payload))
        workers.await_start()
        payload.unlink()  # so that a kill leaves no copy of the data behind
        with meeting.group(0, workers, ray_cluster.own_node() if is_on_ray else None) as group:
            result = work(group)
            group.barrier()
            return result


@contextlib.contextmanager
def _announcing_errors(group: Group) -> Iterator[Group]:
    try:
        yield group
    except BaseException as error:
        group.abort(f"Rank {group.rank} raised {error!r}.")
        raise
    finally:
        group.close()


class _Workers(Board):
    """Ranks 1 and up. When one fails, the rest are killed, which also ends rank 0's waits."""

    def __init__(self, meeting: Meeting) -> None:
        super().__init__()
        self._meeting = meeting
        self._workers: list[processes.Worker] = []
        self._threads: list[threading.Thread] = []
        self._started, self._lock = threading.Semaphore(0), threading.Lock()
        self._first_error: BaseException | None = None
        self._is_over = False

    def __enter__(self) -> "_Workers":
        return self

    def add(self, worker: processes.Worker) -> None:
        self._workers.append(worker)
        self._threads.append(threading.Thread(target=self._attend, args=(len(self._workers),), daemon=True))
        self._threads[-1].start()

    def await_start(self) -> None:
        for _ in self._workers:
            if not self._started.acquire(timeout=max(self._meeting.timeout, joining.TIMEOUT)) or self._first_error:
                raise WorkerError("A worker did not start.")

    def started(self, rank: int) -> ray_cluster.Node | None:
        self._started.release()
        return getattr(self._workers[rank - 1], "node", None)

    def failed(self, rank: int, failure: Failure) -> None:
        failure.error.add_note(f"Raised in rank {rank}.")
        self._end(failure.error)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        # A broken connection is felt here a moment before its cause is known.
        deadline = time.monotonic() + self._meeting.seconds_to_learn_a_cause
        while isinstance(error, RuntimeError | WorkerError) and not self._is_over and time.monotonic() < deadline:
            time.sleep(0.02)
        self._end(None)
        for worker in self._workers:  # also any that was added after the first error
            worker.kill()
        for thread in self._threads:
            thread.join()
        if self._first_error is not None and isinstance(error, RuntimeError | WorkerError):
            raise self._first_error from None

    def _attend(self, rank: int) -> None:
        worker = self._workers[rank - 1]
        try:
            worker.serve(self)
        except Exception as error:
            return self._end(error)
        if worker.code != 0:
            hint = " It may have run out of memory." * (worker.code == processes.KILLED)
            self._end(WorkerError(f"Rank {rank} {worker.ending}.{hint}"))

    def _end(self, error: BaseException | None) -> None:
        with self._lock:
            if self._is_over:
                return
            self._is_over, self._first_error = True, error
        self._meeting.abort()
        self.close()
        for worker in self._workers:
            worker.kill()
            self._started.release()


def _serve(parent: Any, payload: Path, meeting: Meeting, rank: int) -> None:
    with contextlib.ExitStack() as stack:
        try:
            work = payloads.read_payload(payload)
            meeting.arrive(rank)
            group = stack.enter_context(meeting.group(rank, parent, parent.started(rank)))
            work(group)
            group.barrier()
        except BaseException as error:
            # Before the group is closed, or another rank might report its broken connection first.
            parent.failed(rank, Failure.of(error))
