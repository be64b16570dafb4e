"""Every compiled operation of dense networks, alone and in random networks, against plain PyTorch."""

import random
from functools import partial

import pytest
import torch
from agreement import Net, assert_close, assert_model_agrees, assert_step_agrees, projection, trained
from torch import nn
from torch.nn import functional as F

BATCH_SIZES = [1, 2, 7, 16, 17, 33, 64, 100]
ACTIVATIONS = [
    nn.ReLU, partial(nn.ReLU, inplace=True), nn.ReLU6, nn.GELU, partial(nn.GELU, "tanh"), nn.SiLU, nn.Tanh, nn.Sigmoid,
    nn.ELU, partial(nn.CELU, 0.7), nn.SELU, partial(nn.LeakyReLU, 0.2), nn.PReLU, nn.Mish, nn.Softplus, nn.Softsign,
    partial(nn.Softplus, 2.0, 3.0), nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.LogSigmoid, nn.Identity,
    partial(nn.Softmax, -1), partial(nn.LogSoftmax, -1),
]  # fmt: skip


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda make: repr(make()))
@pytest.mark.parametrize("scale", [0.01, 4.0, 300.0])
def test_activation(activation, scale):
    model = Net(lambda net, x: net.f(x + net.shift), f=activation(), shift=nn.Parameter(torch.zeros(9)))
    assert_model_agrees(model, scale * torch.randn(21, 9), tolerance=2e-5)


def assign(net, h, x):
    h = h.clone()
    h[:, 1:3] = x[:, :2]
    h[:, 0] = 2.0
    return h


def in_place(net, h, x):
    h += x
    h *= 2
    return h.sub_(1).relu_()


