"""Reports, read as files and in a browser, and the other views of a study."""

import base64
import csv
import dataclasses
import html
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbclient
import nbformat
import optuna
import plotly.graph_objects
import pytest
import toys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import (
    EXPERIMENT_TAG,
    SESSION_START_INFO_TAG,
    parse_session_start_info_plugin_data,
)

import lanista
from lanista import Study, Trial, UsageError
from lanista.planning import Cluster, Node, Operation, Profile, solve
from lanista.report import TensorBoard, timeline, write
from lanista.report.importance import importances
from lanista.strategies import Halving, Random
from lanista.study.goal import Goal

ODD = '=<b>"&$x$</script><!--'
CHROMIUM = shutil.which("chromium")


def space(choose):
    choices = {"x": choose.float(ODD, 1e-3, 1, log=True), "kind": choose("kind", [ODD, (1, 2), None])}
    return choices | {"size": choose.int("size", 1, 9) if choices["kind"] else 0}


def objective(candidate, trial):
    if trial.number == 3:
        raise ValueError(ODD)
    for epoch in (1, 2, 3):
        trial.report(error=candidate["x"] + 1 / epoch)
    return {"error": candidate["x"], ODD: -candidate["size"], "spread": math.inf}


def search(**settings):
    defaults = {"minimize": "error", "trials": 30, "strategy": Random(), "workers": 1, "path": "run"}
    return lanista.search(space, objective, **defaults | settings)


def plan_of(**options):
    profile = Profile([Node(f"{ODD}{i}", 1, 2, 1, [f"{ODD}{i - 1}"][:i], weights=1) for i in range(4)], notes=[ODD])
    rules = {"method": "contiguous", "replicate": False, "microbatches": 4} | options
    return solve(profile, Cluster.uniform(2, 100, 1e4), **rules)


def command(*arguments):
    line = [sys.executable, "-X", "importtime", "-m", "lanista", "report", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=380)


def figures_in(file):
    found = re.findall(r'<script type="application/json">(.*?)</script>', file.read_text("utf-8"))
    found = [json.loads(text, parse_constant=pytest.fail) for text in found]
    for figure in found:
        if "layout" in figure:
            plotly.graph_objects.Figure(figure)  # it refuses what Plotly's script would ignore
    return found


