"""Where the kernels end: rare forms of a call, large operands, and what only a later batch or step shows."""

import math

import pytest
import torch
from agreement import Net, assert_close, assert_model_agrees, assert_training_agrees, projection, trained
from torch import nn
from torch.nn import functional as F

from lanista.fusion.compiled.optimizers import Updater


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def time_first(x):
    return x.view(-1, 3, 2).transpose(0, 1)


def model_of(expression):
    parts = {"layer": nn.Linear(6, 6), "matrix": nn.Parameter(torch.randn(6, 4)), "cell": nn.RNNCell(6, 6)}
    parts |= {"recurrent": nn.RNN(6, 6, batch_first=True), "large": nn.Parameter(torch.randn(2**15 + 1, 2))}
    return Net(lambda net, x: expression(net, net.layer(x), x), **parts)


COMPILED = {
    "mean of a scalar": lambda net, h, x: h * h.sum().mean(0),
    "filled with a tensor": lambda net, h, x: time_first(h).masked_fill(time_first(x) > 0, net.matrix[0, 0]).sum(0),
    "mean of flags": lambda net, h, x: h[:, :2] * (time_first(x) > 0).mean(0, dtype=torch.float32),
    "shorter than eps": lambda net, h, x: F.cosine_similarity(h, x, eps=1.5),
    "broadcast divergence": lambda net, h, x: h * F.kl_div(net.matrix[:, 0], x.relu(), reduction="batchmean"),
    "narrow bilinear": lambda net, h, x: F.bilinear(h[:, :2], h, net.matrix.view(2, 2, 6), net.matrix[0, :2]),
    "rows of a weight, twice": lambda net, h, x: F.linear(h, net.matrix.T[[0, 0, 2]], net.matrix[0, :1].expand(3)),
}


@pytest.mark.parametrize("name", COMPILED)
def test_a_rare_form_is_compiled(name):
    assert_model_agrees(model_of(COMPILED[name]), torch.randn(5, 6))


def stretched(h, length):
    return h[:, None, :1].expand(-1, 1, length)


ISLANDS = {
    "layer_norm": lambda net, h, x: torch.layer_norm(time_first(h), normalized_shape=[2], eps=0.5).sum(0),
    "kl_div": lambda net, h, x: h * torch.kl_div(h, x.relu(), reduction=1),
    "rnn_tanh_cell": lambda net, h, x: h * net.cell(net.matrix[:, 0]),
    "rnn_tanh mixes": lambda net, h, x: net.recurrent(h)[0],
    "interpolate": lambda net, h, x: F.interpolate(h.view(-1, 1, 3, 2), (2, 4), mode="bilinear", antialias=True),
    "interpolate has": lambda net, h, x: F.interpolate(stretched(h, 1500), scale_factor=2.0)[..., 9],
    "norm has no kernel for a large": lambda net, h, x: h / net.large.norm(),
    "many positions": lambda net, h, x: F.conv_transpose1d(stretched(h, 6000), net.matrix.view(1, 1, -1))[..., 9],
    "embedding_bag": lambda net, h, x: h * F.embedding_bag((x > 0).long().repeat(1, 8), net.large.T).mean(),
}


@pytest.mark.parametrize("reason", ISLANDS)
def test_a_rare_or_large_call_leaves_the_rest_compiled(reason):
    x = torch.randn(3, 6)
    batches = [(x, torch.randn(model_of(ISLANDS[reason])(x).shape))]
    result = assert_training_agrees(lambda: model_of(ISLANDS[reason]), batches, reason, epochs=1)
    assert result.fused and "that call alone" in result.unfused_reason


def test_the_first_nan_of_a_later_batch_is_the_largest():
    model = Net(lambda net, x: net.scale * x.argmax(1), scale=nn.Parameter(torch.ones(())))
    batches = [(torch.tensor([[1.0, gap, 2.0, gap]] * 2), torch.zeros(2)) for gap in (0.0, math.nan)]
    result, _, outputs = trained(model, batches, "always", loss=projection)
    assert result.unfused_reason is None and outputs.tolist() == [2, 2, 1, 1]


def test_centred_rmsprop_survives_a_tiny_gradient_where_denormals_are_flushed():
    weight = nn.Parameter(torch.ones(3))
    weight.grad, updater = torch.full((3,), 8e-19), Updater(torch.optim.RMSprop([weight], centered=True))
    torch.set_flush_denormal(True)
    try:
        assert all(updater.step() for _ in range(40))
    finally:
        torch.set_flush_denormal(False)
    assert_close(weight, torch.ones(3), "weight")


@pytest.mark.parametrize(
    "kind, spoil",
    [
        (torch.optim.RMSprop, lambda group, state: group.update(centered=True)),
        (torch.optim.RMSprop, lambda group, state: group.update(momentum=0.5)),
        (torch.optim.SGD, lambda group, state: (group.update(momentum=0.5), state.update(momentum_buffer=None))),
        (torch.optim.NAdam, lambda group, state: state.pop("mu_product")),
        (torch.optim.Adagrad, lambda group, state: state.update(sum=torch.ones(2))),
    ],
)
def test_state_that_does_not_fit_the_settings_is_left_to_the_optimizer(kind, spoil):
    weight = nn.Parameter(torch.ones(3))
    weight.grad, optimizer = torch.ones(3), kind([weight])
    updater = Updater(optimizer)
    assert updater.step()
    spoil(optimizer.param_groups[0], optimizer.state[weight])
    assert not updater.step()