EXPRESSIONS = {
    "numbers": lambda net, h, x: (2 - h) * 3 + 1 / (h * h + 1) - h / 4 + (-h) + torch.add(h, x, alpha=0.3),
    "tensors": lambda net, h, x: (h - x) * h / (x.abs() + 1) + torch.sub(h, x, alpha=2),
    "powers": lambda net, h, x: h**2 + h.pow(3) + (h.abs() + 1) ** -2 + h.abs() ** 1.5 + (h.square() + 1).rsqrt(),
    "logarithms": lambda net, h, x: h.exp() + (h.abs() + 0.1).log() + h.square().log1p() + h.relu().sqrt(),
    "limits": lambda net, h, x: h.clamp(-0.3, 0.4) + h.clamp(min=0.1) + torch.maximum(h, x) * h.minimum(x),
    "masks": lambda net, h, x: torch.where(x > 0, h, 0.5) + h.masked_fill((x < 0.2) & ~(h >= x), 3.0),
    "where as a method": lambda net, h, x: h.where(x.relu() != 0, x),
    "flags": lambda net, h, x: h * (x <= 0).float() + (x * 3).long() * h,
    "vector": lambda net, h, x: h * net.vector + net.vector.sigmoid() - net.offset,
    "scalar": lambda net, h, x: h * net.scalar.exp() + net.vector[2],
    "constants": lambda net, h, x: h * torch.arange(6) + torch.ones(len(h), 6) + torch.zeros_like(h) + h.new_ones(6),
    "column": lambda net, h, x: h * x[:, :1] + h[:, 2, None],
    "outer": lambda net, h, x: h.unsqueeze(2) * h.unsqueeze(1),
    "cat": lambda net, h, x: torch.cat([h, x, h[:, ::2], net.vector.expand(len(h), 6)], dim=1),
    "stack": lambda net, h, x: torch.stack([h, x, h * x], dim=1).transpose(1, 2).flatten(1),
    "split": lambda net, h, x: h.chunk(2, -1)[0] * h.split([3, 3], 1)[1] + h.unbind(1)[4][:, None],
    "reorder": lambda net, h, x: h[:, [0, 0, 5, 2, 1, 1]] + h.flip(1) + h.roll(2, 1) + h[:, net.order],
    "pad": lambda net, h, x: F.pad(h, (1, 2), value=0.5) + F.pad(h, (3, 0), "replicate") + h[:, :3].repeat(1, 3),
    "merged batch": lambda net, h, x: net.pair(h.reshape(-1, 2)).view(len(h), -1),
    "squeeze": lambda net, h, x: h[:, :1].squeeze().sigmoid().reshape(len(h), 1),
    "sums": lambda net, h, x: h.view(-1, 2, 3).sum(1) * h.mean(-1, keepdim=True) + h.view(-1, 3, 2).mean(2),
    "across the batch": lambda net, h, x: (h - h.mean(0)) * h.sum() + h.var(0, unbiased=False) + x.mean(),
    "deviation": lambda net, h, x: h / h.std(1, keepdim=True) + F.normalize(h, dim=-1),
    "norms": lambda net, h, x: h.norm(dim=1, keepdim=True) * torch.linalg.norm(h, 1, -1)[:, None] + net.matrix.norm(),
    "similarity": lambda net, h, x: F.cosine_similarity(h, x) * F.pairwise_distance(h, net.vector) + h.logsumexp(1),
    "all pairs": lambda net, h, x: F.cosine_similarity(h[:, None], net.matrix.T, dim=2),
    "blends": lambda net, h, x: h.lerp(x, 0.3) + torch.addcmul(x, h, h, value=2) + h.erf() * h.sign() + h.max(x),
    "either": lambda net, h, x: h * ((x > 1) | (x < 0)) + torch.mul(*torch.broadcast_tensors(h[:, :1], net.vector)),
    "bilinear": lambda net, h, x: F.bilinear(h[:, :2], h[:, 2:], net.matrix.view(3, 2, 4), net.vector[:3]),
    "gather": lambda net, h, x: h.view(-1, 3, 2).gather(1, (x.abs() * 3).clamp(max=2).long().view(-1, 3, 2)[:, :2, :1]),
    "pick": lambda net, h, x: h.view(-1, 3, 2)[torch.arange(len(h)), x[:, 0].clamp(-3, 2).long()],
    "table": lambda net, h, x: h[..., None] * net.matrix[(3 * x).clamp(-6, 5).long()],
    "one-hot": lambda net, h, x: h * F.one_hot(x.max(1).indices, 6),
    "divergence": lambda net, h, x: h * F.kl_div(h, x.relu(), reduction="batchmean")
    + F.kl_div(h, h * x, reduction="none", log_target=True) + F.poisson_nll_loss(h, x.abs()),
    "running sums": lambda net, h, x: h.view(-1, 3, 2).cumsum(1).flatten(1) * net.vector.cumsum(0),
    "positions": lambda net, h, x: h * ((x > 0).cumsum(1).int() * (x < 1).int() + 1) * (x * 2).long().bool(),
    "winners": lambda net, h, x: h * x.argmax(1, keepdim=True) - h.argmin(-1)[:, None],
    "gaps": lambda net, h, x: h * x.log().isnan() + (h + x.log()).nan_to_num(0.5)
    + (x / (x > 0)).nan_to_num().sign(),
    "triplets": lambda net, h, x: h * F.triplet_margin_loss(h, x, h.flip(1), swap=True),
    "ensemble": lambda net, h, x: torch.baddbmm(
        net.vector[:4], h.view(-1, 2, 3).transpose(0, 1), net.matrix.view(2, 3, 4)
    ).sum(0),
    "ellipsis": lambda net, h, x: torch.einsum("...i,oi->...o", h.view(-1, 3, 2), net.pair.weight),
    "gate": lambda net, h, x: F.glu(h),
    "softmax inside": lambda net, h, x: h.view(-1, 3, 2).softmax(1),
    "matrix": lambda net, h, x: h @ net.matrix + h @ net.layer.weight.t()[:, :4] + (h @ net.vector)[:, None],
    "computed weight": lambda net, h, x: F.linear(h, net.layer.weight * net.offset, net.vector * 2),
    "addmm": lambda net, h, x: torch.addmm(net.vector[:4], h, net.matrix),
    "tied": lambda net, h, x: net.layer(net.layer(h).tanh()),
    "assign": assign,
    "in place": in_place,
    "without gradient": lambda net, h, x: h * h.detach() + torch.no_grad()(torch.sigmoid)(h),
    "dropout": lambda net, h, x: F.dropout(h, 0.3, net.training) + F.dropout(x, 0.0) + F.dropout(h, 0.5, True),
    "all dropped": lambda net, h, x: h + F.dropout(h, 1.0, net.training),
}  # fmt: skip


