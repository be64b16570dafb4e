"""`Plan`: which device runs which nodes, and a table of operations that repeats every period."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lanista.errors import UsageError, one_of, whole_number
from lanista.planning.cluster import Cluster, read_cluster
from lanista.planning.files import PathLike, Record, Source, as_json, check_keys, header, names, write
from lanista.planning.units import amount

KINDS = ("forward", "backward", "send", "return", "offload", "prefetch", "weight", "reduce", "update")
UPDATES = ("flush", "two-version", "stash")


class Stage(NamedTuple):
    """Any set of nodes, as long as no edge leads to an earlier stage. A device may hold many stages."""

    nodes: tuple[str, ...]
    devices: tuple[int, ...]
    """Its replicas, which take batches in turn. Two stages have the same devices, or none in common."""
    recompute: bool = False
    offload: bool = False


class Operation(NamedTuple):
    kind: str
    stage: int
    batch: int
    start: float
    """In ms. A batch may take longer than a period, so it may exceed the period."""
    duration: float = 0.0


class Usage(NamedTuple):
    """Of one device."""

    memory: float
    """At its peak, in bytes."""
    idle: float
    """In ms per period."""


@dataclass(frozen=True, repr=False)
class Plan:
    """See docs/planning.md."""

    cluster: Cluster
    stages: Sequence[Stage]
    operations: Sequence[Operation]
    period: float
    batches: int
    """How many enter in each period. With a flush, they are the micro-batches of one step."""
    schedule: str
    updates: str
    """One of `UPDATES`. Only a flush gives the gradients of the plain loop."""
    batch_size: int | None = None
    usage: Sequence[Usage] = ()
    lower_bound: float = 0.0
    """On the time per batch of any plan with the same options."""
    notes: Sequence[str] = ()
    flushed: "Plan | None" = None
    """Beside a plan with stale weights, the best one without."""
    allows_staleness: bool = False
    """Whether its schedule was asked for by name. If not, training takes the flushed one."""

    @property
    def time_per_batch(self) -> float:
        return self.period / self.batches

    @property
    def stale_weights(self) -> bool:
        return self.updates != "flush"

    @property
    def gap(self) -> float:
        """The most, as a share of its time, that any other plan could save."""
        return max(0.0, 1 - self.lower_bound / self.time_per_batch)

    def as_dict(self) -> dict[str, Any]:
        facts = "period batches time_per_batch lower_bound gap schedule updates stale_weights batch_size".split()
        facts.append("allows_staleness")
        return {
            **header("plan"),
            **{name: getattr(self, name) for name in facts},
            "notes": list(self.notes),
            "cluster": self.cluster.as_dict(),
            "usage": [usage._asdict() for usage in self.usage],
            "stages": [{"device": stage.devices[0], **stage._asdict()} for stage in self.stages],
            "operations": [operation._asdict() for operation in self.operations],
            "flushed": self.flushed and self.flushed.as_dict(),
        }

    def save(self, path: PathLike) -> None:
        write(path, as_json(self.as_dict()))

    @staticmethod
    def load(path: PathLike) -> "Plan":
        source = Source(path)
        return _read_plan(source, source.document("plan"))

    def __repr__(self) -> str:
        return f"Plan({self.schedule}, {len(self.stages)} stages, {self.time_per_batch:.4g} ms per batch)"

    def __str__(self) -> str:
        from lanista.planning.report import describe_plan

        return describe_plan(self)

    def _repr_html_(self) -> str:
        from lanista.planning.report import plan_as_html

        return plan_as_html(self)


def read_measured(path: PathLike, plan: Plan) -> list[Operation]:
    """The operations of a real run, which a plan's file may list under "measured". They may span many periods."""
    source, operations = Source(path), []
    for record in source.records(source.document("plan"), "measured"):
        with source.at(record.line):
            operations.append(_read_operation(record, len(plan.stages), sys.maxsize))
    return operations


def _read_plan(source: Source, content: Record) -> Plan:
    with source.at(content.line):
        check_keys(content, content, ["cluster", "stages", "operations", "period", "batches", "schedule", "updates"])
        one_of("updates", content["updates"], UPDATES)
        if not isinstance(content["cluster"], Record) or not isinstance(content.get("flushed") or content, Record):
            raise UsageError("cluster and flushed must be objects.")
        facts: dict[str, Any] = {
            "period": amount("period", content["period"], positive=True),
            "batches": whole_number("batches", content["batches"]),
            "lower_bound": amount("lower_bound", content.get("lower_bound", 0.0)),
            "allows_staleness": content.get("allows_staleness") is True,
            "notes": names("notes", content.get("notes", ())),
            "batch_size": content.get("batch_size") and whole_number("batch_size", content["batch_size"]),
        }
        if facts["batches"] > 10**9 or facts["period"] < 1e-9:
            raise UsageError(f"{facts['batches']} batches in a period of {facts['period']} ms cannot be real.")
    cluster = read_cluster(source, content["cluster"])
    readers = {
        "stages": lambda record: _read_stage(record, len(cluster.devices)),
        "operations": lambda record: _read_operation(record, len(facts["stages"]), facts["batches"]),
        "usage": lambda record: Usage(*(amount(name, record.get(name)) for name in Usage._fields)),
    }
    for key, read in readers.items():
        items = []
        for record in source.records(content, key):
            with source.at(record.line):
                items.append(read(record))
        facts[key] = tuple(items)
    flushed = _read_plan(source, content["flushed"]) if content.get("flushed") else None
    return Plan(cluster, schedule=str(content["schedule"]), updates=content["updates"], flushed=flushed, **facts)


def _index(name: str, value: Any, count: int) -> int:
    if whole_number(name, value, 0) >= count:
        raise UsageError(f"there is no {name} {value}: the plan has {count}.")
    return int(value)


def _read_stage(record: Record, count: int) -> Stage:
    check_keys(record, [*Stage._fields, "device"], ["nodes", "device"])
    devices, flags = record.get("devices", [record["device"]]), [record.get(key, False) for key in Stage._fields[2:]]
    if not isinstance(devices, list) or devices[:1] != [record["device"]]:
        raise UsageError("devices must be a list that starts with device.")
    if not all(isinstance(flag, bool) for flag in flags) or all(flags):
        raise UsageError("recompute and offload must be true or false, and not both true.")
    return Stage(names("nodes", record["nodes"]), tuple(_index("device", one, count) for one in devices), *flags)


def _read_operation(record: Record, stages: int, batches: int) -> Operation:
    check_keys(record, Operation._fields, Operation._fields[:4])
    one_of("kind", record["kind"], KINDS)
    place = _index("stage", record["stage"], stages), _index("batch", record["batch"], batches)
    return Operation(record["kind"], *place, *(amount(key, record.get(key, 0.0)) for key in ("start", "duration")))
