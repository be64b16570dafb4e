"""A graph as SVG, coloured by device. It reads like text: depth runs from left to right, and wraps into bands."""

import colorsys
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from lanista.errors import printable
from lanista.placement.problem import Problem

_COLUMNS, _PITCH, _MARGIN, _LEGEND = 60, 18, 16, 90
_COLOURS = "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #f0e442 #000000".split()
"""Okabe and Ito's, which colour-blind readers can tell apart."""


def _colour(device: int, name: str, is_beside_accelerators: bool) -> str:
    if name == "cpu0" and is_beside_accelerators:
        return "#ffffff"
    if device < len(_COLOURS):
        return _COLOURS[device]
    return "#" + "".join(f"{round(255 * part):02x}" for part in colorsys.hls_to_rgb(device * 0.618 % 1, 0.6, 0.6))


def _positions(problem: Problem) -> np.ndarray:
    """Each node is just before its first reader, and in the highest row of its readers if that is free."""
    flow = problem.flow
    remaining = flow.remaining(np.ones(len(flow))).astype(int)
    depth, rows, taken, wanted = remaining.max() - remaining, np.zeros(len(flow), int), set(), dict[int, int]()
    for node in np.argsort(-depth, kind="stable").tolist():
        row = wanted.get(node, 0)
        while (depth[node], row) in taken:
            row += 1
        taken.add((depth[node], row))
        rows[node] = row
        wanted |= {source: min(row, wanted.get(source, row)) for source in flow.inputs[node]}
    bands, columns = np.divmod(depth, _COLUMNS)
    heights = np.zeros(bands.max() + 1, int)
    np.maximum.at(heights, bands, rows + 2)
    return _PITCH * np.column_stack([columns, (np.cumsum(heights) - heights)[bands] + rows])


def as_svg(problem: Problem, where: np.ndarray) -> str:
    """A node's area grows with its time, an edge between devices is dark, and a tooltip names the operations."""
    operations, work = problem.operations, problem.graph.work
    devices, width = operations.devices, _COLUMNS * _PITCH + 2 * _MARGIN
    colours = [_colour(*entry, "acc0" in devices) for entry in enumerate(devices)]
    legend = np.column_stack(np.divmod(np.arange(len(devices)), width // _LEGEND)[::-1]) * (_LEGEND, _PITCH) + _MARGIN
    points = _positions(problem) + np.array([_MARGIN, legend[-1, 1] + 2 * _PITCH])
    size = {"width": width, "height": points[:, 1].max() + _MARGIN}
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", "font-size": "12"})
    svg.attrib |= {name: str(at) for name, at in size.items()}

    def add(tag: str, **attributes: Any) -> Element:
        return SubElement(svg, tag, {name: str(value) for name, value in attributes.items()})

    add("rect", fill="white", **size)
    for (x, y), name, colour in zip(legend, devices, colours, strict=True):
        add("circle", cx=x, cy=y, r=6, fill=colour, stroke="#1f2933")
        add("text", x=x + 10, y=y + 4).text = name
    for source, reader in zip(*problem.flow.edges[:2], strict=True):
        (x, y), (x2, y2) = points[source], points[reader]
        # An edge to a later band leaves on the right and enters on the left.
        arc = f"Q{(x + x2) / 2} {(y + y2) / 2 - _PITCH * (x2 - x > _PITCH) * (y == y2)} {x2} {y2}"
        line = f"M{x} {y}{arc}" if x2 > x else f"M{x} {y}h{_PITCH - 6}M{x2} {y2}h-{_PITCH - 6}"
        add("path", d=line, fill="none", stroke="#c5ccd3" if where[source] == where[reader] else "#1f2933")
    titles: list[list[str]] = [[] for _ in where]
    for name, kind, unit in zip(operations.names, operations.kinds, problem.unit, strict=True):
        titles[unit].append(printable(f"{name} {kind}".strip()))
    for (x, y), device, time, names in zip(points, where, work, titles, strict=True):
        radius = round(3.5 + 4.5 * (time / (work.max() or 1.0)) ** 0.5, 1)
        node = add("circle", cx=x, cy=y, r=radius, fill=colours[device], stroke="#1f2933")
        SubElement(node, "title").text = f"{', '.join(names[:8])}: {devices[device]}"
    return tostring(svg, encoding="unicode")
