"""The problem as a file for other processes."""

from pathlib import Path

from lanista.errors import UsageError
from lanista.graph.bytecode import is_library_module
from lanista.runtime import payloads
from lanista.study.folder import UNFINISHED
from lanista.study.problem import Problem


class Parcel:
    """It is written when it is first wanted."""

    def __init__(self, problem: Problem, folder: Path) -> None:
        self.path, self.is_packed, self._problem = folder / f"workers{UNFINISHED}", False, problem

    def pack(self) -> Path:
        """Call it on the search's own thread, where the user's objects are not changing under it."""
        if not self.is_packed:
            try:
                payloads.write_payload(self._problem, self.path, lambda name: not is_library_module(name))
            except Exception as error:
                self.close()
                raise UsageError(f"it cannot be sent to another process ({error!r})") from error
            self.is_packed = True
        return self.path

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
