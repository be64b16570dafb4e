"""Shrinking a graph: each function gives the group of each node."""

import numpy as np

from lanista.placement.graph import Graph, renumbered
from lanista.placement.problem import Problem


class _Groups:
    """Disjoint sets of nodes. A set stays small enough to be one of several on a device."""

    def __init__(self, graph: Graph) -> None:
        self._parent = list(range(len(graph)))
        self.work, self._size = graph.work.tolist(), graph.size.tolist()
        self._rules = [row.tobytes() for row in graph.allowed]
        self._room = graph.capacity[graph.is_accelerator].max(initial=0.0) or graph.capacity.max()

    def root(self, node: int) -> int:
        while self._parent[node] != node:
            self._parent[node] = node = self._parent[self._parent[node]]
        return node

    def join(self, one: int, other: int, most_work: float, share: float = 0.3) -> bool:
        one, other = self.root(one), self.root(other)
        work, size = self.work[one] + self.work[other], self._size[one] + self._size[other]
        if one == other or work > most_work or size > share * self._room or self._rules[one] != self._rules[other]:
            return False
        self._parent[other], self.work[one], self._size[one] = one, work, size
        return True

    def labels(self) -> np.ndarray:
        return renumbered(np.array([self.root(node) for node in range(len(self._parent))]))


def matched(graph: Graph, most_work: float, rng: np.random.Generator, sides: np.ndarray | None = None) -> np.ndarray:
    """Pairs of neighbours, those first that are dearest to part. A pair is never across two `sides`."""
    left, right, bond = graph.bonds
    weight = (graph.work + 0.05 * graph.work.mean() + 1e-12) ** rng.uniform(0, 0.7)
    rating = bond / (weight[left] * weight[right]) * rng.lognormal(0, 0.3, len(bond))
    order = np.argsort(-rating)
    order = order if sides is None else order[sides[left[order]] == sides[right[order]]]
    groups, taken = _Groups(graph), set[int]()
    for one, other in zip(left[order].tolist(), right[order].tolist(), strict=True):
        if one not in taken and other not in taken and groups.join(one, other, most_work):
            taken.update((one, other))
            if len(taken) > 0.6 * len(graph):  # the rest would be pairs that are cheap to part
                break
    return groups.labels()


def levels(
    graph: Graph, most_work: float, rng: np.random.Generator, least: int, sides: np.ndarray | None = None
) -> list[tuple[Graph, np.ndarray]]:
    """The graph and ever coarser ones, down to about `least` nodes. Each has its node for each of the original's."""
    found = [(graph, np.arange(len(graph)))]
    while len(graph) > least:
        labels = matched(graph, most_work, rng, sides)
        if labels.max() + 1 > 0.97 * len(graph):
            break
        sides = None if sides is None else coarse(sides, labels)
        graph = graph.contracted(labels)
        found.append((graph, labels[found[-1][1]]))
    return found


def coarse(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each group, the value of one of its nodes."""
    result = np.zeros(labels.max() + 1, values.dtype)
    result[labels] = values
    return result


def islands(graph: Graph, where: np.ndarray) -> np.ndarray:
    """The connected sets of nodes that are on one device."""
    groups, (left, right, _) = _Groups(graph), graph.bonds
    is_inner = where[left] == where[right]
    for one, other in zip(left[is_inner].tolist(), right[is_inner].tolist(), strict=True):
        groups.join(one, other, np.inf, np.inf)
    return groups.labels()


def colocated(problem: Problem, most: int = 160) -> np.ndarray:
    """The rules of Mirhoseini et al. (2017), and then matching, if more than `most` groups are left.

    The users of a weight stay together, and an operation joins its only reader. A gradient is with its operation
    already. Applied without limit the second rule would make most networks one group, so it stops at a twelfth of a
    device's share of the work, and does not close a fork unless the branch is light.
    """
    graph, groups = problem.graph, _Groups(problem.graph)
    limit = graph.work.sum() / (12 * graph.devices)
    for tie in problem.ties:
        for user in tie.users[1:]:
            groups.join(tie.users[0], user, np.inf, 0.9)
    readers: list[list[int]] = [[] for _ in range(len(graph))]
    for node, inputs in enumerate(problem.flow.inputs):
        for source in inputs:
            readers[source].append(node)
    for node, found in enumerate(readers):
        if len(found) == 1:
            lighter = min(groups.work[groups.root(one)] for one in (node, found[0]))
            is_chain = len(problem.flow.inputs[found[0]]) == 1
            if groups.work[groups.root(node)] <= limit / 50 or is_chain:
                groups.join(node, found[0], np.inf if lighter <= limit / 50 else limit)
    labels, rng = groups.labels(), np.random.default_rng(0)
    labels = levels(graph.contracted(labels), 2 * limit, rng, most)[-1][1][labels]
    count = labels.max() + 1
    # What has no neighbours to match with is grouped by its place in the order.
    return labels if count <= 2 * most else labels * most // count
