"""Searches in processes of their own that start at once, because they are forks of one that has imported everything.

Their workers are forks too, made before the search has any thread or file. Each is a child of its search and runs the
real worker's code from its first line, so only the imports are skipped.
"""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import cloudpickle
import psutil
import torch
import toys

from lanista.runtime import processes

if os.environ.pop("LANISTA_TESTS_WARM_UP", None):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        toys.search(trials=2, fuse="always", path=name)
        toys.search(trials=12, path=name, overwrite=True)


class Process:
    """Runs `function` in the current folder, and in a session of its own. With no `spares`, its workers are fresh."""

    def __init__(self, function, spares=8):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["warm"])
        settings = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "LANISTA_TESTS_WARM_UP": "1"}
        with mock.patch.dict(os.environ, settings, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
            multiprocessing.forkserver.ensure_running()
        self._news, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_main, args=(cloudpickle.dumps(function), spares, theirs))
        self._process.start()
        theirs.close()
        self.pid = self._news.recv()

    @property
    def is_alive(self):
        return self._process.is_alive()

    def end(self, seconds=120):
        """Its exit code, or else the exception that it raised. Also checks that it has left no process behind."""
        self._process.join(seconds)
        has_ended, deadline = not self.is_alive, time.monotonic() + 20
        while (left := self._session()) and has_ended and time.monotonic() < deadline:
            time.sleep(0.02)
        if left:
            os.killpg(self.pid, signal.SIGUSR1)  # for their stacks
            time.sleep(0.5)
            os.killpg(self.pid, signal.SIGKILL)
        assert has_ended, "it hung"
        assert not left, f"it left {left} behind"
        with contextlib.suppress(EOFError):
            return self._news.recv()
        return self._process.exitcode

    def _session(self):
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(pid) == self.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    found.append(pid)
        return found


def run(function, spares=8):
    return Process(function, spares).end()


def _main(pickled, spares, news):
    import faulthandler

    os.setsid()
    faulthandler.register(signal.SIGUSR1)
    idle = []
    for _ in range(spares):
        ours, theirs = multiprocessing.Pipe()
        inherited = [news, ours, *(connection for connection, _ in idle)]
        idle.append((ours, multiprocessing.get_context("fork").Process(target=_spare, args=(theirs, inherited))))
        idle[-1][1].start()
        theirs.close()
    fresh = processes._spawn

    def spawn(environment, *args):
        connection, process = idle.pop() if idle else fresh(environment, *args)
        if isinstance(process, multiprocessing.context.ForkProcess):
            connection.send(args)
        with Path("workers.log").open("a") as log:
            print(process.pid, file=log)
        return connection, process

    processes._spawn = spawn
    try:
        news.send(os.getpid())
        cloudpickle.loads(pickled)()
    except BaseException as error:
        news.send(error)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for connection, _ in idle:
        connection.close()


def _spare(connection, inherited):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for other in inherited:
        other.close()
    with contextlib.suppress(EOFError):
        processes._run(connection, *connection.recv())
