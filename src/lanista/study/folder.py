"""The folder of a run: one writer at a time, and files that appear whole or not at all."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from lanista.errors import UsageError

PathLike = str | os.PathLike[str]
UNFINISHED = ".lanista-tmp"


def fresh_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs"))


def absolute(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, which the system releases however this process ends."""
    import filelock

    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / "lanista.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(
            f"Another run is writing to {folder}. Wait for it or use another path; to use more cores, give "
            "one search more workers."
        ) from None
    except OSError as error:
        raise UsageError(f"path must be a folder that can be written to, which {folder} is not. ({error})") from None
    with lock:
        for leftover in folder.glob(f"*{UNFINISHED}"):
            leftover.unlink()
        yield


def write_whole(file: Path, content: bytes) -> None:
    unfinished = file.with_name(file.name + UNFINISHED)
    unfinished.write_bytes(content)
    unfinished.replace(file)
