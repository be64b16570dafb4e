"""Lining up graphs of different depths and operators, so that like calls come due together.

Each graph keeps its own order and is cut into stages, one for each layer with a matrix of weights. Within a
stage, a call waits while another graph has one of its name still to come:

    linear  norm  relu           | linear        tanh | loss
    linear        relu  dropout  |                    | loss
    linear  norm  relu  dropout  | linear  norm  tanh | loss
"""

import collections
import math
from collections.abc import Iterator, Sequence

from lanista.graph.graph import Graph, Node

_LAYERS = ("linear", "conv1d", "conv2d", "conv3d")


def rounds(graphs: Sequence[Graph]) -> Iterator[dict[int, Node]]:
    """Every node once, in sets of one name that can run together, each under the number of its graph."""
    stages: dict[float, dict[int, collections.deque[Node]]] = collections.defaultdict(dict)
    for number, graph in enumerate(graphs):
        for stage, node in _staged(graph):
            stages[stage].setdefault(number, collections.deque()).append(node)
    for _, queues in sorted(stages.items()):
        left = collections.Counter(node.name for queue in queues.values() for node in queue)
        while due := collections.Counter(queue[0].name for queue in queues.values() if queue):
            name = max(due, key=lambda name: due[name] / left[name])
            left[name] -= due[name]
            yield {number: queue.popleft() for number, queue in queues.items() if queue and queue[0].name == name}


def _staged(graph: Graph) -> Iterator[tuple[float, Node]]:
    layers = [node for node in graph.nodes if node.name in _LAYERS]
    # Where there is a frozen backbone, it is what the candidates have in common.
    landmarks = set(map(id, [node for node in layers if not node.operands[1].requires_grad] or layers))
    stage = 0
    for node in graph.nodes:
        stage += id(node) in landmarks
        yield math.inf if node is graph.nodes[-1] else stage, node
