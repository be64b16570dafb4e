"""Plans through the calls that users make: `Pipeline`, "auto", checkpoints, searches, torchrun and failures."""

import copy
import json
import os
import random
import sys
import warnings

import pytest
import torch
import toys
from plans import CPU, assert_as_plain, cluster_of, in_float64, outline, plan_for, task_on, train_by
from ranks import launch, start_job
from torch import nn

import lanista
import lanista.study.search
from lanista.cli.plan import run_plan
from lanista.fusion.backends import Backends
from lanista.fusion.shared.learner import SharingLearner
from lanista.parallel import Auto, Pipeline, auto
from lanista.planning import Cluster, NoFit, Plan, Stage, flushed
from lanista.planning.problem import Problem
from lanista.study import run
from lanista.study.single import _Job
from lanista.training import saving, tensor_files


def mlp(width=160, depth=6):
    torch.manual_seed(0)
    hidden = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(nn.Linear(4, width), *hidden, nn.Linear(width, 3))


def blobs(**settings):
    torch.manual_seed(1)
    return task_on(torch.randn(40, 4), torch.randint(3, (40,)), **{"batch_size": 16} | settings)


def assert_trains_as_plain(model, task, parallel):
    plain = copy.deepcopy(model)
    expected, result = lanista.train(plain, task, fuse=False), lanista.train(model, task, parallel=parallel)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(result.history, expected.history, rtol=1e-4, atol=1e-5)
    assert all(weight.untyped_storage().resizable() and weight.grad is None for weight in model.parameters())
    return result


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def test_auto_splits_a_model_that_no_device_can_hold_and_keeps_within_the_memory():
    model, task = mlp(384), blobs(metrics=["accuracy"])
    memory = 2.6 * weight_bytes(model)  # with gradients and momentum, it needs three times its weights
    plan = assert_trains_as_plain(model, task, Auto(2, memory=memory)).parallel
    assert len({stage.devices for stage in plan.stages}) == 2 and not plan.stale_weights
    before = copy.deepcopy(model.state_dict())
    measured = lanista.measure(model, task, plan)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight_bytes(model) < used <= memory for used in measured.memory)
    assert {(one.kind, one.stage) for one in measured.operations} >= {("forward", 0), ("backward", 1)}
    measured.save("plan.json")
    assert Plan.load("plan.json").stages == plan.stages and "predicted" in repr(measured)
    with open("plan.json") as file:
        assert len(json.load(file)["measured"]) == len(measured.operations)


def test_auto_stays_in_one_process_for_a_short_run_and_races_the_modes_for_a_long_one(monkeypatch):
    assert assert_trains_as_plain(mlp(16), blobs(), "auto").parallel is None
    monkeypatch.setattr(auto, "_SHORT_SECONDS", 0)
    monkeypatch.setattr("lanista.parallel.planned.trials.time_alone", lambda step, backends: 1e9)
    assert assert_trains_as_plain(mlp(16), blobs(), Auto(2)).parallel is not None


def test_one_worker_says_what_to_allow_when_batch_norm_does_not_fit():
    model = nn.Sequential(mlp(64, 2), nn.BatchNorm1d(3))
    task = task_on(torch.randn(4096, 4), torch.randint(3, (4096,)), batch_size=4096, epochs=1)
    with pytest.raises(NoFit, match=r"short.*Batch norm.*microbatches"):
        lanista.train(model, task, parallel=Auto(1, memory="1MB"))
    plan = lanista.train(model, task, parallel=Pipeline(1, memory="1MB", microbatches=16)).parallel
    assert model[1].num_batches_tracked == plan.batches == 16


def warming_up():
    """Its step counts in a closure, and draws from a generator of its own."""
    steps, chance = 0, random.Random(0)

    def step(model, batch, choose):
        nonlocal steps
        steps, outputs = steps + 1, model(batch[0] * chance.random())
        return nn.functional.cross_entropy(outputs, batch[1]) + outputs.square().mean() * steps / 9, outputs

    return mlp(8, 2), blobs(step=step)