@pytest.mark.parametrize("batch_size", [1, 6, 19])
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression(name, batch_size):
    model = Net(
        lambda net, x: EXPRESSIONS[name](net, net.layer(x), x),
        layer=nn.Linear(6, 6),
        pair=nn.Linear(2, 5),
        vector=nn.Parameter(torch.randn(6)),
        matrix=nn.Parameter(torch.randn(6, 4)),
        scalar=nn.Parameter(torch.tensor(0.3)),
        offset=torch.randn(6),
        order=torch.tensor([3, 1, 4, 1, 5, 0]),
    )
    assert_model_agrees(model, torch.randn(batch_size, 6))


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("inputs, outputs", [(1, 1), (15, 17), (64, 8), (5, 70), (530, 13), (9, 530)])
def test_linear(inputs, outputs, batch_size):
    assert_model_agrees(nn.Sequential(nn.Linear(3, inputs), nn.Linear(inputs, outputs)), torch.randn(batch_size, 3))


def test_linear_over_a_long_sequence():
    assert_model_agrees(nn.Sequential(nn.Linear(3, 200), nn.Linear(200, 7, bias=False)), torch.randn(18, 40, 3))


NORMS = {
    "layer": lambda: nn.LayerNorm(5),
    "layer, two dimensions": lambda: nn.LayerNorm((4, 5), bias=False),
    "layer, plain": lambda: nn.LayerNorm(5, elementwise_affine=False),
    "rms": lambda: nn.RMSNorm(5, eps=1e-6),
    "batch": lambda: nn.BatchNorm1d(4, momentum=0.3),
    "batch, plain": lambda: nn.BatchNorm1d(4, affine=False, track_running_stats=False),
    "batch, merged": lambda: nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(5), nn.Unflatten(0, (-1, 4))),
    "batch, frozen": lambda: Net(lambda net, x: F.batch_norm(x, net.mean, net.var, net.scale), mean=torch.randn(4),
                                 var=torch.rand(4) + 0.5, scale=nn.Parameter(torch.ones(4))),
}  # fmt: skip


@pytest.mark.parametrize("batch_size", [1, 16, 37])
@pytest.mark.parametrize("name", NORMS)
def test_norm(name, batch_size):
    model = nn.Sequential(nn.Linear(3, 5), NORMS[name]())
    for weight in model[1].parameters():
        nn.init.normal_(weight)
    assert_model_agrees(model, torch.randn(batch_size, 4, 3) + 5)


@pytest.mark.parametrize("batch_size", [1, 35])
@pytest.mark.parametrize("width", [1, 8, 16, 21])
def test_embedding(width, batch_size):
    def forward(net, tokens):
        return net.table(tokens + net.offsets) + net.places(torch.arange(3)) + net.table(tokens[:, 0])[:, None]

    table, places = nn.Embedding(9, width, padding_idx=2), nn.Embedding(3, width)
    model = Net(forward, table=table, places=places, offsets=torch.tensor([0, 2, 4]))
    assert_model_agrees(model, torch.randint(5, (batch_size, 3)))


def labels(count, *shape):
    return torch.randint(5, (count, *shape))


def ignoring(count):
    return labels(count).index_fill(0, torch.arange(1, count, 3), -100)


def shares(count):
    return torch.rand(count, 5).softmax(1)


