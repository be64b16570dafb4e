"""The folder of a run: one writer at a time, and files that appear whole or not at all."""

import contextlib
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lanista.errors import StorageError, UsageError

PathLike = str | os.PathLike[str]
UNFINISHED = ".lanista-tmp"


def study_folder(path: PathLike | None) -> Path:
    """The one that the user named, or else a new one in runs/."""
    if path is not None:
        return absolute(path)
    try:
        Path("runs").mkdir(exist_ok=True)
        return absolute(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs"))
    except OSError as error:
        raise UsageError(f"No folder for the study can be made in runs/ ({error}). Give a path.") from None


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
        with storing(folder):
            for leftover in folder.glob(f"*{UNFINISHED}"):
                leftover.unlink()
        yield


@contextlib.contextmanager
def storing(folder: Path) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except (OSError, sqlite3.OperationalError) as error:
        raise StorageError(
            f"{folder} cannot be written to ({error}). If the disk is full or read-only, mend that or move the "
            "folder, and run the same call again: it resumes from what was stored."
        ) from None


def write_whole(file: Path, content: bytes | Callable[[Path], None]) -> None:
    """`content` may be a function that writes it."""
    unfinished = file.with_name(file.name + UNFINISHED)
    with storing(file.parent):
        try:
            content(unfinished) if callable(content) else unfinished.write_bytes(content)
            unfinished.replace(file)
        except OSError:
            unfinished.unlink(missing_ok=True)  # on a full disk, the database needs its room
            raise
