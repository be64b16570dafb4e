import time
import weakref
from pathlib import Path

import pytest
import torch
import toys
import warm
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import lanista
from lanista.strategies import Grid, Manual


def kept_files(study):
    return sorted(int(file.stem.partition("-")[2]) for file in study.path.glob("*.safetensors"))


@pytest.mark.parametrize(("direction", "winner"), [("minimize", 0.1), ("maximize", 0.0)])
def test_the_direction_decides_the_winner_and_whose_weights_are_kept(direction, winner):
    inputs = toys.blobs()[0]
    data = inputs, inputs.sum(1)
    task = toys.task(
        train=data,
        valid=data,
        loss=functional.mse_loss,
        metrics=["mse"],
        optimizer=lambda parameters, choose: torch.optim.SGD(parameters, choose("lr", [1e-3, 0.1, 0.0, 1e-2])),
    )
    study = toys.search(lambda choose: nn.Linear(4, 1), task, keep=1, **{"minimize": None, direction: "mse"})
    assert study.best.choices == lanista.load(study.path).best.choices == {"lr": winner}
    assert functional.mse_loss(study.best.model()(inputs)[:, 0], data[1]).item() == pytest.approx(
        study.best.metrics["mse"]
    )
    assert kept_files(study) == [study.best.number]


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5, 4)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

    def forward(self, tokens):
        return self.encoder(self.words(tokens), src_key_padding_mask=tokens == 0).mean(1)


def test_a_model_that_reads_its_padding_scores_as_reported_without_gradients():
    x, y = torch.tensor([[1, 2, 0], [3, 0, 0], [4, 4, 0]]), torch.arange(3)
    task = lanista.Task(train=(x, y), valid=(x, y), loss=functional.cross_entropy)
    best = lanista.search(lambda choose: Padded(), task, minimize="loss", fuse="always").best
    result = lanista.train(alone := Padded(), task, fuse="always")
    for model, outcome in (best.model(), best), (alone, result):
        assert outcome.unfused_reason is None
        with torch.no_grad():
            assert functional.cross_entropy(model(x), y).item() == pytest.approx(outcome.metrics["loss"], rel=1e-4)


def test_choices_decide_which_layers_exist():
    def space(choose):
        layers = [nn.Linear(4, 4) for _ in range(choose.int("depth", 1, 2))]
        if choose("norm", [False, True]):
            layers.append(choose.layer("kind", {"batch": lambda: nn.BatchNorm1d(4), "layer": lambda: nn.LayerNorm(4)}))
        return nn.Sequential(*layers)

    study = toys.search(space, strategy=Grid(), keep="all")
    built = ["".join(type(layer).__name__[:2] for layer in trial.model()) for trial in study.trials]
    assert built == ["Li", "LiBa", "LiLa", "LiLi", "LiLiBa", "LiLiLa"]
    assert study.trials[0].choices == {"depth": 1, "norm": False}


def with_dropout(choose):
    return nn.Sequential(nn.Dropout(0.2), toys.network(choose))


@pytest.mark.parametrize("fuse", [False, "always"])
@pytest.mark.parametrize("streamed", [False, True])
def test_train_reproduces_a_trial_and_the_kept_weights_its_score(fuse, streamed):
    def step(model, batch, choose):
        outputs = model(batch[0] + choose("noise", [0.0, 0.1]) * model.training)
        return functional.cross_entropy(outputs, batch[1]), outputs

    task = toys.task(
        train=DataLoader(TensorDataset(*toys.blobs()), 16, shuffle=True) if streamed else toys.blobs(),
        step=step,
        optimizer=toys.tuned_sgd,
        batch_size=lambda choose: choose("batch", [8, 20]),
        clip_norm=lambda choose: choose("clip", [None, 0.5]),
    )
    study = toys.search(with_dropout, task, trials=4, seed=3, fuse=fuse)
    for trial in study.trials:
        assert set(trial.choices) == {"width", "activation", "lr", "batch", "clip", "noise"}
        torch.manual_seed(3)
        model = with_dropout(lanista.Choose.fixed(trial.choices))
        assert lanista.train(model, task, seed=3, choices=trial.choices, fuse=fuse).history == trial.history
        toys.assert_same_weights(model, trial.model())
        assert lanista.evaluate(trial.model(), task) == pytest.approx(trial.metrics, rel=1e-5)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("fault", ["builder", "forward", "divergence"])
