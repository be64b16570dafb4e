"""Compiled operations that enlarge or cut up images, against plain PyTorch."""

import random

import pytest
import torch
from agreement import assert_model_agrees
from torch import nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_agrees_after_a_convolution(layer, samples, channels, *sizes):
    first = getattr(nn, f"Conv{len(sizes)}d")(2, channels, 1)
    assert_model_agrees(nn.Sequential(first, layer), torch.randn(samples, 2, *sizes))


@pytest.mark.parametrize("seed", range(18))
def test_transposed_convolution(seed):
    rng = random.Random(seed)
    rank, groups = seed % 3 + 1, rng.choice([1, 1, 3])
    inputs, outputs = (groups * rng.choice([1, 2, 7, 18]) for _ in range(2))
    size, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
    padding, extra = [rng.randrange(2) for _ in size], [rng.randrange(step) for step in stride]
    kind = getattr(nn, f"ConvTranspose{rank}d")
    layer = kind(inputs, outputs, size, stride, padding, extra, groups, seed % 4 > 0, dilation)
    sizes = [rng.randint(3, 5) for _ in size]
    assert_agrees_after_a_convolution(layer.requires_grad_(seed % 5 > 0), rng.choice([1, 16, 19]), inputs, *sizes)


LAYERS = {
    "nearest": (nn.Upsample(scale_factor=2), 3, 4),
    "a fraction": (nn.Upsample(scale_factor=(1.7, 0.6), mode="bilinear"), 5, 6),
    "rounded": (nn.Upsample(scale_factor=1.7, mode="bilinear", recompute_scale_factor=True), 5, 6),
    "corners": (nn.UpsamplingBilinear2d((7, 1)), 3, 4),
    "cubic": (nn.Upsample(6, mode="bicubic"), 4, 5),
    "area": (nn.Upsample((3, 2), mode="area"), 7, 5),
    "line": (nn.Upsample(9, mode="linear"), 4),
    "volume": (nn.Upsample(scale_factor=2, mode="trilinear"), 2, 1, 3),
    "shuffle": (nn.PixelShuffle(2), 3, 2),
    "unshuffle": (nn.PixelUnshuffle(2), 4, 6),
    "patches": (nn.Unfold((2, 3), dilation=(2, 1), padding=(0, 1), stride=(1, 2)), 5, 6),
}


@pytest.mark.parametrize("samples", [1, 19])
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, samples):
    layer, *sizes = LAYERS[name]
    assert_agrees_after_a_convolution(layer, samples, 8, *sizes)