def test_looking_at_a_step_does_not_advance_its_python_state():
    expected, cluster = lanista.train(*warming_up(), fuse=False).history, Cluster.uniform(1, "1GB")
    model, task = warming_up()
    lanista.profile(model, task)
    lanista.plan(model, task, cluster, microbatches=1, time_limit=0.1)
    lanista.measure(model, task, lanista.place(model, task, cluster, method="single", judge="measured", evaluations=1))
    assert lanista.train(model, task, parallel=Auto(2), fuse=False).history == expected


def keep_python_state_through_planning(group):
    (model, task), backends = warming_up(), Backends(True, False, CPU)
    with warnings.catch_warnings(action="ignore"):
        learner = _Job(model, task, 0, {}, backends, None).as_rank(Pipeline(2), group, backends)
    torch.testing.assert_close(learner.history, lanista.train(*warming_up(), fuse=False).history, rtol=1e-4, atol=0)


def resume_under_other_plans(group):
    class Stop(Exception):
        pass

    def stop_after_saving(self):
        ended(self)
        raise Stop

    ended, folder = run.Run.epoch_ended, group.broadcast_object(os.getcwd())
    settings = {"epochs": 3, "optimizer": lambda weights, _: torch.optim.AdamW(weights, eps=1e-4)}
    with in_float64():
        task = blobs(
            scheduler=lambda one, _: torch.optim.lr_scheduler.StepLR(one, 2), scheduler_interval="step", **settings
        )
        make, file = lambda: nn.Sequential(mlp(), nn.BatchNorm1d(3)), run.Path(folder, "checkpoint.safetensors")
        for groups in [(0,), (1,), (0,), (1,)], [(1,), (0,)]:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(Stop):
                patch.setattr(saving.Checkpointer, "is_due", True)
                patch.setattr(run.Run, "epoch_ended", stop_after_saving)
                schedule = "interleaved" if len(groups) == 4 else "1f1b"
                train_by(plan_for(make(), task, 2, schedule, parts=1, groups=groups), make(), task, group, file)
        if group.rank == 0:
            make().load_state_dict(tensor_files.unpack(file)["model"]["weights"], strict=True)
            resumed, plain = make(), make()
            history = lanista.train(resumed, task, path=folder, fuse=False).history
            torch.testing.assert_close(history, lanista.train(plain, task, fuse=False).history)
            torch.testing.assert_close(resumed.state_dict(), plain.state_dict())


def test_a_checkpoint_resumes_under_another_plan_and_in_the_plain_module():
    launch(lambda group: (keep_python_state_through_planning(group), resume_under_other_plans(group)), 2, timeout=60)


def test_a_search_plans_the_candidate_that_runs_out_of_memory():
    class Large(nn.Sequential):
        def forward(self, x):
            # Lanista's own recording keeps no activations, and passes through hooks that say so.
            if self.training and torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(x)

    def space(choose):
        return choose("kind", [nn.Sequential, Large])(*mlp(16, 2))

    study = lanista.search(space, blobs(), minimize="loss", fuse=False, keep="all", progress=False, workers=1)
    small, large = sorted(study.trials, key=lambda trial: "Plan" in trial.unfused_reason)
    assert study.summary == "2 complete" and "ran out of memory" in large.unfused_reason
    torch.testing.assert_close(large.history, small.history)
    torch.testing.assert_close(large.model().state_dict(), small.model().state_dict())


