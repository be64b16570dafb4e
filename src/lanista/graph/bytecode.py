"""What a Python function does and which names it uses, whatever lines it stands on."""

import dis
import functools
import hashlib
import os
import site
import sys
import sysconfig
from dataclasses import dataclass
from types import CodeType
from typing import Any

_PADDING = {"NOP", "EXTENDED_ARG", "NOT_TAKEN"}
_WRITES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF"}
_WRITING_METHODS = {"append", "extend", "insert", "pop", "update", "setattr", "train", "eval", "next"}
_LIBRARY_FOLDERS = (
    *(os.path.join(folder, "") for folder in (*site.getsitepackages(), site.getusersitepackages())),
    os.path.join(sysconfig.get_path("stdlib"), ""),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
    "<frozen",
)
# Its spaces are written as a user's are, with their settings in closures.
_ZOO = os.path.join(os.path.dirname(os.path.dirname(__file__)), "zoo", "")


@dataclass(frozen=True)
class Summary:
    digest: str
    global_names: tuple[str, ...]
    attribute_names: tuple[str, ...]
    may_write: bool
    """Whether it assigns to anything but its own variables, or names a method that usually does."""


@functools.lru_cache(maxsize=4096)
def summarise(code: CodeType) -> Summary:
    """Summarise `code` and the functions and classes defined inside it."""
    steps: list[tuple[str, Any]] = []
    global_names: list[str] = []
    attribute_names, may_write = list(code.co_names), False
    instructions = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    for step in instructions:
        operand = step.argval
        if isinstance(operand, CodeType):
            inner = summarise(operand)
            operand = inner.digest
            global_names += inner.global_names
            attribute_names += inner.attribute_names
            may_write |= inner.may_write
        elif step.opcode in dis.hasjrel:
            operand = sum(other.offset < step.argval for other in instructions)
        elif isinstance(operand, frozenset):
            operand = sorted(map(repr, operand))
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.append(operand)
        elif step.opname == "STORE_NAME" and operand == "__firstlineno__":
            steps.pop()
        steps.append((step.opname, operand))
    may_write |= any(name in _WRITES for name, _ in steps) or any(
        name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__")) for name in attribute_names
    )
    digest = hashlib.sha256(repr(steps).encode()).hexdigest()
    return Summary(digest, tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(attribute_names)), may_write)


def is_library_file(filename: str) -> bool:
    return filename.startswith(_LIBRARY_FOLDERS) and not filename.startswith(_ZOO)


@functools.lru_cache(maxsize=4096)
def is_library_module(name: str) -> bool:
    """Whether a module is installed code, as opposed to the user's own."""
    if name == "__main__" or name not in sys.modules:
        return False
    filename = getattr(sys.modules[name], "__file__", None)
    return is_library_file(filename) if filename else name.partition(".")[0] in sys.stdlib_module_names
