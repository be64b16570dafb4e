"""`Cluster`: devices, and links at two levels."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lanista.errors import UsageError, whole_number
from lanista.planning.files import PathLike, Source, check_keys, write
from lanista.planning.units import amount, milliseconds, rate, size

MOST_DEVICES = 1024


def _text(name: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise UsageError(f"{name} must be a name, not {value!r}.")
    return str(value)


def _count(name: str, value: Any) -> int:
    if whole_number(name, value) > MOST_DEVICES:
        raise UsageError(f"{name} is {value}, and the planner takes at most {MOST_DEVICES} devices.")
    return int(value)


_READERS: dict[str, Any] = {
    "memory": size,
    "speed": lambda name, value: amount(name, value, positive=True),
    "host_bandwidth": lambda name, value: None if value is None else rate(name, value),
    "machine": _text,
    "kind": _text,
    "count": _count,
    "per_machine": _count,
    "bandwidth": rate,
    "latency": milliseconds,
}
_TABLES = {
    "devices": ["memory", "count", "speed", "host_bandwidth", "machine", "per_machine", "kind"],
    "link": ["bandwidth", "latency"],
    "network": ["bandwidth", "latency"],
}
"""The first key of each is required."""


class _WithUnits:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, _READERS[name](name, value))


@dataclass(frozen=True)
class Device(_WithUnits):
    memory: float
    speed: float = 1.0
    """Relative to the device that the profile was made on."""
    host_bandwidth: float | None = None
    """To the memory that activations are offloaded to. Without it, none are."""
    machine: str = ""
    kind: str = "accelerator"


@dataclass(frozen=True)
class Link(_WithUnits):
    """Each pair of devices has its own, which carries one transfer at a time."""

    bandwidth: float
    latency: float = 0.0

    def time(self, count: float) -> float:
        """In ms, for `count` bytes."""
        return self.latency + 1e3 * count / self.bandwidth


@dataclass(frozen=True)
class Cluster:
    devices: Sequence[Device]
    link: Link | None = None
    """Between the devices of a machine."""
    network: Link | None = None
    """Between machines."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", tuple(self.devices))
        _count("The number of devices", len(self.devices))
        machines = len({device.machine for device in self.devices})
        if machines > 1 and self.network is None:
            raise UsageError("the devices are on several machines, so a [network] with a bandwidth is needed.")
        if machines < len(self.devices) and self.link is None:
            raise UsageError("a machine has several devices, so a [link] with a bandwidth is needed.")

    @staticmethod
    def uniform(
        devices: int, memory: float | str, bandwidth: float | str | None = None, host_bandwidth: Any = None
    ) -> "Cluster":
        """Like devices on one machine. Sizes may have units, as in "16GB" and "10GB/s"."""
        if _count("devices", devices) > 1 and bandwidth is None:
            raise UsageError("Several devices need the bandwidth between them, such as 10GB/s.")
        link = None if bandwidth is None else Link(rate("bandwidth", bandwidth))
        return Cluster([Device(size("memory", memory), host_bandwidth=host_bandwidth)] * devices, link)

    def among(self, devices: Iterable[int]) -> Link:
        """The link that limits traffic among two or more devices."""
        link = self.network if len({self.devices[index].machine for index in devices}) > 1 else self.link
        assert link is not None
        return link

    def as_dict(self) -> dict[str, Any]:
        devices: list[dict[str, Any]] = []
        for index, device in enumerate(self.devices):
            if index and device == self.devices[index - 1]:
                devices[-1]["count"] += 1
            else:
                devices.append({"count": 1} | {key: value for key, value in vars(device).items() if value})
        links = {name: dict(vars(link)) for name in ("link", "network") if (link := getattr(self, name))}
        return {"devices": devices, **links}

    def save(self, path: PathLike) -> None:
        content = self.as_dict()
        tables = [("[[devices]]", table) for table in content.pop("devices")]
        tables += [(f"[{name}]", table) for name, table in content.items()]
        blocks = ([head, *(f"{key} = {_toml(value)}" for key, value in table.items())] for head, table in tables)
        write(path, "\n\n".join(map("\n".join, blocks)))

    @staticmethod
    def load(path: PathLike) -> "Cluster":
        """From a TOML file."""
        source = Source(path)
        try:
            with source.parsing():
                content = tomllib.loads(source.text)
        except tomllib.TOMLDecodeError as error:
            cause, _, place = str(error).rpartition(" (at ")
            found = re.match(r"line (\d+)", place)
            line = int(found[1]) if found else source.text.count("\n") + 1
            is_bare = re.search(r"=\s*[\d.]+\s*[A-Za-z]", source.text.split("\n")[line - 1])
            hint = ' A value with a unit needs quotes, as in "16GB".' if is_bare else ""
            raise source.fault(line, f"it is not valid TOML ({cause}).{hint}") from None
        return read_cluster(source, content)


def _toml(value: Any) -> str:
    """JSON's escapes for characters beyond 16 bits are not TOML's, and JSON leaves DEL as it is."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def read_cluster(source: Source, content: Mapping[str, Any]) -> Cluster:
    for name in content:
        with source.at(_line(source, name)):
            check_keys([name], _TABLES)
    tables = content.get("devices")
    if not tables or not isinstance(tables, list):
        raise source.fault(_line(source, "devices"), "a cluster needs one or more [[devices]] tables.")
    devices: list[Device] = []
    for index, table in enumerate(tables):
        values = _values(source, "devices", index, table)
        count, per_machine = values.pop("count", 1), values.pop("per_machine", None)
        machine = values.pop("machine", str(index) if per_machine else "")
        if len(devices) + count > MOST_DEVICES:
            with source.at(_line(source, "devices", index)):
                _count("The number of devices", len(devices) + count)
        for number in range(count):
            devices.append(Device(**values, machine=f"{machine}/{number // per_machine}" if per_machine else machine))
    links = {name: Link(**_values(source, name, 0, content[name])) for name in ("link", "network") if name in content}
    with source.at(_line(source, "devices", len(tables) - 1)):
        return Cluster(devices, **links)


def _values(source: Source, name: str, index: int, table: Any) -> dict[str, Any]:
    with source.at(_line(source, name, index)):
        if not isinstance(table, dict):
            raise UsageError(f"{name} must be a table with a {_TABLES[name][0]}, not {table!r}.")
    values = {}
    for key, value in table.items():
        try:
            check_keys([key], _TABLES[name])
            values[key] = _READERS[key](key, value)
        except UsageError as error:
            raise source.fault(_line(source, name, index, key), error) from None
    with source.at(_line(source, name, index)):
        check_keys(table, _TABLES[name], _TABLES[name][:1])
    return values


def _line(source: Source, table: str, index: int = 0, key: str | None = None) -> int:
    """Where a table, or a key in it, is written. `tomllib` keeps no positions."""
    starts = [match.start() for match in re.finditer(rf"(?m)^[ \t\[\"]*{re.escape(table)}\b", source.text)] or [0]
    place = starts[min(index, len(starts) - 1)]
    if key and (match := re.compile(rf"(?m)^[^#\n]*?\b{re.escape(key)}\"?\s*[=:]").search(source.text, place)):
        place = match.start()
    return source.text.count("\n", 0, place) + 1
