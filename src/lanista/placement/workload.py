"""The workload files of Tarnawski et al. (NeurIPS 2020), where "FPGA" means any accelerator."""

import difflib
import functools
import graphlib
from typing import Any

import numpy as np

from lanista.errors import UsageError, printable, whole_number
from lanista.placement.graph import Graph
from lanista.placement.problem import Operations
from lanista.planning.files import Record, Source, check_keys
from lanista.planning.units import amount

_MACHINE = ("maxFPGAs", "maxCPUs", "maxSizePerFPGA")
_OPTIONAL = ("size", "supportedOnFpga", "isBackwardNode", "colorClass")
_LONGEST = 1e20
"""In ms. Sums of such times stay below the score that means a failure."""


@functools.lru_cache(64)
def _check_spelling(keys: tuple[str, ...]) -> None:
    """A node may have keys of its own, but a misspelt rule would be dropped without a word."""
    missing = {key.lower(): key for key in _OPTIONAL if key not in keys}
    for key in keys:
        for meant in difflib.get_close_matches(key.lower(), missing, 1, 0.85):
            raise UsageError(f"{key!r} is not known here. Did you mean {missing[meant]!r}?")


def _time(record: Record, key: str) -> float:
    if (time := amount(key, record[key])) > _LONGEST:
        raise UsageError(f"{key} is {time:g} ms, and can be at most {_LONGEST:g}.")
    return time


def _flag(record: Record, key: str, default: bool) -> bool:
    if record.get(key, default) not in (0, 1):
        raise UsageError(f"{key} must be true, false, 0 or 1, not {record[key]!r}.")
    return bool(record.get(key, default))


def _without_point(value: Any) -> Any:
    """Some programs write 2 as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _label(record: Record, key: str) -> str:
    value = _without_point(record[key])
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise UsageError(f"{key} must be a whole number or a name, not {value!r}.")
    return str(value)


def is_workload(source: Source) -> bool:
    return source.text.lstrip().startswith("{") and not {*_MACHINE, "edges"}.isdisjoint(source.parsed())


def read_workload(source: Source, objective: str, accelerators: int | None, memory: float | None) -> Operations:
    """`accelerators` and `memory` replace the file's own."""
    content = source.parsed()
    if not isinstance(content, Record):
        raise source.fault(1, "it is not a workload, which is an object with nodes, edges and maxFPGAs.")
    with source.at(content.line):
        check_keys(content, content, [*_MACHINE, "nodes", "edges"])
        count, cpus = (whole_number(key, _without_point(content[key]), 0) for key in _MACHINE[:2])
        count = count if accelerators is None else whole_number("accelerators", accelerators, 0)
        memory = amount("maxSizePerFPGA", content["maxSizePerFPGA"]) if memory is None else memory
        if not count + cpus or not content["nodes"]:
            raise UsageError("a workload needs a node and a device.")
    nodes = _nodes(source, content, has_cpu=cpus > 0)
    fast, slow, size, is_supported, is_backward, colours, kinds = map(np.array, zip(*nodes.values(), strict=True))
    # No more devices than nodes can be used, and for latency a CPU stands for any number of cores.
    count, cpus = min(count, len(nodes)), min(cpus, 1 if objective == "latency" else len(nodes))
    pays = np.arange(count + cpus) < count
    time, allowed = np.where(pays, fast[:, None], slow[:, None]), is_supported[:, None] | ~pays
    bare = Graph.without_nets(time, allowed, size, np.where(pays, max(memory, 1e-9), np.inf), pays)
    nets, prices = _nets(source, content, {name: at for at, name in enumerate(nodes)}, objective == "latency")
    forward = [[pin for pin in net if pin == net[0] or not is_backward[[pin, net[0]]].any()] for net in nets]
    devices = [f"acc{one}" for one in range(count)] + [f"cpu{one}" for one in range(cpus)]
    graph = bare.with_nets(nets, prices)
    flow = graph if objective == "latency" else bare.with_nets(forward, prices)
    return Operations(list(nodes), kinds.tolist(), devices, graph, flow, np.unique(colours, return_inverse=True)[1])


def _nodes(source: Source, content: Record, has_cpu: bool) -> dict[str, tuple[Any, ...]]:
    """By id: its times on an accelerator and a CPU, its size, its two flags, its colour and its kind."""
    nodes = dict[str, tuple[Any, ...]]()
    for record in source.records(content, "nodes"):
        with source.at(record.line):
            check_keys(record, record, ["id", "fpgaLatency", "cpuLatency"])
            _check_spelling(tuple(record))
            if (name := _label(record, "id")) in nodes:
                raise UsageError(f"two nodes have the id {printable(name)}.")
            colour = f"class {_label(record, 'colorClass')}" if "colorClass" in record else f"node {name}"
            costs = _time(record, "fpgaLatency"), _time(record, "cpuLatency"), amount("size", record.get("size", 0))
            flags = _flag(record, "supportedOnFpga", True), _flag(record, "isBackwardNode", False)
            if not (flags[0] or has_cpu):
                raise UsageError(f"node {printable(name)} runs only on a CPU, and maxCPUs is 0.")
            nodes[name] = *costs, *flags, colour, str(record.get("name", ""))
    return nodes


def _nets(
    source: Source, content: Record, index: dict[str, int], needs_order: bool
) -> tuple[list[list[int]], list[float]]:
    nets, prices, inputs = dict[int, list[int]](), dict[int, float](), dict[str, list[str]]()
    for record in source.records(content, "edges"):
        with source.at(record.line):
            check_keys(record, record, ["sourceId", "destId", "cost"])
            start, end = _label(record, "sourceId"), _label(record, "destId")
            for name in (start, end):
                if name not in index:
                    raise UsageError(f"there is no node {printable(name)}.")
            nets.setdefault(index[start], [index[start]]).append(index[end])
            prices[index[start]] = _time(record, "cost")
            inputs.setdefault(end, []).extend([start] * (start != end))
    try:
        graphlib.TopologicalSorter(inputs if needs_order else {}).prepare()
    except graphlib.CycleError as error:
        name = printable(error.args[1][0])
        raise source.fault(content.line, f"node {name} is on a cycle, so it has no latency.") from None
    return list(nets.values()), list(prices.values())
