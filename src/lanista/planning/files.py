"""What the files of profiles, clusters and plans have in common. A fault in one is reported with its line."""

import bisect
import contextlib
import io
import json
import json.scanner
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from lanista.errors import UsageError, printable, suggest

PathLike = str | os.PathLike[str]
VERSION = 1
MOST_BYTES = 2**27
_LONGEST_CAUSE = 500


class Record(dict[str, Any]):
    """A JSON object that knows where it began."""

    line = 1


class Source:
    """A text file."""

    def __init__(self, path: PathLike) -> None:
        self.file = Path(path).expanduser()
        try:
            with self.file.open("rb") as opened:
                content = opened.read(MOST_BYTES + 1)
            if len(content) > MOST_BYTES:
                raise UsageError(f"{self.file} is larger than {MOST_BYTES >> 20} MiB, which is the most that is read.")
            self.text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
        except OSError as error:
            raise UsageError(f"{self.file} cannot be read: {error.strerror}.") from None
        except UnicodeDecodeError as error:
            raise self.fault(error.object.count(b"\n", 0, error.start) + 1, "it is not UTF-8 text.") from None

    def fault(self, line: int, cause: object) -> UsageError:
        text, half = printable(str(cause)), _LONGEST_CAUSE // 2  # it may quote any value in the file
        short = text if len(text) <= _LONGEST_CAUSE else f"{text[:half]} ... {text[-half:]}"
        return UsageError(f"{self.file}, line {line}: {short}")

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Python's parsers have two limits that they do not report as errors of syntax."""
        try:
            yield
        except RecursionError:
            raise self.fault(1, "its brackets are nested too deeply.") from None
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            digits = re.search(r"\d{100}", self.text)
            line = self.text.count("\n", 0, digits.start() if digits else 0) + 1
            raise self.fault(line, "a number has too many digits." if digits else error) from None

    @contextlib.contextmanager
    def at(self, line: int) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise self.fault(line, error) from None

    def parsed(self) -> Any:
        """The JSON in the file, with a `Record` for each object."""
        breaks = [match.start() for match in re.finditer("\n", self.text)]

        def parse_object(place: tuple[str, int], *arguments: Any) -> tuple[Record, int]:
            pairs, end = json.decoder.JSONObject(place, *arguments)  # type: ignore[attr-defined]
            record = Record(pairs)
            record.line = bisect.bisect_left(breaks, place[1]) + 1
            if len(record) < len(pairs):
                raise self.fault(record.line, "the object that starts here has a key twice.")
            return record, end

        decoder: Any = json.JSONDecoder(object_pairs_hook=list)
        decoder.parse_object = parse_object
        decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
        try:
            with self.parsing():
                return decoder.decode(self.text)
        except json.JSONDecodeError as error:
            raise self.fault(error.lineno, f"it is not valid JSON ({error.msg}).") from None

    def document(self, kind: str) -> Record:
        """The JSON object in the file, which must be a `kind` in a version that we read."""
        content = self.parsed()
        if not isinstance(content, Record) or content.get("format") != f"lanista {kind}":
            raise self.fault(1, f'it is not a {kind}, which is an object with "format": "lanista {kind}".')
        if content.get("version") != VERSION:
            raise self.fault(1, f"its version is {content.get('version')!r}, and this Lanista reads version {VERSION}.")
        return content

    def records(self, parent: Record, key: str) -> list[Record]:
        found = parent.get(key, [])
        if not isinstance(found, list) or not all(isinstance(item, Record) for item in found):
            raise self.fault(parent.line, f"{key} must be a list of objects.")
        return found


def check_keys(given: Collection[str], known: Collection[str], required: Collection[str] = ()) -> None:
    for key in given:
        if key not in known:
            raise UsageError(f"{key!r} is not known here.{suggest(key, known) or ' Use ' + ', '.join(known) + '.'}")
    for key in required:
        if key not in given:
            raise UsageError(f"{key} is missing.")


def names(what: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise UsageError(f"{what} must be a list of names, not {value!r}.")
    return tuple(value)


def header(kind: str) -> dict[str, Any]:
    return {"format": f"lanista {kind}", "version": VERSION}


def as_json(content: Mapping[str, Any], indent: str = " ") -> str:
    """With a line for each item of a list, so that a person can read and edit it."""

    def text_of(value: Any) -> str:
        if isinstance(value, Mapping):
            return as_json(value, indent + " ")
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"{indent} {json.dumps(item)}" for item in value) + f"\n{indent}]"
        return json.dumps(value)

    lines = (f"{indent}{json.dumps(key)}: {text_of(value)}" for key, value in content.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent[1:]}}}"


def write(path: PathLike, text: str) -> None:
    try:
        Path(path).expanduser().write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