def in_browser(file, script):
    """The value of a script that runs once the page has drawn itself, and the page's complaints."""
    probe = f"""<script>setTimeout(() => {{
        const all = (selector) => [...document.querySelectorAll(selector)];
        const texts = (selector) => all(selector).map((one) => one.textContent);
        document.documentElement.textContent = JSON.stringify((() => {{ {script} }})());
    }}, 500)</script>"""
    (copy := file.with_name("probed.html")).write_text(file.read_text("utf-8") + probe, "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [*flags.split(), "disable-sync", "host-resolver-rules=MAP * ~NOTFOUND", f"user-data-dir={Path.cwd()}/user"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += ["dump-dom", "virtual-time-budget=2000", "enable-logging=stderr"]
    line = [CHROMIUM, *(f"--{flag}" for flag in flags), copy.as_uri()]
    done = subprocess.run(line, capture_output=True, encoding="utf-8", timeout=120, check=True)
    assert not [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
    return json.loads(html.unescape(re.search(r"<html[^>]*>(.*)</html>", done.stdout, re.S)[1]))


@pytest.mark.skipif(not CHROMIUM, reason="there is no chromium")
def test_the_pages_draw_sort_and_filter_in_a_browser_and_names_stay_text():
    study = search(minimize=["error", ODD])
    script = """
        const column = () => texts("#trials td:first-child"), first = column(), heading = all("#trials th button")[0];
        heading.click(), heading.click();
        const sorted = column(), filter = all("#trials input")[0];
        all("#trials nav button")[1].click();
        const second = column();
        filter.value = "valueerror", filter.dispatchEvent(new Event("input"));
        const box = (selector) => all(selector)[0].getBoundingClientRect();
        const gap = box(".updatemenu-button").top - box(".legend").bottom;
        all(".updatemenu-button")[1].dispatchEvent(new Event("click"));
        return {gap, seconds: all(".figure")[0].data[0].x,
                first, sorted, second, failed: column(), errors: texts("summary"), titles: texts("h2"),
                drawn: all(".figure").map((one) => one.querySelectorAll(".point").length), axes: texts(".xtitle"),
                ticks: texts(".xtick text"), bold: all("b").length,
                fetched: performance.getEntriesByType("resource")};"""
    page = in_browser(write(study), script)
    assert page["first"] == [str(trial.number) for trial in study.ranked[:20]]
    assert page["sorted"] + page["second"] == [str(number) for number in range(29, -1, -1)]
    assert page["gap"] > 0 and 0 < max(page["seconds"]) < sum(trial.seconds for trial in study.trials) + 1e-9
    assert page["failed"] == ["3"] and page["errors"] == [f"ValueError: {ODD}"] * 2
    assert {"Learning curves", "Pareto front", "Which choices matter", "What was fused"} < set(page["titles"])
    assert page["drawn"][0] == 29 and page["drawn"][2] == 29 + len(study.pareto) and all(page["drawn"])
    assert ODD in page["axes"] and ODD in page["ticks"] and not page["bold"] and not page["fetched"]

    plan = plan_of(schedule="1f1b")
    Path("plan.json").write_text(json.dumps(plan.as_dict() | {"measured": [plan.operations[0]._asdict()]}))
    script = 'return [texts(".ytick text"), all(".figure")[0].querySelectorAll(".point").length, texts("td")];'
    rows, bars, cells = in_browser(write("plan.json"), script)
    assert rows[:4] == ["device 0", "device 0 measured", "device 1", "link 0-1"]
    assert bars == len(plan.operations) + 1 and f"{ODD}0" in cells


def test_the_command_draws_a_running_study_without_torch_and_its_winner_with_the_space():
    def meanwhile(study, trial):
        runs.extend([command("run", "--json")] if not runs else [])

    runs = []
    toys.search(trials=2, path="run", fuse=False, callbacks=meanwhile)
    text = Path(json.loads(runs[0].stdout)["path"]).read_text("utf-8")
    assert "It is running" in text and "needs --space" in text and not re.search(r"\| +torch$", runs[0].stderr, re.M)
    text = write(lanista.load("run", toys.network), "deep/down.html").read_text("utf-8")
    assert b">linear " in base64.b64decode(re.search(r'<img src="data:image/svg\+xml;base64,(.*?)"', text)[1])
    with pytest.warns(UserWarning, match="graph could not be drawn.*banana"):
        write(lanista.load("run", toys.network), example=["banana"])


def study_of(scores, choices=lambda number: {"x": number}):
    study = Study(Path.cwd(), Goal.of(None, "loss"), 0, None)
    for number, score in enumerate(scores):
        history = [{"loss": 9.0}, {"loss": score}]
        study.add(Trial(number, choices(number), "complete", {"loss": score}, history))
    return study


def test_choices_are_credited_only_with_what_they_predict():
    dice = random.Random(0)
    choices = [{"a": dice.random(), "b": dice.random(), "name": str(dice.randrange(40))} for _ in range(300)]
    choices = [one | {"along": one["a"] + dice.gauss(0, 0.2)} for one in choices]
    study = study_of([(one["a"] - 0.5) * (one["b"] - 0.5) for one in choices], choices.__getitem__)
    shares = importances(study.trials, study.goal)
    assert min(shares["a"], shares["b"]) > 0.3 and shares["name"] + shares["along"] < 0.1
    for scores in [dice.random() for _ in choices], [1.0] * 300:
        assert not importances(study_of(scores, choices.__getitem__).trials, study.goal)


def test_a_diverged_trial_does_not_flatten_the_figures_and_none_is_an_option():
    study = study_of([1e30, 3.0, math.inf, 2.0, 1.0], lambda number: {"norm": None} if number == 4 else {})
    study.trials[1].state = "running"
    progress, curves, table = figures_in(file := write(study))
    assert {y for trace in progress["data"] for y in trace["y"]} == {1, 2} and "diverged: 2." in file.read_text("utf-8")
    assert {y for trace in curves["data"] for y in trace["y"]} == {None, 1, 2, 3, 9}
    assert [trace["name"] for trace in curves["data"]] == ["unfinished", "complete", "winner"]
    assert [row[table["headings"].index("norm")] for row in table["rows"]] == ["None", None, None, None, None]
    assert all(
        "<td>None</td>" in text for text in (file.read_text("utf-8"), study._repr_html_(), study.best._repr_html_())
    )


def test_a_search_with_shared_weights_shows_its_supernet():
    study = study_of([1.0])
    study.one_shot = {"history": [{"train_loss": 2.0, "loss": 3.0}] * 2, "chances": {"act": {"a": 0.25, "b": 0.75}}}
    search(trials=2, path="retrained")
    *_, training, validation, chances, _ = figures_in(file := write(study))
    assert (training["data"][0]["y"], validation["data"][0]["y"]) == ([2, 2], [3, 3])
    assert chances["layout"]["yaxis"]["ticktext"] == ["act: a", "act: b"] and chances["data"][0]["x"] == [0.25, 0.75]
    assert "<h2>Retrained</h2>" in file.read_text("utf-8")
    study.one_shot = {"history": [3], "chances": {"act": {"a": "damaged"}}}
    assert "supernet" not in write(study).read_text("utf-8")


def test_ten_thousand_trials_are_quick_and_the_choices_that_matter_are_found():
    dice, study = random.Random(0), Study(Path.cwd(), Goal.of("score", None), 0, None)
    for number in range(10_000):
        choices = {"a": dice.random(), "b": dice.choice("pqr"), "noise": dice.random(), "other": dice.choice("pqr")}
        score = 2 * choices["a"] + 0.6 * (choices["b"] == "q")
        history = [{"epoch": epoch, "score": score - 1 / epoch} for epoch in range(1, 6)]
        study.add(Trial(number, choices, "complete", {"score": score}, history))
    shares = importances(study.trials[:200], study.goal)
    assert list(shares)[:2] == ["a", "b"] and shares["noise"] + shares["other"] < 0.03
    began, file = time.process_time(), write(study)
    assert time.process_time() - began < 5 and file.stat().st_size < 8e6
    progress, *_, table = figures_in(file)
    assert progress["data"][-1]["y"][-1] == study.best.metrics["score"] and len(table["rows"]) == 10_000


def test_studies_with_nothing_to_draw():
    study = Study(Path.cwd(), Goal.of("a", "b"), 0, None)
    for state, metrics in [("running", {}), ("failed", {}), ("stopped", {"a": 1.0}), ("complete", {"a": math.inf})]:
        assert len(figures_in(write(study))[-1]["rows"]) == len(study.trials) == len(study.to_dataframe())
        assert "<script" not in study._repr_html_()
        study.add(Trial(len(study.trials), {}, state, metrics))
    assert "The winner: trial 3" in write(study).read_text("utf-8")


def test_the_timeline_has_each_operation_on_its_device():
    def bars(figure):
        names = figure.layout.yaxis.ticktext
        return [
            (names[row], trace.name, start, length)
            for trace in figure.data
            for row, start, length in zip(trace.y, trace.base, trace.x, strict=True)
        ]

    plan = plan_of(schedule="gpipe")
    found = bars(timeline(plan, [Operation("backward", 1, 0, 7.0, 3.0)]))
    assert [bar[2] for bar in found if bar[:2] == ("device 0", "forward")] == [0, 2, 4, 6]
    assert [bar for bar in found if "measured" in bar[0]] == [("device 1 measured", "backward", 7, 3)]
    stale = plan_of(schedule="periodic")
    starts = [bar[2] for bar in bars(timeline(stale)) if bar[:2] == ("device 0", "forward")]
    assert len(starts) > 2 and starts == pytest.approx([turn * stale.period for turn in range(len(starts))])
    first, last = plan.stages
    replicated = dataclasses.replace(plan, stages=[first._replace(devices=(0, 2)), last])
    assert [bar[2] for bar in bars(timeline(replicated)) if bar[:2] == ("device 2", "forward")] == [2, 6]
    assert html.escape(ODD) in stale._repr_html_() and "<b>" not in stale._repr_html_()


def test_mistakes_are_named(monkeypatch):
    plan, study = plan_of(), search(trials=1)
    Path("bad.json").write_text(json.dumps(plan.as_dict() | {"measured": [Operation("forward", 9, 0, 0)._asdict()]}))
    plan.save("mine.json"), Path("mine.html").write_text("my own page"), Profile([Node("a", 1, 1, 1)]).save("net.json")
    Path("placed.json").write_text('{"objective": "latency"}')
    assert write(study) == write(study)
    for call, cause in [
        (lambda: write("mine.json"), "mine.html exists, and is not a report"),
        (lambda: write("net.json"), "is a profile"),
        (lambda: write("placed.json"), "is a placement"),
        (lambda: write(study, "x" * 245 + ".html"), "cannot be written: File name too long"),
        (lambda: study.to_optuna("copy.db"), "sqlite:///copy.db"),
        (lambda: write("nowhere"), "There is no"),
        (lambda: write("."), "no study"),
        (lambda: write(3), "not of 3"),
        (lambda: write("bad.json"), "line 1: there is no stage 9"),
        (lambda: write(plan, "plan.csv"), "must end in .html"),
        (lambda: write(study, "bad.json/report.html"), "cannot be written"),
        (lambda: timeline(plan, [("forward", 0)]), "list of Operations"),
    ]:
        with pytest.raises(UsageError, match=cause):
            call()
    for module, extra, call in [
        ("plotly.offline", "report", lambda: write(study)),
        ("pandas", "pandas", study.to_dataframe),
        ("optuna", "optuna", study.to_optuna),
        ("tensorboard", "tensorboard", TensorBoard),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(UsageError, match=rf"pip install 'lanista\[{extra}\]'"):
            call()


def test_a_study_as_a_dataframe_a_csv_file_and_an_optuna_study():
    study = search(stopper=Halving())
    frame, best = study.to_dataframe(), study.best
    assert frame["metrics.error"].idxmin() == best.number and frame.loc[3, "state"] == "failed"
    assert list(frame[f"choices.{ODD}"]) == [trial.choices[ODD] for trial in study.trials]
    assert list(frame["choices.size"].isna()) == ["size" not in trial.choices for trial in study.trials]
    with write(study, "trials.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["choices.kind"] for row in rows} == {f"'{ODD}", "(1, 2)", ""} and rows[3]["error"] == study.trials[
        3
    ].error
    study.to_optuna("sqlite:///copy.db")
    copy = optuna.load_study(study_name="run", storage="sqlite:///copy.db")
    assert (copy.best_trial.number, copy.best_value) == (best.number, best.metrics["error"])
    assert copy.metric_names == ["error"]
    assert copy.best_params[ODD] == best.choices[ODD] and copy.best_trial.distributions[ODD].log
    names = {"complete": "COMPLETE", "stopped": "PRUNED", "failed": "FAIL"}
    assert [one.state.name for one in copy.trials] == [names[trial.state] for trial in study.trials]
    assert copy.best_trial.intermediate_values == {epoch["epoch"]: epoch["error"] for epoch in best.history}
    with pytest.raises(UsageError, match="another name"):
        study.to_optuna("sqlite:///copy.db")
    both = search(minimize="error", maximize=ODD, trials=12, path="both")
    assert {one.number for one in both.to_optuna().best_trials} == {trial.number for trial in both.pareto}


def test_tensorboard_gets_a_run_for_each_trial_and_forgets_an_overwritten_study():
    search(trials=5, callbacks=TensorBoard("logs"))
    trial = search(trials=2, seed=1, overwrite=True, callbacks=TensorBoard("logs")).trials[1]
    assert sorted(file.parent.name for file in Path("logs/run").glob("*/*")) == ["trial-0", "trial-1"]
    events = EventAccumulator("logs/run/trial-1").Reload()
    assert [one.value for one in events.Scalars("error")] == pytest.approx([one["error"] for one in trial.history])
    assert events.Scalars("final/error")[0].value == pytest.approx(trial.metrics["error"])
    start = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
    assert start.hparams[ODD].number_value == trial.choices[ODD]
    assert EXPERIMENT_TAG not in events.PluginTagToContent("hparams")  # it would hide the choices that this trial lacks


CELLS = [
    """import lanista, torch
torch.set_num_threads(1)
class Net(torch.nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.hidden, self.out = torch.nn.Linear(4, width := choose("<i>width", [4, 8, 16])), torch.nn.Linear(width, 2)
    def forward(self, x):
        return self.out(self.hidden(x).relu())
x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
data = x, (x[:, 0] > 0).long()
task = lanista.Task(train=data, valid=data, loss=lambda a, b: torch.nn.functional.cross_entropy(a, b), epochs=2)""",
    'study = lanista.search(Net, task, minimize="loss", trials=2, workers=2, fuse=False, path="run")\nstudy',
    'study = lanista.search(Net, task, minimize="loss", trials=3, fuse=False, path="run")\nstudy.best',
    "assert type(study.best.model()) is Net and study.summary == '3 complete' and not study.notes, study.notes",
]


def test_a_notebook_searches_and_resumes_with_classes_from_its_cells(monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(Path.cwd()))
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [*CELLS[:2], CELLS[0], *CELLS[2:]])))
    nbclient.NotebookClient(notebook, kernel_name="python3", timeout=300).execute()
    study, trial = (
        next(output.data["text/html"] for output in cell.outputs if output.output_type == "execute_result")
        for cell in notebook.cells[1:4:2]
    )
    assert "2 complete" in study and study.count("<tr>") == 3 and "is complete after epoch 2" in trial
    assert "<th>&lt;i&gt;width</th>" in study and "<th>&lt;i&gt;width</th>" in trial
