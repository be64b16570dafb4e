"""Loading the object that `file.py:name` stands for."""

import contextlib
import importlib.util
import itertools
import operator
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lanista.errors import UsageError, suggest
from lanista.study.study import Study, load

_TRAINING_CALLS = ("search", "explore", "train")


class _ReachedTraining(BaseException):
    """Not an Exception, so that the script's own handlers let it pass."""


def load_object(spec: str) -> Any:
    """The object called `name` in `file.py:name` or `package.module:name`.

    A file runs as if imported from its own folder, up to any unguarded call that would start training.
    """
    source, _, name = spec.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"Expected file.py:name, such as search.py:network, but got {spec!r}.")
    file = Path(source).expanduser()
    is_module = file.suffix != ".py" and not file.is_file() and all(map(str.isidentifier, source.split(".")))
    if not (is_module or file.is_file()):
        raise UsageError(f"There is no file {file.absolute()}.")
    module, ending = types.ModuleType(source), ""
    try:
        with _as_a_library(source):
            if is_module:
                module = importlib.import_module(source)
            else:
                module = _new_module(file.resolve())
                # From bytes, so that a byte order mark or a declared encoding is honoured.
                exec(compile(file.read_bytes(), str(file.resolve()), "exec", dont_inherit=True), vars(module))
    except _ReachedTraining as call:
        ending = f" before it calls lanista.{call}. Put that call under `if __name__ == '__main__':`"
    except (Exception, SystemExit) as error:
        raise UsageError(f"{source} could not be loaded.\n{_users_traceback(error)}") from error
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        hint = suggest(name, vars(module)) or " It must be defined at the top level, outside any `__main__` block."
        raise UsageError(f"{source} defines no {name!r}{ending}.{'' if ending else hint}") from None


def load_with_space(path: Path, space: str) -> Study:
    builder = load_object(space)
    if not callable(builder):
        raise UsageError(f"--space must name the space that was searched, and {space} is a {type(builder).__name__}.")
    return load(path, builder)


def _new_module(file: Path) -> types.ModuleType:
    """It is registered, as dataclasses need, but never in place of another module."""
    names = (f"{file.stem.replace('.', '_')}{'_' * count}" for count in itertools.count())
    module = types.ModuleType(next(name for name in names if _is_free(name, file)))
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    # It stays, for the imports inside the file's functions.
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    return module


def _is_free(name: str, file: Path) -> bool:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) == str(file)
    found = importlib.util.find_spec(name)
    return found is None or found.origin == str(file)


@contextlib.contextmanager
def _as_a_library(source: str) -> Iterator[None]:
    """The script sees none of our arguments, prints nothing into our JSON, and cannot start training."""
    package, is_loading = sys.modules["lanista"], True

    def stand_in(name: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_loading:
                raise _ReachedTraining(name)
            return getattr(package, name)(*args, **kwargs)

        return call

    real = {name: vars(package)[name] for name in _TRAINING_CALLS if name in vars(package)}
    vars(package).update({name: stand_in(name) for name in _TRAINING_CALLS})
    arguments, sys.argv = sys.argv, [source]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.argv, is_loading = arguments, False
        for name in _TRAINING_CALLS:
            del vars(package)[name]
        vars(package).update(real)


def _users_traceback(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename != __file__ and "importlib" not in frame.filename]
    return "".join([*traceback.format_list(theirs), *traceback.format_exception_only(error)]).rstrip()
