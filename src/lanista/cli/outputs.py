"""Checking a command's output files before it does its work."""

import os
from collections.abc import Iterable
from pathlib import Path

from lanista.errors import UsageError


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Each can be written, and would replace neither an input nor another output."""
    taken = {_identity(file): "reads" for file in inputs if file}
    for file in (file.expanduser() for file in outputs if file):
        if os.path.isdir(file):
            raise UsageError(f"{file} cannot be written: it is a folder. Give the name of a file.")
        if not os.path.isdir(file.parent):
            raise UsageError(f"{file} cannot be written: there is no folder {file.parent}.")
        if use := taken.get(_identity(file)):
            raise UsageError(f"Writing {file} would replace a file that this command {use}. Give another name.")
        taken[_identity(file)] = "also writes"


def _identity(file: Path) -> object:
    """The same for all of a file's names."""
    try:
        status = file.expanduser().stat()
        return status.st_dev, status.st_ino
    except OSError:
        return os.path.realpath(file.expanduser())
