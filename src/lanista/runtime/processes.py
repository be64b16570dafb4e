"""Worker processes that need no `__main__` guard, take lambdas and closures, and die with their parent.

They are fresh interpreters, because a fork inherits locks and thread pools in whatever state they were. This module
does not import PyTorch, so that a Ray actor can tend a worker at little cost.
"""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
from joblib.externals.loky.backend import get_context

from lanista.errors import WorkerError

KILLED = -9
_HUNG_UP, _TERMINATED = -1, -15
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_PR_SET_PDEATHSIG = 1


def job_of(main: Callable[..., None], *args: Any) -> bytes:
    """A worker runs `main(parent, payload, *args)`. `parent` forwards method calls to `serve`; `payload` is a file."""
    start_method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return cloudpickle.dumps((start_method, main, args))


class Worker(ABC):
    """A process, here or on another machine, that works on a job and calls its parent."""

    code: int | None = None
    """Its exit code, once it has ended. None if it was lost with its machine."""

    @property
    def was_killed(self) -> bool:
        """Whether it ended by a signal that may have been somebody else's doing."""
        return self.code in (KILLED, _HUNG_UP, _TERMINATED)

    @property
    def ending(self) -> str:
        if self.code is None or self.code >= 0:
            return f"exited with code {self.code}"
        return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})"

    def serve(self, service: Any) -> None:
        """Answer the worker's calls until it ends."""
        reply = None
        while call := self.exchange(reply):
            reply = getattr(service, call[0])(*call[1])

    def exchange(self, reply: Any) -> tuple[str, tuple[Any, ...]] | None:
        """Answer its last call, if it has made one, and wait for its next. None once it has ended."""
        message = self.relay(pickle.dumps(reply))
        return None if message is None else pickle.loads(message)

    @abstractmethod
    def relay(self, reply: bytes) -> bytes | None:
        """`exchange`, in pickles."""

    @abstractmethod
    def kill(self) -> None:
        """Any thread may call it."""


class LocalWorker(Worker):
    """On Linux it dies with the thread that made it."""

    def __init__(self, job: bytes, payload: Path, gpu: str | None = None) -> None:
        """It sees `gpu` alone, so that the user's "cuda" and "cuda:0" mean that one."""
        environment = _ONE_THREAD | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
        if multiprocessing.current_process().daemon:
            raise WorkerError("a daemon process, such as one of a multiprocessing.Pool, cannot start workers")
        try:
            self._connection, self._process = _spawn(environment, os.getpid(), job, payload)
        except OSError as error:
            raise WorkerError(f"the system would not start another process ({error})") from error
        self._has_called = False

    def relay(self, reply: bytes) -> bytes | None:
        with contextlib.suppress(EOFError, OSError):
            if self._has_called:
                self._connection.send_bytes(reply)
            self._has_called = True
            # A child of the worker may hold the pipe open after the worker has died.
            while (is_readable := self._connection.poll(0.5)) or self._process.is_alive():
                if is_readable:
                    return self._connection.recv_bytes()
        self._connection.close()
        self._process.join(5)
        self.kill()
        self.code = KILLED if self._process.exitcode is None else self._process.exitcode
        return None

    def kill(self) -> None:
        if self._process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, -KILLED)


def _spawn(environment: dict[str, str], *args: Any) -> tuple[Connection, Any]:
    context = get_context("loky")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(theirs, *args), env=environment)
    process.start()
    theirs.close()
    return ours, process


class _Parent:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            # The parent may end this process as soon as it has heard from it.
            sys.stdout.flush()
            message = pickle.dumps((name, args))
            try:
                with self._lock:
                    self._connection.send_bytes(message)
                    reply = self._connection.recv_bytes()
            except (EOFError, OSError):
                os._exit(1)  # the parent has gone, and an exception would be taken for a candidate's
            return pickle.loads(reply)

        return call


def _run(connection: Connection, parent: int, job: bytes, payload: Path) -> None:
    def watch_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    # Ctrl-C reaches the whole process group. A worker that ended first would seem to have crashed.
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform == "linux":  # the thread below cannot run while a hung call holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, -KILLED)
    threading.Thread(target=watch_parent, daemon=True).start()
    start_method, main, args = pickle.loads(job)
    multiprocessing.set_start_method(start_method, force=True)
    main(_Parent(connection), payload, *args)
