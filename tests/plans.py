"""Plans with cuts in awkward places, and training by them inside ranks that are already running."""

import contextlib
import copy
import random
import warnings

import torch

import lanista
from lanista.fusion.backends import Backends
from lanista.parallel.planned.modes import Planned
from lanista.parallel.planned.planning import step_of
from lanista.parallel.planned.studio import Studio
from lanista.planning import Cluster, Device, Link, Node, Profile, Stage, flushed
from lanista.planning.problem import Problem
from lanista.space.choose import Choose
from lanista.study.single import _Job
from lanista.training.batches import map_tensors
from lanista.training.learner import Predictor

CPU = torch.device("cpu")


def momentum(parameters, choose):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def task_on(*columns, **settings):
    data = columns[0] if len(columns) == 1 else columns
    loss = {} if "step" in settings else {"loss": torch.nn.functional.cross_entropy}
    defaults = {"train": data, "valid": data, "optimizer": momentum, "batch_size": 8, "epochs": 2}
    return lanista.Task(**defaults | loss | settings)


@contextlib.contextmanager
def in_float64(seed=0):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def outline(model, task):
    """A profile with the model's graph and made-up costs, which is the same on every rank."""
    model, choose = copy.deepcopy(model).train(), Choose.fixed({})
    predictor, batch = Predictor(model, task, choose, 0, None), step_of(model, task, choose).batch
    recording = Studio(predictor, CPU).advance(map_tensors(predictor.placement.convert, batch), 0)
    makers = {value: recording.name_of(node) for node in recording.graph.nodes for value in node.outputs}
    return Profile(
        [
            Node(
                recording.name_of(node),
                1,
                2,
                8,
                tuple(makers[v] for v in node.operands if v in makers),
                weight_backward=1,
            )
            for node in recording.graph.nodes
        ]
    )


def cluster_of(size):
    return Cluster([Device(1e12, host_bandwidth=1e9)] * size, Link(1e9))


def cut_anywhere(profile, groups, seed, mode=None):
    """A stage for each of `groups`."""
    chance, names = random.Random(seed), [node.name for node in profile.nodes]
    groups = groups[: len(names)]
    bounds = [0, *sorted(chance.sample(range(1, len(names)), len(groups) - 1)), len(names)]
    modes = [chance.choice(["keep", "recompute", "offload"]) if mode == "any" else mode for _ in groups]
    return [
        Stage(tuple(names[start:end]), group, one == "recompute", one == "offload")
        for start, end, group, one in zip(bounds, bounds[1:], groups, modes, strict=False)
    ]


def plan_for(model, task, size, schedule="1f1b", parts=3, seed=0, mode=None, groups=None):
    profile, singles = outline(model, task), [(device,) for device in range(size)]
    stages = cut_anywhere(profile, groups or singles * (1 + (schedule == "interleaved")), seed, mode)
    return flushed.in_order(Problem(profile, cluster_of(size), "flush", parts), stages, schedule)


def train_by(plan, model, task, group, path=None, fuse=True):
    """As `train` does, once it has its ranks."""
    backends = Backends(fuse, False, CPU)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Training needs more")
        return _Job(model, task, 0, {}, backends, path).as_rank(Planned.of(plan), group, backends)


def assert_as_plain(plan, model, task, group, is_split=True, tolerance=1e-9):
    """Weights, buffers and scores equal those of the reference trainer."""
    plain = copy.deepcopy(model)
    learner = train_by(plan, model, task, group)
    if group.rank == 0 or not group.is_launched:
        history = lanista.train(plain, task, fuse=False).history
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(learner.history, history, rtol=100 * tolerance, atol=100 * tolerance, equal_nan=True)
        assert (learner.reason is None) == is_split, learner.reason
    return learner
