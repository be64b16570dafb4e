import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import toys
from torch import nn
from typer.testing import CliRunner

import lanista
from lanista.cli.app import app
from lanista.cli.show import print_study
from lanista.strategies import Grid


def command(*arguments, flags=()):
    line = [sys.executable, *flags, "-m", "lanista", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=380)


@pytest.fixture
def study():
    def objective(model, trial):
        return {"score": 8 / (model.out_features - 1), "spread": float("inf")}

    def space(choose):
        return nn.Linear(1, choose("width", [1, 5, 2, 3]))

    return toys.search(space, objective, maximize="score", strategy=Grid(), path="run")


def test_show_prints_the_leaderboard_and_the_failures(study):
    lines = [" ".join(line.split()) for line in command("show", "run", "--top", "2").stdout.splitlines()]
    assert lines[1:6] == [
        "Trials: 3 complete, 1 failed. It ended because every candidate in the space was tried.",
        "trial score spread choices",
        "2 8 inf width=2",
        "3 4 inf width=3",
        "Fused: 0 of 4.",
    ]
    assert "1 failed: ZeroDivisionError: division by zero" in lines
    assert lines[-1] == f"The winner is trial 2. Its weights are in {study.path / 'weights-2.safetensors'}"


def test_show_gives_strict_json(study):
    shown = json.loads(command("show", "run", "--json").stdout, parse_constant=pytest.fail)
    assert shown["best"]["choices"] == {"width": 2}
    assert shown["best"]["metrics"] == {"score": 8, "spread": None}
    assert [trial["state"] for trial in shown["trials"]] == ["failed", "complete", "complete", "complete"]


def test_show_does_not_import_torch(study):
    imported = re.findall(r"\| +(\S+)$", command("show", "run", flags=["-X", "importtime"]).stderr, re.MULTILINE)
    assert "lanista.study.store" in imported and not {"torch", "numpy", "numba"} & set(imported)


def test_names_stay_text():
    def objective(candidate, trial):
        if candidate == "bad":
            raise ValueError("[/oops] \x1b]0;title\x07")
        return 1

    toys.search(lambda choose: choose("[red]", ["\x1b[2J:smile:", "bad"]), objective, maximize="[/b]", path="[i]")
    shown = command("show", "[i]").stdout
    assert "\x1b" not in shown and "\x07" not in shown
    for text in ("[i]: maximize [/b]", r"[red]=\x1b[2J:smile:", r"ValueError: [/oops] \x1b]0;title\x07"):
        assert text in shown


def test_show_keeps_the_choices_beside_many_metrics(study, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    study.best.metrics |= {f"metric number {index}": 0.1234 for index in range(5)}
    print_study(study, 1)
    shown = capsys.readouterr().out
    assert "0.1234  width=2" in shown and "No room for metric number 1, metric number 2," in shown


def test_an_error_is_text_too():
    assert command("show", "\x1b[2J").stderr.count(r"\x1b[2J") == 1


def test_no_command_writes_over_what_it_reads():
    Path("net.py").write_text("mine"), Path("other.json").symlink_to("net.py")
    for line, cause in [
        ("profile net.py:model --input 4x8 -o net.py", "this command reads"),
        ("profile net.py:model --input 4x8 -o a.json --links ./a.json", "this command also writes"),
        ("plan net.py -o other.json", "this command reads"),
        ("place a.json --cluster net.py -o net.py", "this command reads"),
        ("plan net.py -o nowhere/plan.json", "there is no folder nowhere"),
        ("place net.py -o .", "it is a folder"),
        ("report run --input 4x8", "also needs --space"),
    ]:
        with pytest.raises(lanista.UsageError, match=cause):
            CliRunner().invoke(app, line, catch_exceptions=False)
    assert Path("net.py").read_text() == "mine"
    assert CliRunner().invoke(app, "--version").stdout == f"lanista {lanista.__version__}\n"


def test_show_of_a_missing_study_is_one_line():
    result = command("show", "nowhere")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"lanista: There is no study in .*nowhere\..*\n", result.stderr)
    assert not Path("nowhere").exists()


def test_the_demo_reaches_97_percent_on_held_out_digits():
    result = command("demo", "--path", "digits")
    assert (result.returncode, result.stderr) == (0, "")
    assert float(re.search(r"never saw is ([\d.]+)%", result.stdout)[1]) >= 97
    advice = {}
    exec("\n".join(line.strip() for line in result.stdout.partition("To use it:")[2].splitlines()), advice)
    assert advice["model"][-1].out_features == 10
    again = json.loads(command("demo", "--path", "digits", "--json").stdout)
    assert again["test"]["accuracy"] >= 0.97
    assert again["best"]["number"] == lanista.load("digits").best.number


def test_preflight_lists_what_fails_and_sets_the_exit_status():
    Path("wide.py").write_text(
        "import lanista, torch\nfrom torch import nn\n"
        "def space(choose):\n    print('building')\n    return nn.Linear(choose('size', [4, 5]), 3)\n"
        "data = torch.ones(8, 4), torch.ones(8, 3)\n"
        "task = lanista.Task(train=data, valid=data, loss=nn.MSELoss(), epochs=1,\n"
        "                    optimizer=lambda weights, choose: torch.optim.SGD(weights))\n"
    )
    built = command("preflight", "--space", "wide.py:space")
    assert built.returncode == 0 and built.stdout.startswith("2 candidates.")
    tried = command("preflight", "--space", "wide.py:space", "--task", "wide.py:task", "--json")
    assert tried.returncode == 1 and [one["choices"] for one in json.loads(tried.stdout)["failures"]] == [{"size": 5}]


def test_demo_runs_a_recipe_by_name():
    shown = json.loads(command("demo", "tabular", "--trials", "3", "--json").stdout)
    assert len(shown["trials"]) == 3 and shown["test"]["accuracy"] > 0.85
    assert "Did you mean 'nasnet'" in command("demo", "nasnett").stderr