def test_one_bad_candidate_fails_alone(fault, streamed):
    def space(choose):
        model, is_bad = toys.mlp(), choose("number", range(4)) == 1
        if is_bad and fault == "builder":
            raise KeyError("no such block")
        if is_bad:
            model.append(nn.Linear(7, 3) if fault == "forward" else nn.Threshold(1e9, torch.nan))
        return model

    task = toys.task(train=[toys.blobs()] if streamed else toys.blobs())
    study = toys.search(space, task, strategy=Grid())
    assert [trial.state for trial in study.trials] == ["complete", "failed", "complete", "complete"]
    assert study.trials[2].history == lanista.train(toys.mlp(), task, fuse=False).history
    cause = {"builder": "no such block", "forward": "cannot be multiplied", "divergence": "diverged"}[fault]
    assert cause in lanista.load(study.path).trials[1].error
    with pytest.raises(lanista.LanistaError, match=cause):
        study.trials[1].model()


def test_if_every_trial_fails_the_first_error_is_raised_and_the_path_stays_usable():
    def space(choose):
        raise KeyError(choose("key", ["first", "second"]))

    with pytest.raises(KeyError, match="first") as caught:
        toys.search(space, strategy=Grid(), path="run")
    assert caught.traceback[-1].name == "space"
    assert toys.search(trials=1, path="run").summary == "1 complete"


def test_memory_stays_flat_around_a_trial_that_runs_out_of_it():
    def run():
        alive, counts = weakref.WeakSet(), []

        class Hungry(nn.Linear):
            def forward(self, inputs):
                outputs = super().forward(inputs)
                if self.number % 20 == 7:
                    raise torch.OutOfMemoryError("out of memory")
                return outputs

        def space(choose):
            model = Hungry(4, 3)
            model.number = choose.int("number", 0, 49)
            alive.add(model)
            return model

        study = toys.search(space, strategy=Grid(), callbacks=lambda study, trial: counts.append(len(alive)))
        assert study.summary == "47 complete, 3 failed" and "OutOfMemoryError" in study.trials[7].error
        assert max(counts) <= 4

    assert warm.run(run) == 0  # each such trial is tried again on ranks, which would be slow to start


@pytest.mark.parametrize("own_step", [False, True])
@pytest.mark.parametrize("good_passes", [0, 3])
def test_a_loader_that_raises_ends_the_search_and_blames_no_candidate(good_passes, own_step):
    class Flaky:
        passes = 0

        def __iter__(self):
            Flaky.passes += 1
            if Flaky.passes == good_passes + 1:
                raise OSError("the disk is gone")
            yield toys.blobs()

    def step(model, batch, choose):
        return functional.cross_entropy(outputs := model(batch[0]), batch[1]), outputs

    task = toys.task(train=Flaky(), step=step if own_step else None, epochs=5)
    with pytest.raises(OSError, match="the disk is gone"):
        toys.search(problem=task, path="run")
    assert {trial.state for trial in lanista.load("run").trials} <= {"paused"}
    assert toys.outcomes(toys.search(problem=task, path="run")) == toys.outcomes(toys.search(problem=task))


def test_the_disk_holds_only_the_best_weights_and_no_data():
    counts = []
    task = toys.task(train=toys.blobs(100_000), steps_per_epoch=2, optimizer=toys.tuned_sgd)
    study = toys.search(problem=task, keep=3, callbacks=[lambda study, trial: counts.append(len(kept_files(study)))])
    assert counts == [1, 2] + [3] * 10
    assert kept_files(study) == sorted(trial.number for trial in study.ranked[:3])
    assert sum(file.stat().st_size for file in study.path.iterdir()) < 100_000
    with pytest.raises(lanista.LanistaError, match="keep='all'"):
        study.ranked[3].model()


