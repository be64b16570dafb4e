"""A planned run equals the plain loop, wherever the cuts fall."""

import numpy as np
import torch
from plans import assert_as_plain, in_float64, plan_for, task_on
from ranks import launch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint


def rows(count=18):
    """Two batches of eight, and one of two."""
    return torch.randn(count, 4), torch.randint(3, (count,))


class Net(nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.first, self.middle, self.other = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.last, self.norm, self.rule, self.calls = nn.Linear(6, 3), nn.BatchNorm1d(6), rule, 0

    def forward(self, x, *others):
        return self.last(self.rule(self, self.first(x).tanh(), *others).tanh())


def skips(net, y):
    later = net.middle(y).mul_(2)
    later += y
    return net.other(later.relu_()).tanh() * y + net.middle(later)


def noisy(net, y):
    y = functional.dropout(y, 0.3, net.training) + net.training * (torch.randn_like(y) + torch.rand(len(y), 1)) / 9
    y = functional.dropout(y.t(), 0.2, net.training).t() + functional.dropout(net.other.bias, 0.5, net.training)
    y = y * y.new_empty(len(y), 1).bernoulli_(0.7)
    return functional.dropout1d(net.middle(y).unsqueeze(2), 0.2, net.training).squeeze(2)


def layer_drop(net, y):
    return y if net.training and torch.rand([]) < 0.5 else net.middle(y)


def alternating(net, y):
    net.calls += net.training
    return net.middle(y) if net.calls % 2 else y


def with_side(net, y, side):
    return y + net.other(side) if side.sum() > 12 else net.middle(y)


def masked(net, y, mask, table):
    return net.middle(y + table[0]).masked_fill(mask == 0, 0.5) * table[1]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Centred(Reverse):
    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


def contrastive(model, batch, choose):
    first, second = model(batch[0]), model(batch[0].flip(1))
    return functional.cross_entropy(first @ second.t(), torch.arange(len(first))), first


def penalised(model, batch, choose):
    outputs, weights = model(batch[0]), (batch[1] > 0).double()
    losses = functional.cross_entropy(outputs, batch[1], reduction="none")
    penalty = 0.1 * outputs.square().mean() + model.first.weight.abs().sum() / 99
    return (losses * weights).sum() / weights.sum().clamp(min=1) + penalty, outputs


def mixup(model, batch, choose):
    (x, y), order = batch, torch.randperm(len(batch[0]))
    outputs = model(0.7 * x + 0.3 * x[order])
    return 0.7 * functional.cross_entropy(outputs, y) + 0.3 * functional.cross_entropy(outputs, y[order]), outputs


def numpy_mixup(model, batch, choose):
    share, outputs = np.random.beta(1, 1), model(batch[0])
    return share * functional.cross_entropy(outputs, batch[1]) + (1 - share) * outputs.square().mean(), outputs


def partly_labelled(model, batch, choose):
    outputs = model(batch[0])
    return functional.cross_entropy(outputs[:4], batch[1][:4]), outputs


def once(net, y):
    calls, net.calls = net.calls, 1
    return net.middle(y) * (1.0 + calls)


class Counting(torch.optim.Optimizer):
    def __init__(self, weights, choose):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight -= group["lr"] / group["step"] * weight.grad


def by_frequency():
    model = Recurrent()
    model.embed.scale_grad_by_freq = True
    return model, task_on(sequences(5)), False


def spectral():
    net = Net(skips)
    nn.utils.parametrizations.spectral_norm(net.middle)
    return net, task_on(*rows()), False


def by_length(model, batch, choose):
    outputs = model(batch[0])
    return functional.cross_entropy(outputs, batch[1], reduction="sum") / len(outputs), outputs


def dice(outputs, targets):
    shares, wanted = outputs.softmax(1), functional.one_hot(targets, 3)
    return 1 - 2 * (shares * wanted).sum() / (shares.square().sum() + wanted.sum())


def frozen():
    net = Net(skips)
    net.first.requires_grad_(False), net.middle.requires_grad_(False)
    return net, task_on(*rows())


def thawing():
    net, _ = frozen()

    class Thaw(torch.optim.lr_scheduler.StepLR):
        def step(self):
            super().step()
            for group in self.optimizer.param_groups:
                group["params"][0].requires_grad_(self.last_epoch % 3 != 1)

    return net, task_on(*rows(), scheduler=lambda optimizer, _: Thaw(optimizer, 2, 0.5), scheduler_interval="step")


def ignoring():
    x, y = rows()
    y[torch.rand(18) < 0.6] = -100
    return Net(skips), task_on(x, y, loss=nn.CrossEntropyLoss(torch.tensor([0.2, 1, 3])), clip_norm=0.1, batch_size=9)


class Recurrent(nn.Module):
    def __init__(self, packs=False):
        super().__init__()
        self.embed, self.rnn, self.last = (
            nn.Embedding(9, 4),
            nn.LSTM(4, 4, 2, dropout=0.2 * (not packs)),
            nn.Linear(4, 9),
        )
        self.last.weight, self.packs = self.embed.weight, packs

    def forward(self, tokens):
        x = self.embed(tokens.t())
        if self.packs:
            packed = rnn.pack_padded_sequence(x, (tokens > 2).sum(1).clamp(min=1), enforce_sorted=False)
            x = rnn.pad_packed_sequence(self.rnn(packed)[0], total_length=len(x))[0]
        else:
            x = self.rnn(x)[0]
        return self.last(functional.dropout(x.flatten(0, 1), 0.1, self.training)).view(len(x), -1, 9).permute(1, 2, 0)


def sequences(*lengths):
    return [(torch.randint(9, (6, length)), torch.randint(9, (6, length))) for length in lengths]


def scenarios():
    """Each gives a model, a task, and False if its batches must be taken whole."""
    sides = [(*rows(8)[:1], torch.rand(8, 6) * (step % 2), rows(8)[1]) for step in range(4)]
    tables = [(rows(8)[0], torch.randint(2, (8, 6)), torch.rand(2, 6), rows(8)[1]) for _ in range(2)]
    return {
        "skips": lambda: (Net(skips), task_on(*rows(), metrics=["accuracy"], clip_value=0.05)),
        "adam": lambda: (Net(skips), task_on(*rows(), optimizer=lambda p, _: torch.optim.AdamW(p, eps=1e-3))),
        "noise": lambda: (Net(noisy), task_on(*rows())),
        "layer drop": lambda: (Net(layer_drop), task_on(*rows())),
        "a counter": lambda: (Net(alternating), task_on(*rows()), False),
        "a side input": lambda: (Net(with_side), task_on(sides)),
        "a mask and a table": lambda: (Net(masked), task_on(tables)),
        "a custom function": lambda: (Net(lambda net, y: net.middle(Reverse.apply(y))), task_on(*rows())),
        "a checkpoint": lambda: (Net(lambda net, y: checkpoint(net.middle, y, use_reentrant=False)), task_on(*rows())),
        "an assertion": lambda: (Net(lambda net, y: y / 0 if y.isnan().any() else net.middle(y)), task_on(*rows())),
        "rows that mix": lambda: (Net(lambda net, y: net.middle(y.softmax(0))), task_on(*rows()), False),
        "a random choice": lambda: (Net(lambda net, y: functional.gumbel_softmax(y)), task_on(*rows()), False),
        "a size that matters": lambda: (
            Net(lambda net, y: net.middle(y) if len(y) == 8 else y),
            task_on(*rows(16)),
            False,
        ),
        "the first rows": lambda: (
            Net(lambda net, y: net.middle(y * (torch.arange(len(y)) < 5)[:, None])),
            task_on(*rows()),
            False,
        ),
        "gradients that mix": lambda: (Net(lambda net, y: net.middle(Centred.apply(y))), task_on(*rows()), False),
        "contrastive": lambda: (Net(noisy), task_on(*rows(), step=contrastive)),
        "a penalty": lambda: (Net(skips), task_on(*rows(), step=penalised, metrics=["accuracy"])),
        "mixup": lambda: (Net(skips), task_on(*rows(), step=mixup)),
        "a sum over the length": lambda: (Net(skips), task_on(*rows(), step=by_length)),
        "dice": lambda: (Net(skips), task_on(*rows(), loss=dice)),
        "frozen": frozen,
        "thawing": thawing,
        "ignored labels": ignoring,
        "lengths": lambda: (Recurrent(), task_on(sequences(16, 9, 24))),
        "packed": lambda: (Recurrent(packs=True), task_on(sequences(5, 5, 7)), False),
        "NumPy's draws": lambda: (Net(skips), task_on(*rows(), step=numpy_mixup), False),
        "the first four rows": lambda: (Net(skips), task_on(*rows(), step=partly_labelled), False),
        "a first pass of its own": lambda: (Net(once), task_on(*rows()), False),
        "a count among the settings": lambda: (Net(skips), task_on(*rows(), optimizer=Counting)),
        "gradients by frequency": by_frequency,
        "spectral norm": spectral,
    }


def check_all(group):
    for number, (name, make) in enumerate(scenarios().items()):
        schedule = ("1f1b", "zero-bubble", "interleaved", "gpipe")[(number + group.size) % 4]
        replicas = [(0, 1), *((rank,) for rank in range(2, group.size))][:: 1 if number % 2 else -1]
        groups = replicas if number % 3 == 0 and schedule != "interleaved" else None
        mode = None if schedule in ("interleaved", "zero-bubble") else "any"
        with in_float64(seed := 100 * group.size + number):
            model, task, *is_split = make()
            try:
                assert_as_plain(
                    plan_for(model, task, group.size, schedule, 3, seed, mode, groups), model, task, group, *is_split
                )
            except Exception as error:
                error.add_note(f"With {name}, under {schedule}.")
                raise


def test_awkward_models_and_losses_train_as_in_the_plain_loop():
    launch(check_all, 3, timeout=60)
