"""Noticing the changes that a recording does not show."""

import pytest
import torch

from lanista.graph.bytecode import summarise
from lanista.graph.contents import stamp


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool])
def test_a_stamp_shows_a_small_write_that_leaves_the_version_alone(dtype):
    tensor = torch.zeros(3, dtype=dtype)
    before = stamp(tensor)
    tensor.data[1] = 0.25
    assert stamp(tensor) != before and stamp(tensor)[0] == before[0]


def test_a_write_in_an_inner_function_counts():
    def writes(settings):
        def advance():
            settings.step += 1

        advance()

    def reads(settings):
        return sum(step for step in settings.steps)

    assert summarise(writes.__code__).may_write and not summarise(reads.__code__).may_write
