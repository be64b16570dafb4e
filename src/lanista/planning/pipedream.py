"""Reading the profiles that PipeDream publishes, as graph.txt."""

import dataclasses
import re
from typing import Any

from lanista.errors import UsageError
from lanista.planning.files import Source, check_keys
from lanista.planning.profile import Node, Parts, figure

_FIELDS = {
    "forward_compute_time": "forward",
    "backward_compute_time": "backward",
    "activation_size": "output",
    "parameter_size": "weights",
}
_NOTE = (
    "PipeDream's profiles have no optimizer state, and half of a weighted node's backward is taken to be its weights'."
)


def read_pipedream(source: Source) -> Parts:
    found, edges, loaders = [], [], set()
    for number, line in enumerate(source.text.split("\n"), 1):
        parts = " ".join(line.split()).split(" -- ")
        with source.at(number):
            if len(parts) == 2 and "=" not in parts[1]:
                edges.append((parts[0], parts[1], number))
            elif len(parts) > 2:
                node = _node(parts)
                if re.fullmatch(r"Input\d*", node.operation):  # it times the loading of data
                    loaders.add(node.name)
                else:
                    found.append((node, number))
            elif line.strip():
                raise UsageError(
                    "expected JSON, or PipeDream's `name -- description -- forward_compute_time=...` or "
                    f"`producer -- consumer`, not {line.strip()[:60]!r}."
                )
    inputs: dict[str, list[str]] = {node.name: [] for node, _ in found}
    for producer, consumer, number in edges:
        for name in (producer, consumer):
            if name not in inputs and name not in loaders:
                raise source.fault(number, f"there is no node {name!r}.")
        if producer in inputs and consumer in inputs:
            inputs[consumer].append(producer)
    if len(found) > 1 and not edges:
        raise source.fault(found[-1][1], "no edges follow the nodes. Was the file cut short?")
    # The file lists nodes in no order, but numbers them as they ran.
    found.sort(key=lambda entry: (len(entry[0].name), entry[0].name))
    lines = [(dataclasses.replace(node, inputs=tuple(inputs[node.name])), number) for node, number in found]
    return lines, {"notes": [_NOTE]}


def _node(parts: list[str]) -> Node:
    given = dict(re.findall(r"\b(\w+)\s*=\s*(.*?)\s*(?:,\s*(?=\w+\s*=)|$)", parts[2]))
    check_keys(given, _FIELDS, _FIELDS)
    fields: dict[str, Any] = {}
    for theirs, ours in _FIELDS.items():
        try:
            values = [float(value) for value in given[theirs].strip("[]").split(";")]
        except ValueError:
            raise UsageError(f"{theirs} must be a number such as 12.5, not {given[theirs]!r}.") from None
        fields[ours] = sum(figure(theirs, value) for value in values)
    share = fields["backward"] / 2 if fields["weights"] else 0.0
    return Node(parts[0], **fields, weight_backward=share, operation=parts[1].partition("(")[0])
