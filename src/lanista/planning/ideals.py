"""Every way to cut a graph, whatever the order of its nodes.

An ideal is a set of nodes that holds all their inputs. What comes before a stage is always one.
"""

from typing import NamedTuple

import numpy as np

from lanista.planning.profile import Profile


class Ideals(NamedTuple):
    """From the empty one to the whole graph, each after all that it contains."""

    members: np.ndarray
    """[ideal, node], with the nodes as in the profile."""
    cuts: np.ndarray
    within: np.ndarray
    """[i, j] is whether i is a proper part of j."""


def ideals_of(profile: Profile, most: int) -> Ideals | None:
    """None if there are more than `most`, as when a graph has many parallel branches."""
    if len(profile.nodes) >= most:
        return None
    place = {node.name: index for index, node in enumerate(profile.nodes)}
    inputs = [{place[name] for name in node.inputs} for node in profile.nodes]
    readers: list[list[int]] = [[] for _ in inputs]
    for node, sources in enumerate(inputs):
        for source in sources:
            readers[source].append(node)
    found = [(frozenset[int](), {node for node, sources in enumerate(inputs) if not sources})]
    seen = set()
    for ideal, ready in found:
        for node in ready:
            if (larger := ideal | {node}) not in seen:
                seen.add(larger)
                found.append((larger, ready - {node} | {one for one in readers[node] if inputs[one] <= larger}))
        if len(found) > most:
            return None
    members = np.zeros((len(found), len(inputs)), bool)
    for row, (ideal, _) in zip(members, found, strict=True):
        row[list(ideal)] = True
    is_wanted = np.array([~members[:, nodes].all(1) for nodes in readers]).T
    cuts = np.where(members & is_wanted, [float(node.output) for node in profile.nodes], 0.0).sum(1)
    bits = np.packbits(members, 1)
    within = np.array([~(row & ~bits).any(1) for row in bits])
    return Ideals(members, cuts, np.triu(within, 1))
