"""Compiled sequence models, written with cells, bags or time before the batch, against plain PyTorch."""

import pytest
import torch
from agreement import Net, assert_model_agrees, trained
from torch import nn
from torch.nn import functional as F


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("samples", [1, 19])
@pytest.mark.parametrize("nonlinearity, dropout", [("tanh", 0.0), ("relu", 0.3)])
def test_plain_recurrence(nonlinearity, dropout, samples):
    layer = nn.RNN(3, 5, 2, nonlinearity, batch_first=True, dropout=dropout, bidirectional=True)
    assert_model_agrees(Net(lambda net, x: net.layer(x)[0], layer=layer), torch.randn(samples, 4, 3))


@pytest.mark.parametrize("samples, bias", [(1, True), (4, False), (19, True)])
@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_cells(kind, samples, bias):
    def forward(net, x):
        state = None
        for step in x.unbind(1):
            state = net.cell(step, state)
        return torch.cat(state, 1) if kind is nn.LSTMCell else state

    assert_model_agrees(Net(forward, cell=kind(3, 4, bias)), torch.randn(samples, 4, 3))


@pytest.mark.parametrize("samples", [1, 5, 19])
def test_transformer_with_time_first(samples):
    def forward(net, tokens):
        x = net.words(tokens.T) * 2
        x += net.positions
        x = net.layer(x)
        return x.mean(0) + x[-1] + x.sum(0, keepdim=True)[0]

    parts = {"words": nn.Embedding(9, 8), "positions": nn.Parameter(torch.randn(5, 1, 8))}
    model = Net(forward, **parts, layer=nn.TransformerEncoderLayer(8, 2, 12, 0.2))
    assert_model_agrees(model, torch.randint(9, (samples, 5)))


@pytest.mark.parametrize("mode, padding", [("mean", None), ("mean", 0), ("sum", -1)])
def test_bag_of_embeddings(mode, padding):
    assert_model_agrees(nn.EmbeddingBag(3, 5, mode=mode, padding_idx=padding), torch.randint(3, (37, 2)))


@pytest.mark.parametrize("pick", [lambda h, at: h.gather(1, at), lambda h, at: h * F.one_hot(at[:, 0], 3)])
@pytest.mark.parametrize("wrong", [-1, 3])
def test_an_index_out_of_range_in_a_later_batch_is_an_error(pick, wrong):
    model = Net(lambda net, x, at: pick(net.layer(x), at)[:, :1], layer=nn.Linear(2, 3))
    batches = [(torch.randn(4, 2), torch.tensor([[0], [1], [2], [last]]), torch.randn(4, 1)) for last in (0, wrong)]
    with pytest.raises(IndexError, match="out of range"):
        trained(model, batches, "always", loss=F.mse_loss)
