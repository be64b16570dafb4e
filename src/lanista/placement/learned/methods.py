"""The learned placers by name."""

import copy
import os
from typing import Any

from lanista.errors import UsageError
from lanista.placement.learned.hierarchical import HierarchicalPlacer
from lanista.placement.learned.learner import Learner, seeded
from lanista.placement.learned.network import GraphNetwork, GraphPlacer
from lanista.placement.learned.sequence import SequencePlacer
from lanista.placement.problem import Problem


def learner_for(method: str, problem: Problem, seed: int, network: Any) -> Learner:
    if method != "graph":
        return seeded(lambda: (SequencePlacer if method == "rl" else HierarchicalPlacer)(problem), seed)
    if isinstance(network, str | os.PathLike):
        network = GraphNetwork.load(network)
    if not isinstance(network, GraphNetwork | None):
        raise UsageError(f"network must be a GraphNetwork or the file of one, not {network!r}.")
    return seeded(lambda: GraphPlacer(problem, copy.deepcopy(network) or GraphNetwork(seed)), seed)