def focal(outputs, targets):
    each = F.cross_entropy(outputs, targets, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


WEIGHTS = torch.tensor([0.2, 1.0, 3.0, 0.0, 0.5])
LOSSES = {
    "cross entropy": (F.cross_entropy, labels),
    "summed": (nn.CrossEntropyLoss(reduction="sum"), labels),
    "ignoring": (F.cross_entropy, ignoring),
    "ignoring a class": (nn.CrossEntropyLoss(ignore_index=4, label_smoothing=0.1), lambda count: labels(count).flip(0)),
    "weighted": (nn.CrossEntropyLoss(WEIGHTS + 0.1), ignoring),
    "weighted and smoothed": (nn.CrossEntropyLoss(WEIGHTS + 0.1, label_smoothing=0.2), ignoring),
    "soft": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), shares),
    "focal": (focal, labels),
    "per position": (lambda x, y: F.cross_entropy(torch.stack([x, 2 * x], 2), y), lambda count: labels(count, 2)),
    "flattened": (lambda x, y: F.cross_entropy(x.repeat(1, 2).view(-1, 5), y.view(-1)), lambda n: labels(n, 2)),
    "nll": (lambda x, y: F.nll_loss(x.log_softmax(1), y), labels),
    "binary": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y), shares),
    "logits": (nn.BCEWithLogitsLoss(WEIGHTS, pos_weight=WEIGHTS + 1), shares),
    "integer targets": (F.binary_cross_entropy_with_logits, lambda count: labels(count, 5) % 2),
    "mse": (F.mse_loss, shares),
    "l1": (nn.L1Loss(reduction="sum"), shares),
    "smooth l1": (nn.SmoothL1Loss(beta=0.4), shares),
    "huber": (nn.HuberLoss(delta=0.6), shares),
    "rmse": (lambda x, y: F.mse_loss(x, y).sqrt() + 0.1 * x.abs().mean(), shares),
}  # fmt: skip


@pytest.mark.parametrize("batch_size", [2, 16, 45])
@pytest.mark.parametrize("name", LOSSES)
def test_loss(name, batch_size):
    loss, targets = LOSSES[name]
    assert_step_agrees(nn.Linear(4, 5), (2 * torch.randn(batch_size, 4), targets(batch_size)), loss=loss)


def test_step_function_with_a_penalty():
    def step(model, batch, choose):
        outputs = model(batch["x"])
        return F.mse_loss(outputs, batch["labels"]) + 0.1 * sum(w.square().sum() for w in model.parameters()), outputs

    assert_step_agrees(nn.Linear(4, 2), {"x": torch.randn(20, 4), "labels": torch.randn(20, 2)}, step=step)


def random_network(rng, size):
    blocks = []
    for _ in range(rng.randint(1, 4)):
        width = rng.choice([size, rng.randint(3, 70)])
        layers = [nn.Linear(size, width, bias=rng.random() < 0.8)]
        layers += [rng.choice([nn.LayerNorm, nn.BatchNorm1d, nn.Identity])(width), rng.choice(ACTIVATIONS)()]
        layers += [nn.Dropout(rng.choice([0.0, 0.2, 0.6]))]
        layers[0].requires_grad_(rng.random() < 0.8)
        if rng.random() < 0.3:
            blocks.append(Net(lambda net, x: torch.cat([x, net.body(x)], -1), body=nn.Sequential(*layers)))
            width += size
        else:
            join = (lambda net, x: x + net.body(x)) if width == size else (lambda net, x: net.body(x))
            blocks.append(Net(join, body=nn.Sequential(*layers), unused=nn.Linear(1, 1)))
        size = width
    return nn.Sequential(*blocks, nn.Linear(size, 5))