def test_ranks_on_two_machines_all_end_with_the_plain_loops_model(tmp_path):
    script = """
        import copy, lanista, plans, torch
        from torch import nn
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), *(nn.Linear(4, 4) for _ in range(4)), nn.Flatten())
        sgd = lambda weights, _: torch.optim.SGD(weights, 0.1)
        task = plans.task_on(torch.randint(9, (18, 2)), torch.randint(8, (18,)), optimizer=sgd)
        for parallel in plans.plan_for(model, task, 3, groups=[(1, 2), (0,)]), lanista.parallel.Pipeline():
            plain = copy.deepcopy(model)
            history = lanista.train(model, task, parallel=parallel).history
            torch.testing.assert_close(history, lanista.train(plain, task, fuse=False).history, rtol=1e-4, atol=1e-5)
            torch.testing.assert_close(model.state_dict(), plain.state_dict())
        print("equal")
    """
    assert [toys.output_of(process).strip() for process in start_job(script, [0, 0, 1], tmp_path)] == ["equal"] * 3


class Lookup(nn.Sequential):
    def forward(self, x, index):
        return super().forward(x).gather(1, index)


def test_an_error_in_a_later_stage_reaches_the_caller_and_leaves_a_usable_model():
    model, index = Lookup(*mlp()), torch.zeros(8, 3, dtype=torch.long)
    task = task_on([(torch.randn(8, 4), index + 3 * bad, index[:, 0]) for bad in (0, 0, 1)])
    with pytest.raises(RuntimeError, match="out of bounds") as raised:
        lanista.train(model, task, parallel=plan_for(model, task, 2))
    assert "rank 1" in raised.value.__notes__[-1]
    assert all(weight.untyped_storage().resizable() for weight in model.parameters())
    assert model(torch.randn(8, 4), index).isfinite().all()


class Ruled(nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.first, self.last, self.rule, self.seen = nn.Linear(4, 4), nn.Linear(4, 3), rule, []

    def forward(self, x):
        return self.last(self.rule(self, self.first(x)))


def carrying(net, y):
    last, net.last_mean = getattr(net, "last_mean", 0), y.detach().mean(0)
    return y - last


def centring(net, y):
    if not hasattr(net, "centre"):
        net.centre = y.detach().mean(0)
    return y - net.centre


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda net, y: y * y.mean().item(), "tensor's value"),
        (lambda net, y: y if y.std(0).mean() > 0.1 else -y, "control flow or sizes depend on its weights"),
        (lambda net, y: y * len(y[y > 0]), "control flow or sizes depend on its weights"),
        (carrying, "carries a tensor"),
        (centring, "first pass makes a tensor"),
        (lambda net, y: net.seen.append(y.detach()) or y, "stores a new tensor"),
        (lambda net, y: y + net.last.weight.data.clamp_(-0.1, 0.1).sum(), "changes a parameter"),
    ],
)
def test_what_no_graph_can_stand_for_is_refused_and_the_model_is_left_alone(rule, cause):
    task = blobs()
    model, plan = Ruled(rule), plan_for(Ruled(lambda net, y: y.tanh().tanh().tanh()), task, 1, parts=1)
    model.rule = lambda net, y: rule(net, y.tanh().tanh().tanh())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(lanista.UsageError, match=cause):
        lanista.train(model, task, parallel=plan)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.seen


def test_a_cut_may_follow_a_view_of_a_weight_that_was_taken_without_gradients():
    def rule(net, y):
        with torch.no_grad():
            turned = net.first.weight.t()
        return y @ turned.detach()

    model, task = Ruled(rule), blobs()
    problem = Problem(profile := outline(model, task), cluster_of(1), "flush", 2)
    plan = flushed.in_order(problem, [Stage((node.name,), (0,)) for node in profile.nodes], "gpipe")
    assert_trains_as_plain(model, task, plan)


class SignSGD(torch.optim.Optimizer):
    def __init__(self, weights, is_normalised):
        super().__init__(weights, {"lr": 0.01})
        self.is_normalised = is_normalised

    @torch.no_grad()
    def step(self):
        weights = [weight for weight in self.param_groups[0]["params"] if weight.grad is not None]
        scale = nn.utils.get_total_norm([weight.grad for weight in weights]) if self.is_normalised else 1
        for weight in weights:
            weight -= self.param_groups[0]["lr"] * weight.grad.tanh() / scale