def test_the_pareto_front_is_found_and_kept():
    points = [(0.9, 9), (0.8, 9), (0.7, 2), (0.5, 1), (0.5, 3), (0.95, 20)]

    def space(choose):
        return nn.Linear(1, 1 + choose.int("index", 0, 5))

    def objective(model, trial):
        return dict(zip(("accuracy", "size"), points[model.out_features - 1], strict=True))

    study = toys.search(space, objective, maximize="accuracy", minimize=["size"], strategy=Grid(), keep=1)
    assert [trial.number for trial in study.pareto] == [5, 0, 2, 3]
    assert kept_files(study) == [0, 2, 3, 5]


@pytest.mark.parametrize(("keep_epoch", "index"), [("best", 0), ("last", -1)])
def test_keep_epoch(keep_epoch, index):
    inputs, labels = toys.blobs()
    task = toys.task(valid=(inputs, (labels + 1) % 3), epochs=4)  # learning makes this worse
    best = toys.search(problem=task, trials=1, keep_epoch=keep_epoch).best
    assert [entry["epoch"] for entry in best.history] == [1, 2, 3, 4]
    assert best.metrics["loss"] == best.history[index]["loss"]
    assert lanista.evaluate(best.model(), task) == best.metrics


def test_callbacks_see_each_trial_once_and_can_stop_the_search():
    seen = []

    def callback(study, trial):
        seen.append((trial.number, lanista.evaluate(trial.model(), toys.task()) == trial.metrics))
        if len(seen) == 3:
            study.stop()

    study = toys.search(callbacks=[callback])
    assert seen == [(0, True), (1, True), (2, True)]
    assert (study.summary, lanista.load(study.path).stop_reason) == ("3 complete", "a callback stopped it")
    assert toys.outcomes(study) == toys.outcomes(toys.search(trials=3))


def test_an_objective_function_reports_history_and_keeps_its_weights():
    def objective(model, trial):
        trial.report(5)
        trial.report(loss=4, extra=torch.tensor(1.0))
        nn.init.constant_(model[0].weight, trial.choices["width"])
        return torch.nan if trial.choices["width"] == 4 else torch.tensor(float(trial.choices["width"]))

    study = toys.search(problem=objective, strategy=Manual({"width": w, "activation": "relu"} for w in (16, 4, 8)))
    assert [trial.metrics for trial in study.trials] == [{"loss": 16}, {}, {"loss": 8}]
    assert study.best.history == [{"epoch": 1, "loss": 5}, {"epoch": 2, "loss": 4, "extra": 1}]
    assert study.best.model()[0].weight.unique().tolist() == [8]
    assert "'loss' is nan" in study.trials[1].error


def test_a_timeout_is_per_call_and_starts_no_more_trials():
    def objective(candidate, trial):
        time.sleep(0.05)
        return candidate

    settings = {"space": lambda choose: choose.float("x", 0, 1), "problem": objective, "timeout": 0.5, "path": "run"}
    first, second = toys.search(**settings), toys.search(**settings)
    assert first.stop_reason == "the timeout was reached"
    assert 0 < len(first.trials) < len(second.trials) <= 22
    assert {trial.state for trial in second.trials} == {"complete"}


