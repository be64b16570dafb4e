"""Whatever a model does in eager PyTorch, it does with fusion on, and the reason for any fallback is given."""

import random

import numpy as np
import pytest
import torch
from agreement import Net, assert_training_agrees
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lanista
from lanista.fusion.compiled import lowering
from lanista.fusion.compiled.ops import activations

GENERATOR = torch.Generator().manual_seed(0)
BATCHES = [
    (torch.randn(size, 4, generator=GENERATOR), torch.randn(size, 4, generator=GENERATOR)) for size in (9, 9, 9, 5)
]


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class WithAModule(Reversal):
    @staticmethod
    def forward(context, x, module):
        return module(x)

    @staticmethod
    def backward(context, gradient):
        return gradient, None


class NoisySign(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, limit):
        context.save_for_backward(x.abs() < limit)
        return x.sign() * weight, x.view_as(x)

    @staticmethod
    def backward(context, first, second):
        return first * context.saved_tensors[0] * torch.rand_like(first) - second, first.sum(0), None


REVERSE = Reversal.apply


def counting(net, h):
    net.calls = getattr(net, "calls", 0) + 1
    return h * (1 if net.calls < 7 else 2)


def through_a_view(net, h):
    h[:, :2].mul_(2)
    return h


def averaging(net, h):
    net.average.mul_(0.9).add_(h.detach().mean(0), alpha=0.1)
    return h + net.average


def hooking(net, h):
    if h.requires_grad:
        h.register_hook(lambda gradient: 2 * gradient)
    return h


def own_generator(net, h):
    net.rng = getattr(net, "rng", None) or np.random.default_rng(0)
    return h * float(net.rng.random())


def stepping_buffer(net, h):
    net.count.add_(1)
    return h * (net.count * 0.1)


def reseeding(net, h):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return h + 1e-3 * torch.randn_like(h)


def catching(net, h):
    try:
        torch.linalg.cholesky(h.detach()[:1, :1])
    except RuntimeError:
        return -h
    return h


def remembering(net, h):
    scales = net.__dict__.setdefault("scales", {"scale": 1.0})

    class Remembering(Reversal):
        @staticmethod
        def forward(context, x):
            if x.max() > 2:
                scales["scale"] = 0.5
            return x.clone()

    return Remembering.apply(h) * scales["scale"]


FORWARDS = {
    "seeds or restores": [reseeding],
    "catches an exception": [lambda net, h: catching(net, h - h[0, 0].abs() - 0.01)],
    "custom autograd function (Remembering": [remembering],
    "depends on a tensor's value": [
        lambda net, h: h if h.mean().item() > 0 else -h,
        lambda net, h: h * h.mean().item(),
        lambda net, h: h + float(net.norm.running_mean.sum()),
    ],
    "random numbers": [lambda net, h: h * random.random(), lambda net, h: h * float(np.random.rand())],
    "changes Python state": [counting, own_generator],
    "custom autograd": [lambda net, h: WithAModule.apply(h, net.layer), lambda net, h: REVERSE(h)],
    "through a view": [through_a_view],
    "in place": [averaging],
    "counter": [stepping_buffer],
    "register_hook": [hooking],
    "samples": [lambda net, h: h.flip(0), lambda net, h: h.softmax(0), lambda net, h: h + h[0]],
    "made outside": [lambda net, h: h * torch.from_numpy(np.arange(4, dtype=np.float32))],
    "float64": [lambda net, h: h.double().tanh().float()],
    "erfc": [lambda net, h: h.erfc()],
}


SINGLE_CALLS = {
    "Reversal": lambda net, h: Reversal.apply(h),
    "NoisySign": lambda net, h: sum(NoisySign.apply(h, net.norm.weight, 0.8)),
    "randn_like": lambda net, h: F.dropout(h + torch.randn_like(h), 0.3, net.training) * torch.randn_like(h),
    "rand ": lambda net, h: h * (torch.rand(4) > 0.5) + torch.rand(len(h), 1),
    "bernoulli": lambda net, h: h * h.new_empty(len(h), 1).bernoulli_(0.8).div_(0.8),
    "rand_like": lambda net, h: h + 1e-3 * torch.rand_like(h.view(-1, 2, 2).transpose(1, 2)).flatten(1),
    "randint": lambda net, h: h * torch.randint(3, (len(h), 1)),
    "randperm": lambda net, h: h + h[torch.randperm(len(h))],
    "gumbel_softmax": lambda net, h: F.gumbel_softmax(h, hard=True),
}