def test_an_optimizer_of_your_own_runs_unless_it_needs_all_gradients_in_one_place():
    model, plan = mlp(8), plan_for(mlp(8), blobs(), 1)
    assert_trains_as_plain(model, blobs(optimizer=lambda weights, _: SignSGD(weights, False)), plan)
    with pytest.raises(lanista.UsageError, match="SignSGD may need all the gradients"):
        lanista.train(model, blobs(optimizer=lambda weights, _: SignSGD(weights, True)), parallel=plan)


@pytest.mark.parametrize("elsewhere", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_frozen_prefix_runs_on_a_device_of_its_own(elsewhere, monkeypatch):
    encoder, moves = mlp(32, 2).requires_grad_(False), []
    move = SharingLearner._spare_elsewhere
    monkeypatch.setattr(SharingLearner, "_spare_elsewhere", lambda *args: moves.append(args[-1]) or move(*args))
    if elsewhere == "cpu":  # a second name for it stands in for another device
        monkeypatch.setattr(sys.modules["lanista.study.search"], "resolve_device", lambda name: torch.device("cpu", 1))

    def search(**settings):
        space = lambda choose: nn.Sequential(encoder, nn.Linear(3, choose("width", [3, 4])))  # noqa: E731
        return lanista.search(space, blobs(), minimize="loss", device="cpu", progress=False, **settings).trials

    for placed, plain in zip(search(prefix_device=elsewhere, fuse="always"), search(fuse=False), strict=True):
        torch.testing.assert_close(placed.history, plain.history, rtol=1e-3, atol=1e-4)
    assert moves and all(device.type == elsewhere for device in moves)


def test_the_commands_plan_has_stale_weights_in_training_only_if_they_were_named(capsys):
    lanista.profile(mlp(8), blobs()).save("profile.json")
    for schedule in None, "periodic":
        run_plan("profile.json", Cluster.uniform(1, "1GB"), "plan.json", True, schedule, time_limit=0.1)
        assert Plan.load("plan.json").stale_weights
        assert lanista.train(mlp(8), blobs(), parallel=Plan.load("plan.json")).parallel.stale_weights == bool(schedule)


def test_bad_arguments_are_named():
    task = blobs()
    for make, message in [
        (lambda: Pipeline(2, schedule="gpip"), "Did you mean 'gpipe'"),
        (lambda: Pipeline(2, microbatches=0), "microbatches must be"),
        (lambda: Auto(memory="lots"), "memory"),
        (lambda: lanista.train(mlp(), task, parallel="pipeline"), "parallel must be"),
        (lambda: lanista.train(mlp(), task, parallel=plan_for(Ruled(lambda net, y: y), task, 1)), "another model"),
        (lambda: lanista.train(nn.LazyLinear(3), task, parallel=plan_for(nn.Linear(4, 3), task, 1)), "lazy"),
        (lambda: lanista.measure(mlp(), task, "auto"), "a Plan"),
    ]:
        with pytest.raises(lanista.UsageError, match=message):
            make()


def test_the_measured_run_judges_placements():
    cluster = Cluster.uniform(2, "1GB", "1GB/s")
    plan = lanista.place(mlp(16, 2), blobs(), cluster, judge="measured", evaluations=2, method="list")
    assert plan.schedule == "placed" and "It was judged at" in plan.notes[0]


def test_mixed_precision_follows_the_plain_loop():
    model, task = mlp(32, 2), blobs(precision="bfloat16", epochs=1)
    launch(
        lambda group: assert_as_plain(plan_for(model, task, 1, groups=[(0,)] * 3), model, task, group, tolerance=2e-3),
        1,
    )


@pytest.mark.cuda
@pytest.mark.parametrize("mode", [None, "recompute", "offload"])
def test_stages_on_a_gpu_train_as_in_the_plain_loop(mode):
    model, task = nn.Sequential(mlp(), nn.Dropout(0.2)), blobs()
    assert_trains_as_plain(model, task, plan_for(model, task, 1, mode=mode, groups=[(0,)] * 3))