def test_a_timeout_pauses_a_long_trial_which_later_goes_on_from_its_checkpoint():
    epochs = []

    def pace(outputs, targets):
        epochs.append(None)
        time.sleep(0.3 if Path("slow").exists() else 0)
        return 0

    settings = {"space": with_dropout, "problem": toys.task(metrics=[pace], epochs=30), "trials": 1}
    Path("slow").touch()
    paused = toys.search(**settings, timeout=0.5, path="run", keep_epoch="best")
    assert paused.summary == "1 paused" and 0 < len(paused.trials[0].history) < 30
    with pytest.raises(lanista.LanistaError, match="No trial is complete yet"):
        _ = paused.best
    Path("slow").unlink()
    resumed = toys.search(**settings, path="run", keep_epoch="best")
    assert len(epochs) == 30
    whole = toys.search(**settings, keep_epoch="best")
    assert toys.outcomes(resumed) == toys.outcomes(whole)
    toys.assert_same_weights(resumed.best.model(), whole.best.model())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"minimize": None}, "Say which way is better"),
        ({"maximize": True}, "takes a metric's name"),
        ({"maximize": "acuracy"}, "Did you mean 'accuracy'"),
        ({"maximize": "loss", "minimize": "loss"}, "only one direction"),
        ({"space": nn.Linear(4, 3)}, r"builder\(choose\)"),
        ({"space": lambda choose: None}, "needs an nn.Module, but got NoneType"),
        ({"problem": toys.task(valid=None)}, "give the Task valid="),
        ({"problem": "task"}, "must be a Task, or a function"),
        ({"problem": lambda candidate, trial: None}, "must give a number or a dict"),
        ({"problem": lambda candidate, trial: {"los": 1}}, "Unknown metric 'loss'"),
        ({"trials": 0}, "trials must be a whole number"),
        ({"timeout": -1}, "timeout must be"),
        ({"keep": "best"}, "keep, unless it is 'all'"),
        ({"keep_epoch": "first"}, "keep_epoch must be"),
        ({"workers": 0}, "workers must be"),
        ({"seed": -1}, "seed must be"),
        ({"fuse": "never"}, "fuse must be"),
        ({"device": "abacus"}, "device='abacus' cannot be used"),
        ({"backend": "cloud"}, "backend must be"),
        ({"callbacks": ["print"]}, r"callback\(study, trial\)"),
        ({"path": __file__}, "path must be a folder"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(lanista.UsageError, match=message):
        toys.search(**settings)


@pytest.mark.parametrize("form", [lambda x, y: (x, y), lambda x, y: list(zip(x, y, strict=True))])
def test_a_batch_size_that_leaves_no_batch_fails_only_its_candidate(form):
    task = toys.task(train=form(*toys.blobs()), drop_last=True, batch_size=lambda choose: choose("batch", [16, 64, 8]))
    study = toys.search(lambda choose: toys.mlp(), task, strategy=Grid())
    assert [trial.state for trial in study.trials] == ["complete", "failed", "complete"]
    assert "drop_last leaves no batch of 64" in study.trials[1].error


def test_a_running_statistic_in_a_plain_attribute_is_kept_with_the_weights():
    class Centred(torch.nn.Linear):
        def forward(self, x):
            if self.training:
                self.centre = 0.5 * getattr(self, "centre", 0.0) + 0.5 * x.mean(0)
            return super().forward(x - self.centre)

    data = torch.randn(40, 3) + 4, torch.randn(40, 1)
    task = lanista.Task(train=data, valid=data, loss=torch.nn.functional.mse_loss, batch_size=8)
    best = lanista.search(lambda choose: Centred(3, 1), task, minimize="loss").best
    assert lanista.evaluate(best.model(), task) == pytest.approx(best.metrics)


def test_a_plateau_follows_the_metric_that_is_maximized():
    seen = []

    class Plateau(torch.optim.lr_scheduler.ReduceLROnPlateau):
        def step(self, value):
            seen.append(value)

    data = torch.randn(40, 3), torch.randn(40, 1)
    schedule = {"scheduler": lambda optimizer, choose: Plateau(optimizer, "max"), "scheduler_interval": "epoch"}
    task = lanista.Task(train=data, valid=data, loss=torch.nn.functional.mse_loss, metrics=["mae", "r2"], **schedule)
    study = lanista.search(lambda choose: torch.nn.Linear(3, 1), task, maximize="r2")
    assert seen == [study.best.metrics["r2"]]
