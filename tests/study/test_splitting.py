import toys
from torch.nn import functional

import lanista
from lanista.planning import Cluster


def test_placing_leaves_no_trace_in_the_users_own_state():
    batches = []

    def step(model, batch, choose):
        batches.append(len(batch[0]))
        return functional.cross_entropy(outputs := model(batch[0]), batch[1]), outputs

    lanista.place(toys.mlp(), toys.task(step=step), Cluster.uniform(1, "1GB", "10GB/s"), method="list")
    assert batches == []
