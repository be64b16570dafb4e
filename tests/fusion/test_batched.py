"""Every member of a batched cohort follows its own run in plain PyTorch, on the CPU and on a GPU."""

import random

import pytest
import torch
from agreement import Net
from torch import nn
from torch.nn import functional as F

import lanista
from lanista.fusion.batched import pack, rules, troupe
from lanista.strategies import Manual


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(troupe, "LEAST_SAVING", 0)
    return request.param


def data(count=100):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, 12, generator=generator)
    return x, torch.randint(7, (count, 5), generator=generator), x[:, :3].argmax(1)


def optimizer(weights, choose):
    rng = random.Random(choose.int("seed", 0, 99))
    groups = [{"params": weights[:1], "weight_decay": 0.1}, {"params": weights[1 : rng.choice([None, -1])]}]
    kind, options = rng.choice(
        [
            (torch.optim.SGD, {}),
            (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
            (torch.optim.SGD, {"momentum": 0.5, "dampening": 0.2, "maximize": True}),
            (torch.optim.Adam, {"amsgrad": True, "betas": (0.8, 0.7), "eps": 1e-4}),
            (torch.optim.AdamW, {"eps": 1e-4}),
        ]
    )
    return kind(groups, lr=rng.uniform(0.005, 0.02), **options)


def run(make, device, fuse="batched", count=6, columns=None, dtype=torch.float64, **settings):
    """Candidate `seed` is `make(Random(seed))`. In float64, rounding does not grow into a difference."""
    columns = columns or data()
    settings = {
        "loss": F.cross_entropy,
        "optimizer": optimizer,
        "scheduler": lambda optimizer, _: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12),
        "scheduler_interval": "step",
        "clip_norm": lambda choose: [None, 0.3][choose.int("seed", 0, 99) % 2],
        "clip_value": lambda choose: [None, None, 0.02][choose.int("seed", 0, 99) % 3],
        "metrics": ["accuracy"],
    } | settings
    task = lanista.Task(train=columns, valid=columns, epochs=2, batch_size=22, valid_batch_size=22, **settings)

    def space(choose):
        return make(random.Random(choose.int("seed", 0, 99))).to(dtype)

    strategy = Manual([{"seed": seed} for seed in range(count)])
    options = {"fuse": fuse, "device": device, "keep": "all", "workers": 1}
    return lanista.search(space, task, minimize="loss", strategy=strategy, **options).trials


def assert_follow(trials, plain, reason=None, tolerance=1e-7):
    for trial, other in zip(trials, plain, strict=True):
        assert trial.state == other.state, trial.error
        if trial.state == "complete":
            assert reason in trial.unfused_reason if reason else trial.fused and not trial.unfused_reason, (
                trial.unfused_reason
            )
            torch.testing.assert_close(trial.history, other.history, rtol=tolerance, atol=tolerance)
            weights = trial.model().state_dict(), other.model().state_dict()
            torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance)


def assert_agrees(make, device, reason=None, tolerance=1e-7, **settings):
    trials = run(make, device, **settings)
    assert_follow(trials, run(make, device, False, **settings), reason, tolerance)
    return trials


def dense(rng):
    layers, size = [], 12
    for _ in range(rng.randint(1, 3)):
        width = rng.choice([5, 16, 64, 70])
        layers.append(nn.Linear(size, width, bias=rng.random() < 0.8))
        layers.append(rng.choice([nn.Identity, nn.LayerNorm, nn.BatchNorm1d])(width))
        layers.append(rng.choice([nn.ReLU(inplace=True), nn.GELU(), nn.Tanh(), nn.Sigmoid(), nn.Softmax(1)]))
        layers.append(nn.Dropout(rng.choice([0, 0.1, 0.4])))
        size = width
    return Net(lambda net, x, _: net.body(x), body=nn.Sequential(*layers, nn.Linear(size, 3)))


def convolutional(rng):
    def forward(net, x, _):
        x = net.stem(x.view(-1, 1, 3, 4))
        x += net.block(x.clone())
        return net.head(F.max_pool2d(x, 2).mean((2, 3)))

    width, kernel = rng.choice([2, 4]), rng.choice([1, 3])
    inner = nn.Conv2d(width, width, kernel, padding="same", groups=rng.choice([1, width]))
    block = nn.Sequential(inner, nn.BatchNorm2d(width), nn.SiLU(), nn.GroupNorm(2, width))
    return Net(forward, stem=nn.Conv2d(1, width, 3, padding=1), block=block, head=nn.Linear(width, 3))


def attending(rng, dropout=0.0):
    def forward(net, _, tokens):
        x = net.layer(net.table(tokens) + net.table(torch.arange(5, device=tokens.device)))
        return F.linear(x[:, -1], net.table.weight)[:, :3]

    width = rng.choice([8, 12])
    layer = nn.TransformerEncoderLayer(width, 2, rng.choice([8, 20]), dropout, batch_first=True)
    return Net(forward, table=nn.Embedding(7, width, padding_idx=rng.choice([None, None, 0])), layer=layer)


def recurrent(rng):
    parts = {"table": nn.Embedding(7, 4), "rnn": rng.choice([nn.LSTM, nn.GRU])(4, 6, batch_first=True)}
    return Net(lambda net, _, tokens: net.head(net.rnn(net.table(tokens))[0][:, -1]), head=nn.Linear(6, 3), **parts)


