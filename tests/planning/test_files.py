"""The readers, the commands, and the reference data where it is at hand."""

import csv
import json
import os
import runpy
import sys
from pathlib import Path

import pytest

from lanista import UsageError
from lanista.cli.app import main
from lanista.planning import Cluster, Link, Plan, Profile, solve
from lanista.planning.contiguous import pipedream_split
from lanista.planning.problem import Problem

SHARED = Path(os.environ.get("LANISTA_SHARED", Path(__file__).parents[3] / "shared"))
DATA = SHARED / "data/pipeline"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"PipeDream's profiles are not in {DATA}: set LANISTA_SHARED")

COSTS = "forward_compute_time=1.5, backward_compute_time=3.0, activation_size={}, parameter_size=40.0"
GRAPH = f"""node1 -- Input -- {COSTS.format(9)}
node10 -- Add -- {COSTS.format(8)}
node2 -- LSTM(4, 4) -- {COSTS.format("[100.0; 20.0]")}
node3 -- Linear(in_features=4, bias=True) -- {COSTS.format(8)}
\tnode1 -- node2
\tnode2 -- node3
\tnode2 -- node10
\tnode3 -- node10
"""
JSON = """{"format": "lanista profile", "version": 1,
 "nodes": [
  {"name": "a", "forward": 1, "backward": 2, "output": 8},
  {"name": "b", "forward": 3, "backward": 4, "output": 8, "inputs": ["a"]}]}
"""
TOML = """[[devices]]
count = 4
per_machine = 2
memory = "16GiB"

[[devices]]
memory = 8e9
speed = 0.5

[link]
bandwidth = "10 GB/s"

[network]
bandwidth = "8Gbit/s"
latency = "50us"
"""


def loaded(text):
    Path("file").write_bytes(text.encode())
    return (Cluster if "devices" in text else Profile).load("file")


def test_files_are_read_as_windows_writes_them_too():
    profile, cluster = loaded(GRAPH), loaded(TOML)
    assert [(node.name, node.output, node.inputs) for node in profile.nodes] == [
        ("node2", 120, ()),
        ("node3", 8, ("node2",)),
        ("node10", 8, ("node2", "node3")),
    ]
    assert [device.memory for device in cluster.devices] == [2**34] * 4 + [8e9]
    assert (cluster.among([0, 1]), cluster.among([1, 2])) == (Link(1e10), Link(1e9, 0.05))
    for text in (GRAPH, JSON, TOML):
        assert loaded("\ufeff" + text.replace("\n", " \r\n").replace("\t", "  ")) == loaded(text)


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (GRAPH, "[100.0;", "[100,5;", "line 3: activation_size must be a number"),
        (GRAPH, "[100.0;", "[-1;", "line 3: activation_size must be a finite number"),
        (GRAPH, "node3 -- node10", "node3 -- node4", "line 8: there is no node 'node4'"),
        (GRAPH, "node2 -- node10", "node10 -- node2", "line [234]: the graph has a cycle"),
        (GRAPH, "node3 -- Linear", "node3: Linear", "line 4: expected JSON, or PipeDream's"),
        (JSON, '"forward": 3', '"foward": 3', "line 4: 'foward' is not known here. Did you mean 'forward'"),
        (JSON, '"forward": 3', '"forward": NaN', "line 4: forward must be a finite number"),
        (JSON, '"backward": 2, ', "", "line 3: backward is missing"),
        (JSON, '["a"]', '["c"]', "line 4: there is no node 'c'"),
        (JSON, '"b"', '"a"', "line 4: two nodes are called 'a'"),
        (JSON, "8},", "8}", "line 4: it is not valid JSON"),
        (JSON, '"version": 1', '"version": 2', "line 1: its version is 2"),
        (TOML, "8e9", "8GB", "line 7: it is not valid TOML.*needs quotes"),
        (TOML, "8e9", '"8Gb"', "line 7: memory must be written like"),
        (TOML, "speed", "sped", "line 8: 'sped' is not known here. Did you mean 'speed'"),
        (TOML, "memory = 8e9", "", "line 6: memory is missing"),
        (TOML, "count = 4", "count = 0", "line 2: count must be a whole number"),
        (TOML, "[network]", "[net]", "line 13: 'net' is not known"),
        (TOML, '[link]\nbandwidth = "10 GB/s"', "", r"line 6: a machine has several devices, so a \[link\]"),
    ],
    ids=lambda value: value[:12],
)
def test_a_fault_is_reported_with_its_line_and_cause(text, old, new, message):
    with pytest.raises(UsageError, match=message):
        loaded(text.replace(old, new))


def test_profile_then_plan_from_the_command_line(monkeypatch, capsys, python):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["lanista", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, capsys.readouterr().out

    Path("net.py").write_text("from torch import nn\nbuild = lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))")
    assert "1/linear" in run("profile net.py:build --input 16x8 -o net.json --links here.toml --devices 2")[1]
    assert "estimates" in json.loads(run("profile net.py:build --input 16x8 --meta --json")[1])["notes"][0]
    text = run("plan net.json --cluster here.toml --time-limit 0.2 -o plan.json")[1]
    assert "lower bound" in text and "without stale weights" in text and Plan.load("plan.json").flushed
    message, printed = run("plan net.json --devices 2 --memory 1kB --bandwidth 10GB/s --time-limit 0.2 --json")
    assert "short" in message and json.loads(printed)["needed"] > 1000
    assert "Did you mean 'gpipe'" in run("plan net.json --cluster here.toml --schedule gpip")[0]
    source = """
        import atexit, sys
        from lanista.cli.app import main
        atexit.register(lambda: print("torch" in sys.modules, file=sys.stderr))
        main()
    """
    out, error = python(source, *"plan net.json --cluster here.toml --time-limit 0.2 --json".split()).communicate()
    assert error.strip() == "False" and json.loads(out)["stale_weights"]


def rows_of(name):
    return list(csv.DictReader((DATA / name).read_text().splitlines(), delimiter="\t"))


@needs_data
@pytest.mark.parametrize("column", ["contiguous", "contiguous_recompute"])
def test_plans_pass_the_independent_checker_and_never_lose_to_the_anchors(column):
    checker = runpy.run_path(str(SHARED / "tools/check_pipeline.py"))
    for row in (row for row in rows_of("anchors.tsv")[::4] if row[column] != "none"):
        file, machine = DATA / f"{row['profile']}.txt", (int(row["devices"]), float(row["memory"]), 1e10)
        rules = {"recompute": column != "contiguous", "replicate": False, "offload": False, "time_limit": 0.1}
        plan = solve(Profile.load(file), Cluster.uniform(*machine), schedule="periodic", **rules)
        verdict = checker["check"](*checker["read_profile"](file), plan.as_dict(), *machine)
        assert verdict["valid"] and verdict["time_per_batch"] <= float(row[column]) * 1.0002
        assert all(plan.usage[device].memory >= peak * (1 - 1e-9) for device, peak in verdict["peak_memory"].items())


@needs_data
def test_the_baseline_matches_pipedream_under_its_own_model():
    for row in rows_of("pipedream_predictions.tsv")[2::8]:
        profile, cluster = Profile.load(DATA / f"{row['profile']}.txt"), Cluster.uniform(int(row["devices"]), 1, 1e10)
        for column in ("straight", "replicated"):
            predicted = pipedream_split(Problem(profile, cluster, replicate=column == "replicated"))[1]
            assert 0.8 * float(row[column]) < predicted <= float(row[column]) * 1.00001