@pytest.mark.parametrize("seed", range(60))
def test_random_network(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size, batch_size = rng.randint(3, 40), rng.choice([rng.randint(5, 140), 64])
    loss, targets = LOSSES[rng.choice(list(LOSSES))]
    clipping = rng.choice([{}, {"clip_norm": 0.1}, {"clip_norm": 1e3}, {"clip_value": 0.01}])
    batch = torch.randn(batch_size, size), targets(batch_size)
    assert_step_agrees(random_network(rng, size), batch, loss=loss, tolerance=1e-3, **clipping)


def random_optimizer(seed, parameters, choose):
    rng = random.Random(seed)
    groups = [{"params": parameters[:1], "lr": 0.03, "weight_decay": 0.0}, {"params": parameters[1:3]}]
    common = {"lr": 10 ** rng.uniform(-3, -1), "weight_decay": rng.choice([0, 0.1]), "maximize": rng.random() < 0.3}
    if seed >= 40:
        either = rng.random() < 0.5
        kind, own = [
            (torch.optim.RMSprop, {"alpha": 0.9, "centered": either, "momentum": 0.6 * (seed % 5 < 3), "eps": 1e-3}),
            (torch.optim.NAdam, {"decoupled_weight_decay": either, "momentum_decay": 0.1}),
            (torch.optim.RAdam, {"decoupled_weight_decay": either, "betas": (0.8, 0.99)}),
            (torch.optim.Adamax, {"betas": (0.8, 0.9)}),
            (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5 * either}),
            (torch.optim.Adadelta, {"rho": 0.8, "eps": 1e-2}),
        ][seed % 6]
        return kind(groups, **common, **own)
    if seed % 3 == 0:
        variants = [{}, {"momentum": 0.9}, {"momentum": 0.8, "nesterov": True}, {"momentum": 0.7, "dampening": 0.3}]
        return torch.optim.SGD(groups, **common, **variants[seed // 3 % 4])
    adam = {"betas": (rng.uniform(0.5, 0.95), rng.choice([0.9, 0.999])), "eps": rng.choice([1e-8, 1e-2])}
    kind = torch.optim.Adam if seed % 3 == 1 else torch.optim.AdamW
    return kind(groups, **common, **adam, amsgrad=rng.random() < 0.5, fused=rng.choice([None, True]))


class Warmup:
    """A scheduler written by hand."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        self.optimizer.param_groups[1]["lr"] *= 1.1


schedulers = torch.optim.lr_scheduler


def one_cycle(optimizer, choose):
    has_momentum = not {"momentum", "betas"}.isdisjoint(optimizer.defaults)
    return schedulers.OneCycleLR(optimizer, 0.05, total_steps=18, cycle_momentum=has_momentum)


SCHEDULES = [
    {},
    {"scheduler": one_cycle, "scheduler_interval": "step"},
    {"scheduler": lambda o, _: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)), "scheduler_interval": "step"},
    {"scheduler": lambda o, _: schedulers.StepLR(o, 1, 0.5), "scheduler_interval": "epoch"},
    {"scheduler": lambda o, _: Warmup(o), "scheduler_interval": "step"},
]


@pytest.mark.parametrize("seed", range(70))
def test_updates_from_equal_gradients(seed):
    """The loss is linear in the weights, so that both sides get the same gradients at every step."""
    batches = [(torch.randn(size, 37), torch.randn(size, 37)) for size in (8, 8, 8, 8, 8, 3)]
    settings = {"optimizer": partial(random_optimizer, seed), "loss": projection, "epochs": 3, **SCHEDULES[seed % 5]}
    runs = []
    for fuse in ("always", False):
        torch.manual_seed(seed)
        weights = {name: nn.Parameter(torch.randn(size)) for name, size in zip("abcd", (37, 1, 5, 37), strict=True)}
        model = Net(lambda net, x: x * net.a + net.b + net.d, **weights)
        runs.append((model, *trained(model, batches, fuse, clip_norm=[None, 3.0][seed % 2], **settings)))
    (model, result, optimizer, _), (plain, _, plain_optimizer, _) = runs
    assert result.fused and result.unfused_reason is None
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_close(ours, theirs, name, tolerance=1e-5)
        assert optimizer.state[ours].keys() == plain_optimizer.state[theirs].keys()
        for key, wanted in plain_optimizer.state[theirs].items():
            assert_close(optimizer.state[ours][key], wanted, f"{key} of {name}", 1.0, tolerance=2e-5)
    assert [group["lr"] for group in optimizer.param_groups] == [group["lr"] for group in plain_optimizer.param_groups]