FROZEN = nn.Linear(12, 12).double().requires_grad_(False)


def adapted(rng):
    def forward(net, x, _):
        x = net.frozen(x + net.up(net.down(x))).tanh()
        with torch.no_grad():
            net.average.lerp_(x.mean(0), 0.1)
        padded = x.new_zeros(len(x), 14)
        padded[:, 1:13] = x
        return net.head(padded)

    rank = rng.choice([2, 3])
    parts = {"down": nn.Linear(12, rank), "up": nn.Linear(rank, 12), "head": nn.Linear(14, 3)}
    return Net(forward, frozen=FROZEN, average=torch.zeros(12), **parts)


@pytest.mark.parametrize("make, count", [(dense, 16), (convolutional, 8), (attending, 8), (recurrent, 4), (adapted, 6)])
def test_each_candidate_follows_its_own_run(device, make, count):
    trials = assert_agrees(make, device, count=count)
    assert all(trial.state == "complete" for trial in trials)


@pytest.mark.parametrize("make", [dense, convolutional])
def test_candidates_that_stay_separate_do_too(device, make, monkeypatch):
    monkeypatch.setattr(troupe.Troupe, "_merge", lambda *_: None)
    assert_agrees(make, device, count=10)


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-4), ("bfloat16", 0.05)])
def test_lower_precision(device, precision, tolerance):
    settings = {"optimizer": lambda weights, _: torch.optim.SGD(weights, 0.01), "precision": precision}
    assert_agrees(dense, device, tolerance=tolerance, dtype=torch.float32, **settings)


@pytest.mark.cuda
def test_replayed_attention_draws_pytorchs_own_masks():
    assert_agrees(lambda rng: attending(rng, dropout=0.2), "cuda")


def test_unlike_dense_networks_take_few_calls(monkeypatch):
    programs = []
    monkeypatch.setattr(troupe, "program_of", lambda tapes: programs.append(pack.program_of(tapes)) or programs[-1])
    run(dense, "cpu", count=40, optimizer=lambda weights, _: torch.optim.AdamW(weights))
    assert len(programs) == 4 and all(program.merged_calls < 80 for program in programs)


def test_a_nan_or_a_bad_index_fails_only_its_own_trial(device):
    def reader(rng):
        def forward(net, x, tokens):
            return net.head((x[:, column, None] * net.table(tokens).sum(1)).tanh())

        column = rng.choice([0, 11])
        return Net(forward, table=nn.Embedding(rng.choice([7, 100]), 4), head=nn.Linear(4, 3))

    x, tokens, labels = data()
    x[77, 11], tokens[33, 2] = float("nan"), 99
    trials = assert_agrees(reader, device, count=12, columns=(x, tokens, labels))
    errors = "".join(trial.error or "" for trial in trials)
    assert "NaN" in errors and "out of range" in errors and any(trial.state == "complete" for trial in trials)


@pytest.mark.parametrize("fuse", ["batched", False])
@pytest.mark.parametrize(
    "read",
    [
        lambda x, tokens: x.gather(1, tokens),
        lambda x, tokens: x[..., tokens[:, 0]].sum(1, keepdim=True),
        lambda x, tokens: F.one_hot(tokens[:, 0], 7),
    ],
)
def test_a_wild_position_is_an_exception(device, fuse, read):
    x, tokens, labels = data()
    tokens[70, 0] = 2**40
    model = Net(lambda net, x, tokens: net.head(x) * read(x, tokens).sum(1, keepdim=True), head=nn.Linear(12, 3))
    task = lanista.Task(train=(x, tokens, labels), loss=F.cross_entropy, batch_size=10)
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)|smaller than"):
        lanista.train(model, task, fuse=fuse, device=device)
    assert torch.ones(1, device=device).item() == 1


@pytest.mark.parametrize(
    "reason, change",
    [
        ("depends on the data", lambda h: h + h[h > 0].mean()),
        ("rand", lambda h: h + torch.randn_like(h)),
        ("tensor's value", lambda h: h * h.mean().item()),
    ],
)
def test_what_cannot_be_replayed_runs_in_pytorch(device, reason, change):
    def make(rng):
        return Net(lambda net, x, _: change(net.head(x)), head=nn.Linear(12, 3))

    assert_agrees(make, device, reason, count=2)


def test_a_wrong_rule_is_caught_before_it_is_trusted(device, monkeypatch):
    monkeypatch.setattr(rules, "_layer_norm", lambda affine, eps, x, weight, bias, width: [x * weight + bias])

    def make(rng):
        return Net(lambda net, x, _: net.body(x), body=nn.Sequential(nn.Linear(12, 3), nn.LayerNorm(3)))

    assert_agrees(make, device, "differed", count=2, optimizer=lambda weights, _: torch.optim.SGD(weights, 0.1))


def test_a_cohort_that_runs_out_of_memory_is_divided(device, monkeypatch):
    def step(self, number, batch, real=pack.Pack.step):
        if len(self.tapes) > 2 and number == 2:
            raise torch.OutOfMemoryError
        real(self, number, batch)

    monkeypatch.setattr(pack.Pack, "step", step)
    assert_agrees(dense, device, count=8)