@pytest.mark.parametrize("name", SINGLE_CALLS)
def test_random_calls_and_custom_functions_leave_the_rest_compiled(name):
    result = assert_training_agrees(around(SINGLE_CALLS[name]), BATCHES, name)
    assert result.fused and "that call alone" in result.unfused_reason


def test_a_custom_function_that_adds_to_gradients_by_itself_does_so_once():
    def make():
        layer = nn.Linear(4, 4)

        class Sly(Reversal):
            @staticmethod
            def backward(context, gradient):
                torch.autograd.backward(layer.bias, gradient.sum(0))
                return gradient

        return Net(lambda net, x: Sly.apply(net.layer(x)), layer=layer)

    assert not assert_training_agrees(make, BATCHES, "differed").unfused_reason.endswith("alone runs in PyTorch")


@pytest.mark.parametrize("reason, forward", [(reason, one) for reason, many in FORWARDS.items() for one in many])
def test_what_cannot_be_replayed_runs_in_pytorch(reason, forward):
    assert_training_agrees(around(forward), BATCHES, reason)


def around(forward):
    def make():
        parts = {
            "layer": nn.Linear(4, 4),
            "norm": nn.BatchNorm1d(4),
            "average": torch.zeros(4),
            "count": torch.tensor(0),
        }
        return Net(lambda net, x: F.dropout(forward(net, net.norm(net.layer(x))), 0.2, net.training), **parts)

    return make


def test_attention_that_is_skipped_at_first_still_gets_the_same_masks():
    def make():
        block = nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True)
        forward = lambda net, x: net.last(net.block(x[:, None])[:, 0] if x[0, 0] != BATCHES[0][0][0, 0] else x)  # noqa: E731
        return Net(forward, block=block, last=nn.Linear(4, 4))

    assert assert_training_agrees(make, BATCHES, "alone").fused


def test_a_model_from_torch_compile_trains():
    layers = lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Linear(4, 4))  # noqa: E731
    task = lanista.Task(train=BATCHES, valid=BATCHES, loss=F.mse_loss, epochs=2)
    results = []
    for wrap in (lambda model: torch.compile(model, backend="eager"), lambda model: model):
        torch.manual_seed(0)
        results.append(lanista.train(wrap(layers()), task).metrics)
    assert results[0] == pytest.approx(results[1], rel=1e-4)


def test_a_counter_in_a_closure_sees_every_call():
    counts = []

    def make():
        counts.append([0])
        count = counts[-1]

        def forward(net, x):
            count[0] += 1
            return net.layer(x) * min(count[0] / 10, 1)

        return Net(forward, layer=nn.Linear(4, 4))

    assert_training_agrees(make, BATCHES, "changes Python state")
    assert counts == [[24], [24]]


def test_a_scripted_part_is_not_taken_for_a_constant():
    scripted = torch.jit.CompilationUnit("def squash(x):\n    return x.tanh()\n").squash
    assert_training_agrees(
        lambda: Net(lambda net, x: net.layer(scripted(x)), layer=nn.Linear(4, 4)), BATCHES, "outside"
    )


def hooked(register):
    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        register(model)
        return model

    return make


def test_forward_hooks_are_compiled():
    def register(model):
        model[0].register_forward_hook(lambda module, inputs, output: output * 3)
        model[2].register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)

    assert_training_agrees(hooked(register), BATCHES)


@pytest.mark.parametrize(
    "register",
    [
        lambda model: model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5)),
        lambda model: model[2].register_full_backward_hook(lambda module, given, _: (given[0] * 1.001,)),
    ],
)
def test_backward_hooks_run(register):
    assert_training_agrees(hooked(register), BATCHES, "hook")


@pytest.mark.parametrize(
    "reason, optimizer",
    [
        ("Rprop", lambda parameters, _: torch.optim.Rprop(parameters)),
        ("LBFGS", lambda parameters, _: torch.optim.LBFGS(parameters, lr=0.1, max_iter=2)),
        ("Halved", lambda parameters, _: type("Halved", (torch.optim.SGD,), {})(parameters, lr=0.1)),
    ],
)
def test_other_optimizers_run(reason, optimizer):
    assert_training_agrees(lambda: nn.Linear(4, 4), BATCHES, reason, optimizer=optimizer)


