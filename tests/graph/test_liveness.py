import itertools
import random

import pytest

from lanista.graph.liveness import assign_offsets


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_together_never_overlap(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 8]) for _ in range(30)]
    steps = [[rng.randint(max(0, step - 6), step) for _ in range(3)] for step in range(30)]
    offsets, end = assign_offsets(steps, sizes.__getitem__)
    lives = {buffer: [index for index, step in enumerate(steps) if buffer in step] for buffer in offsets}
    for a, b in itertools.combinations(offsets, 2):
        if lives[a][0] <= lives[b][-1] and lives[b][0] <= lives[a][-1]:
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]
    assert max(offsets[buffer] + sizes[buffer] for buffer in offsets) == end


def test_a_chain_needs_two_places():
    assert assign_offsets([[step, step + 1] for step in range(50)], lambda buffer: 10)[1] == 20
