"""A study on disk: an SQLite database of JSON, and a safetensors file for each kept model or checkpoint.

A file is written before the row that names it and removed after, so a kill at any moment leaves at worst
a file too many.
"""

import contextlib
import dataclasses
import itertools
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lanista.errors import LanistaError, UsageError
from lanista.runtime.startup import importing
from lanista.space.decisions import Categorical, Continuous, Decision, Integer
from lanista.study.checks import check_decision, check_facts, check_trials
from lanista.study.folder import storing
from lanista.study.trial import Trial

FORMAT_VERSION = 2
DATABASE = "study.sqlite"
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
    CREATE TABLE decisions (name TEXT PRIMARY KEY, kind TEXT NOT NULL, json TEXT NOT NULL);
    CREATE TABLE trials (number INTEGER PRIMARY KEY, json TEXT NOT NULL);
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_IS_OUR_VIEW = "(type = 'view' AND lower(name) IN ('facts', 'decisions', 'trials'))"
_DEFAULTS = Trial(-1, {}).as_dict()
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Categorical, Integer, Continuous)}


def weights_file(folder: Path, number: int) -> Path:
    return folder / f"weights-{number}.safetensors"


def checkpoint_file(folder: Path, number: int) -> Path:
    return folder / f"checkpoint-{number}.safetensors"


def supernet_file(folder: Path) -> Path:
    return folder / "supernet" / "checkpoint.safetensors"


def stand_alone_folder(folder: Path) -> Path:
    return folder / "retrained"


def is_own_file(name: str) -> bool:
    return re.fullmatch(r"((weights|checkpoint)-\d+|frozen-[0-9a-f]{32})\.safetensors", name) is not None


@dataclasses.dataclass
class Contents:
    facts: dict[str, Any]
    decisions: dict[str, Decision]
    trials: list[Trial]


def read(folder: Path) -> Contents | None:
    """The study in `folder` as of one moment, or None if it holds none yet."""
    try:
        if not (folder / DATABASE).is_file():
            return None
        connection = sqlite3.connect(folder / DATABASE, timeout=30, isolation_level=None)
        with contextlib.closing(connection) as database, importing():
            database.execute("BEGIN")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise UsageError(
                    f"The study in {folder} has format version {version}, and this Lanista reads up to "
                    f"{FORMAT_VERSION}. Upgrade Lanista."
                )
            if not version:
                if database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    raise sqlite3.DatabaseError("another program wrote it")
                return None
            return _contents(database)
    except UsageError:
        raise
    except (sqlite3.Error, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise LanistaError(f"{folder / DATABASE} cannot be read as a study: {error!s:.300}") from None


def _contents(database: sqlite3.Connection) -> Contents | None:
    # A view or a trigger is a program, which might never end.
    if database.execute("SELECT 1 FROM sqlite_master WHERE type = 'trigger' OR " + _IS_OUR_VIEW).fetchone():
        raise ValueError("another program wrote it")
    facts = {name: json.loads(text) for name, text in database.execute("SELECT * FROM facts")}
    decisions = {
        name: check_decision(name, _KINDS[kind](*_decode(json.loads(text))))
        for name, kind, text in database.execute("SELECT * FROM decisions")
    }
    trials: list[Trial] = []
    texts = database.execute("SELECT json FROM trials ORDER BY number")
    while some := texts.fetchmany(500):  # together they parse faster, and share their keys
        first = len(trials)
        for row in json.loads(f"[{','.join(text for (text,) in some)}]"):
            row["choices"] = _decode(row["choices"])
            trials.append(Trial(**row))
        check_trials(trials[first:], first, decisions)
    if not (facts or trials):
        return None
    check_facts(facts, len(trials))
    return Contents(facts, decisions, trials)


class Store:
    """Writes a study. Its user holds the folder's lock, and calls it from one thread at a time."""

    def __init__(self, folder: Path, afresh: bool) -> None:
        self.folder = folder
        self._saved_decisions: set[str] = set()
        with storing(folder), contextlib.ExitStack() as on_error:
            self._open(afresh, on_error)
            on_error.pop_all()

    def _open(self, afresh: bool, on_error: contextlib.ExitStack) -> None:
        folder = self.folder
        if afresh:
            # A folder of that name is ours only beside a supernet.
            inner = [stand_alone_folder(folder)] if supernet_file(folder).exists() else []
            for home, suffix in itertools.product([*inner, folder], ("", "-wal", "-shm")):
                (home / (DATABASE + suffix)).unlink(missing_ok=True)
            if inner:
                supernet_file(folder).unlink()
        self._database = sqlite3.connect(folder / DATABASE, timeout=30, check_same_thread=False)
        on_error.callback(self._database.close)
        if afresh:
            self._database.executescript("PRAGMA synchronous = OFF;" + _SCHEMA)
        self._database.execute("PRAGMA journal_mode = WAL")
        self._database.execute("PRAGMA synchronous = NORMAL")
        if not afresh:
            # Version 2 only adds fields, which have defaults, and states. Older rows stay as they are.
            self._database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def fact(self, name: str) -> Any:
        row = self._database.execute("SELECT json FROM facts WHERE name = ?", (name,)).fetchone()
        return row and json.loads(row[0])

    def set_facts(self, **facts: Any) -> None:
        with storing(self.folder), self._database as database:
            rows = [(name, json.dumps(fact)) for name, fact in facts.items()]
            database.executemany("REPLACE INTO facts VALUES (?, ?)", rows)

    def save(self, trials: Iterable[Trial], decisions: Iterable[Decision] = ()) -> None:
        new = {decision.name: decision for decision in decisions if decision.name not in self._saved_decisions}
        with storing(self.folder), self._database as database:
            for name, decision in new.items():
                text = json.dumps(_encode(dataclasses.astuple(decision)))
                database.execute("REPLACE INTO decisions VALUES (?, ?, ?)", (name, type(decision).__name__, text))
            for trial in trials:
                # Fields that have their defaults are left out, which halves the time to read a large study.
                row = {name: value for name, value in trial.as_dict().items() if value != _DEFAULTS[name]}
                text = json.dumps(row | {"choices": _encode(trial.choices)})
                database.execute("REPLACE INTO trials VALUES (?, ?)", (trial.number, text))
        self._saved_decisions.update(new)

    def remove_unused_files(self, trials: list[Trial]) -> None:
        used = {weights_file(self.folder, trial.number) for trial in trials if trial.has_weights}
        used |= {checkpoint_file(self.folder, trial.number) for trial in trials if trial.state == "paused"}
        for file in self.tensor_files():
            if file not in used:
                file.unlink()

    def tensor_files(self) -> Iterator[Path]:
        pattern = re.compile(r"(weights|checkpoint)-\d+\.safetensors")
        return (file for file in self.folder.iterdir() if pattern.fullmatch(file.name))

    def close(self) -> None:
        # Back to a single file, which opens from a read-only disk. A reader at work prevents that, harmlessly.
        with contextlib.suppress(sqlite3.OperationalError):
            self._database.execute("PRAGMA busy_timeout = 100")
            self._database.execute("PRAGMA journal_mode = DELETE")
        self._database.close()


def _encode(value: Any) -> Any:
    """JSON that keeps tuples apart from lists."""
    if isinstance(value, dict):
        return {"dict": {key: _encode(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        return {"tuple": list(map(_encode, value))}
    return list(map(_encode, value)) if isinstance(value, list) else value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        if "tuple" in value:
            return tuple(map(_decode, value["tuple"]))
        return {key: _decode(item) if type(item) in (dict, list) else item for key, item in value["dict"].items()}
    return list(map(_decode, value)) if isinstance(value, list) else value