class Annealed(nn.Sequential):
    def train(self, mode=True):
        if mode:
            self[1].p /= 2
        return super().train(mode)


def test_python_state_that_changes_between_epochs_is_noticed():
    assert_training_agrees(lambda: Annealed(nn.Linear(4, 4), nn.Dropout(0.8)), BATCHES)


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_a_scheduler_may_freeze_a_layer(interval):
    class Freezer:
        def __init__(self, optimizer, choose):
            self.weight, self.calls = optimizer.param_groups[0]["params"][0], 0

        def step(self):
            self.calls += 1
            self.weight.requires_grad_(self.calls % 2 == 0)

    assert_training_agrees(hooked(lambda model: None), BATCHES, scheduler=Freezer, scheduler_interval=interval)


def test_lazy_layers_are_compiled_once_they_exist():
    assert_training_agrees(lambda: nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Linear(6, 4)), BATCHES)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_masks(reentrant):
    def make(recompute):
        def forward(net, x):
            h = net.first(x)
            return checkpoint(net.block, h, use_reentrant=reentrant) if recompute and net.training else net.block(h)

        torch.manual_seed(0)
        return Net(
            forward, first=nn.Linear(4, 4), block=nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 4), nn.Dropout(0.2))
        )

    task = lanista.Task(train=BATCHES, loss=F.mse_loss, epochs=2, optimizer=lambda w, _: torch.optim.SGD(w, lr=0.1))
    models = [make(True), make(False)]
    for model in models:
        lanista.train(model, task, fuse="always")
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_a_batch_changed_in_place_is_not_changed_for_the_next_epoch():
    assert_training_agrees(lambda: Net(lambda net, x: net.layer(x.mul_(2)), layer=nn.Linear(4, 4)), BATCHES)


def test_a_wrong_kernel_is_caught_before_it_is_trusted(monkeypatch):
    def wrong(program, input):
        return activations.sigmoid(program, program.in_lanes(input))

    monkeypatch.setitem(lowering.RULES, "tanh", wrong)
    assert_training_agrees(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), BATCHES, "differed")


@pytest.mark.parametrize("interval, reason", [("epoch", None), ("step", "keeps changing")])
@pytest.mark.parametrize("reads", ["count", "rate", "side effect"])
def test_a_loss_may_follow_the_schedule(reads, interval, reason):
    held = {}

    def scheduler(optimizer, choose):
        def factor(count):
            held["weight"] = count / 10
            return 1 / (1 + count)

        made = torch.optim.lr_scheduler.LambdaLR(optimizer, factor if reads == "side effect" else lambda n: 1 / (1 + n))
        held.update({"count": {"scheduler": made}, "rate": {"optimizer": optimizer}}.get(reads, {}))
        return made

    def loss(outputs, targets):
        if reads == "count":
            return F.mse_loss(outputs, targets) * (1 + held["scheduler"].last_epoch / 10)
        return F.mse_loss(outputs, targets) * (1 + (held.get("weight") or 0) + 9 * _rate(held))

    assert_training_agrees(
        lambda: nn.Linear(4, 4), BATCHES * 2, reason, loss=loss, scheduler=scheduler, scheduler_interval=interval
    )


def _rate(held):
    return held["optimizer"].param_groups[0]["lr"] if "optimizer" in held else 0.0


@pytest.mark.parametrize(
    "reason, forward",
    [
        ("depends on the data", lambda h, x: h[:, : (x[0] > 0).sum() + 1].mean(1, keepdim=True) + h),
        ("depends on the data", lambda h, x: h * torch.arange((x[0] > 0).sum() + 1).sum()),
        ("too large", lambda h, x: h * ((x.abs() * 9).long() * 1_000_003 % 7)),
        ("full_like", lambda h, x: h * torch.full_like(h, x.mean())),
    ],
)
def test_sizes_and_numbers_that_come_from_the_data(reason, forward):
    assert_training_agrees(lambda: Net(lambda net, x: forward(net.layer(x), x), layer=nn.Linear(4, 4)), BATCHES, reason)


def test_large_integers_in_a_later_batch_are_left_to_pytorch():
    batches = [(x, torch.full((len(x), 1), 5 + 2**25 * index), y) for index in (0, 1) for x, y in BATCHES]
    make = lambda: Net(lambda net, x, number: net.layer(x) * (number + 2 == 7), layer=nn.Linear(4, 4))  # noqa: E731
    assert_training_agrees(make, batches, "integers above")
