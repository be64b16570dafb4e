"""The load model: a pipeline runs at the pace of the device with the largest load."""

import numpy as np

from lanista.placement.graph import Graph
from lanista.placement.problem import Problem, scored


class Throughput(Problem):
    objective = "throughput"

    def score(self, where: np.ndarray) -> float:
        lacking = np.maximum(0.0, self.memory(where) / self.graph.capacity - 1).sum()
        return scored(float(self.graph.loads(where).max()), float(lacking))

    def lower_bound(self) -> float:
        graph = self.graph
        heaviest = np.argsort(-graph.work)[:4].tolist()
        return max(_shared_out(graph), *(_least_load(graph, node) for node in heaviest))


def _shared_out(graph: Graph) -> float:
    """The largest load is at least any weighted mean of the loads, to which a node adds at least its cheapest."""
    time = np.where(graph.allowed, graph.time, np.inf)
    speeds, bounds = 1 / np.maximum(graph.time.sum(0), 1e-300), []
    for bias in 4.0 ** np.array([*np.arange(-3, 3.1, 0.25), 6, 12]):
        weights = speeds * np.where(graph.is_accelerator, 1.0, bias)
        bounds.append((time * (weights / weights.sum())).min(1).sum())
    return float(max(bounds))


def _least_load(graph: Graph, node: int) -> float:
    """Of whichever device holds `node`. On an accelerator the best company for it is a minimum cut."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_flow

    pays, allowed = graph.is_accelerator, graph.allowed[node]
    on_cpu = graph.time[node, allowed & ~pays].min(initial=np.inf)
    if not (allowed & pays).any():
        return float(on_cpu)
    time, nodes, nets = graph.time[:, pays].min(1), len(graph), len(graph.price)
    # A net is an arc of its price, with arcs without limit from each pin to its tail and from its head to each pin.
    tails, heads, sink = nodes + np.arange(nets), nodes + nets + np.arange(nets), nodes + 2 * nets
    alone = time[node] + graph.price[graph.net[graph.pin == node]].sum()
    scale, unlimited = 2**29 / (alone or 1.0), np.full(2 * len(graph.pin), np.inf)
    arcs = (
        np.concatenate([np.arange(nodes), tails, graph.pin, heads[graph.net]]),
        np.concatenate([np.full(nodes, sink), heads, tails[graph.net], graph.pin]),
    )
    limits = np.minimum(np.concatenate([time, graph.price, unlimited]) * scale, 2**29 + 1).astype(np.int32)
    network = csr_array((limits, tuple(ends.astype(np.int32) for ends in arcs)), shape=(sink + 1, sink + 1))
    return float(min(on_cpu, maximum_flow(network, node, sink).flow_value / scale))
