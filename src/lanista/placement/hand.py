"""A placement that a person wrote."""

import fnmatch
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lanista.errors import UsageError, printable, suggest
from lanista.placement.problem import Problem
from lanista.planning.files import PathLike, Record, Source

Assignment = Mapping[str, int | str] | PathLike


def by_hand(problem: Problem, assignment: Assignment) -> np.ndarray:
    """Keys are nodes, modules or patterns, and later ones win. What is left goes with its colour, or a neighbour."""
    if isinstance(assignment, str | os.PathLike):
        source = Source(assignment)
        content = source.parsed()
        with source.at(getattr(content, "line", 1)):
            return by_hand(problem, _from_file(content))
    if not isinstance(assignment, Mapping) or not assignment:
        raise UsageError(f"An assignment is a dict from nodes to devices, or a JSON file, not {assignment!r}.")
    names, devices = problem.operations.names, problem.operations.devices
    index, chosen = {name: number for number, name in enumerate(names)}, np.full(len(names), -1)
    for key, device in assignment.items():
        pattern = re.compile(rf"{re.escape(key := str(key))}[./:#].*|{fnmatch.translate(key)}")
        found = [index[key]] if key in index else [number for name, number in index.items() if pattern.match(name)]
        if not found:
            raise UsageError(f"no node matches {key!r}.{suggest(key, names)}")
        if isinstance(device, bool) or (device not in devices and device not in range(len(devices))):
            raise UsageError(f"{key!r} is given the device {device!r}. Use {', '.join(devices)}, or a number from 0.")
        chosen[found] = devices.index(device) if isinstance(device, str) else device
    where = np.full(len(problem.graph), -1)
    where[problem.unit[chosen >= 0]] = chosen[chosen >= 0]
    for node in np.flatnonzero((chosen >= 0) & (where[problem.unit] != chosen))[:1]:
        raise UsageError(f"node {printable(names[node])} is not on the device of the rest of its colour class.")
    _spread(problem, where)
    for node in np.flatnonzero(~problem.operations.graph.allowed[np.arange(len(names)), where[problem.unit]])[:1]:
        raise UsageError(f"node {printable(names[node])} cannot run on an accelerator.")
    return where


def _spread(problem: Problem, where: np.ndarray) -> None:
    """Follows the dearest input that is placed, or failing that a reader."""
    inputs = problem.flow.inputs
    for node, sources in enumerate(inputs):
        placed = [source for source in sources if where[source] >= 0]
        if where[node] < 0 and placed:
            where[node] = where[max(reversed(placed), key=sources.__getitem__)]
    for node in reversed(range(len(where))):
        where[node] = where[node] if where[node] >= 0 else where[where >= 0][0]
        for source in inputs[node]:
            where[source] = where[source] if where[source] >= 0 else where[node]


def _from_file(content: Any) -> Any:
    """What `lanista place --json` prints, its assignment alone, or a split as Tarnawski et al. publish them."""
    if not isinstance(content, Record):
        raise UsageError("it must be an object that gives a device for each node.")
    if not isinstance(content.get("fpgas"), list):
        return content["assignment"] if isinstance(content.get("assignment"), Record) else content
    try:
        return {
            node: f"{kind}{number}"
            for key, kind in (("fpgas", "acc"), ("cpus", "cpu"))
            for number, device in enumerate(content.get(key, []))
            for node in device["nodes"]
        }
    except (KeyError, TypeError):
        raise UsageError("each of its fpgas and cpus must have a list of nodes.") from None
