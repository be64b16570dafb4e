"""The load and latency models, against a plain restatement of each and brute force."""

import graphlib
import itertools
import json
import math
import os
import random
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from lanista import UsageError
from lanista.placement import exact, place_workload
from lanista.placement.placer import workload_problem
from lanista.placement.problem import UNFIT
from lanista.planning import NoFit

SHARED = Path(os.environ.get("LANISTA_SHARED", Path(__file__).parents[3] / "shared"))
DATA = SHARED / "data/placement"
OBJECTIVES = ("throughput", "latency")


def workload(seed, count, accelerators=2, cpus=1, fill=0.7):
    rng = random.Random(seed)
    nodes = [
        {"id": 10 + node, "fpgaLatency": rng.random(), "cpuLatency": 8 * rng.random(), "size": rng.randint(1, 9)}
        | {"supportedOnFpga": int(node != 3 or not cpus), "isBackwardNode": False}
        | ({"colorClass": 1} if node in (1, count - 2) else {})
        for node in range(count)
    ]
    costs = [rng.random() / 2 for _ in nodes]
    edges = [
        {"sourceId": 10 + source, "destId": 10 + node, "cost": costs[source]}
        for node in range(1, count)
        for source in {rng.randrange(max(0, node - 4), node) for _ in range(2)}
    ]
    rng.shuffle(nodes)
    memory = sum(node["size"] for node in nodes) / accelerators / fill
    return {"maxFPGAs": accelerators, "maxCPUs": cpus, "maxSizePerFPGA": memory, "nodes": nodes, "edges": edges}


def saved(folder, content, name="workload.json"):
    (folder / name).write_text(json.dumps(content, indent=1))
    return folder / name


def plain_time(content, where, objective):
    nodes, edges = {str(node["id"]): node for node in content["nodes"]}, content["edges"]
    if len({where[name] for name, node in nodes.items() if "colorClass" in node}) > 1:
        return math.inf
    is_own_task = objective == "latency"
    task = {name: name if is_own_task and device.startswith("cpu") else device for name, device in where.items()}
    length, needs, moved = dict.fromkeys(task.values(), 0.0), {one: set() for one in task.values()}, {}
    for name, node in nodes.items():
        length[task[name]] += node["fpgaLatency" if where[name].startswith("acc") else "cpuLatency"]
        held = sum(other["size"] for key, other in nodes.items() if where[key] == where[name])
        if where[name].startswith("acc") and (held > content["maxSizePerFPGA"] or not node["supportedOnFpga"]):
            return math.inf
    for edge in edges:
        start, end = task[str(edge["sourceId"])], task[str(edge["destId"])]
        if start != end:
            needs[end].add(start)
            moved |= {(one, edge["sourceId"]): edge["cost"] for one in (start, end) if one.startswith("acc")}
    for (one, _), cost in moved.items():
        length[one] += cost
    try:
        for one in graphlib.TopologicalSorter(needs if is_own_task else {}).static_order():
            length[one] += max((length[other] for other in needs[one]), default=0.0)
    except graphlib.CycleError:
        return math.inf
    return max(length.values())


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("seed", range(3))
def test_scores_bounds_and_exact_solves_agree_with_brute_force(tmp_path, objective, seed):
    content = workload(seed, 7)
    file = saved(tmp_path, content)
    problem, best = workload_problem(file, objective), math.inf
    for units in itertools.product(*map(np.flatnonzero, problem.graph.allowed)):
        devices = [problem.operations.devices[device] for device in np.array(units)[problem.unit]]
        expected = plain_time(content, dict(zip(problem.operations.names, devices, strict=True)), objective)
        score, best = problem.score(np.array(units)), min(best, expected)
        assert score >= UNFIT if expected == math.inf else score == pytest.approx(expected)
    assert problem.lower_bound() <= best * (1 + 1e-9)
    found = place_workload(file, objective)
    assert found.time == pytest.approx(best) and found.gap < 1e-6


@pytest.mark.parametrize(("objective", "cpus"), list(itertools.product(OBJECTIVES, (0, 1))))
def test_annealing_reaches_the_optimum_when_memory_is_tight(tmp_path, monkeypatch, objective, cpus):
    content = workload(5, 11, accelerators=3 - cpus, cpus=cpus, fill=0.85)
    for node in content["nodes"] * (not cpus):
        node.pop("colorClass", None)
    file = saved(tmp_path, content)
    best = place_workload(file, objective, method="exact", time_limit=60)
    assert best.gap < 1e-5
    monkeypatch.setattr(exact, "_placements", lambda *_: None)
    assert objective == "latency" or place_workload(file, method="exact").time == pytest.approx(best.time)
    monkeypatch.setattr(exact, "integer_program", lambda *_: None)
    assert place_workload(file, objective, time_limit=1).time == pytest.approx(best.time)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_method_keeps_the_rules_and_none_beats_the_default(tmp_path, objective):
    content = workload(1, 40, accelerators=4, fill=0.5)
    file = saved(tmp_path, content)
    best = place_workload(file, objective, time_limit=1)
    assert plain_time(content, best.assignment, objective) == pytest.approx(best.time)
    runs = [
        {"method": method} for method in ["single", "list", "chain"] + ["scotch", "mincut"] * (sys.platform == "linux")
    ]
    for run in runs + [{"method": method, "samples": 48} for method in ("rl", "hierarchical", "graph")]:
        found = place_workload(file, objective, **run)
        assert plain_time(content, found.assignment, objective) == pytest.approx(found.time), run
        assert found.lower_bound <= best.time <= found.time * (1 + 1e-9), run


@pytest.mark.parametrize("method", ["search", "exact", "list", "chain", "rl"])
def test_a_shortfall_is_stated(tmp_path, method):
    with pytest.raises(NoFit, match="short") as caught:
        place_workload(saved(tmp_path, workload(0, 30, cpus=0, fill=1.2)), method=method, time_limit=0.2)
    assert caught.value.needed > caught.value.available


def test_more_devices_are_not_advised_for_a_class_too_large_for_one(tmp_path):
    content = workload(0, 7, accelerators=3, cpus=0)
    for node in content["nodes"]:
        node["colorClass"] = "all"
    with pytest.raises(NoFit) as caught:
        place_workload(saved(tmp_path, content))
    assert caught.value.remedies == ["more memory"]


def test_names_that_are_not_plain_text_are_drawn(tmp_path):
    names, content = ["<b>&", "\x00\x1b", "\ud800"], workload(0, 3)
    content["nodes"] = [node | {"id": name, "name": name} for node, name in zip(content["nodes"], names, strict=True)]
    found = place_workload(saved(tmp_path, content | {"edges": [], "maxFPGAs": 2.0}))
    found.draw(tmp_path / "graph.svg")
    assert list(found.assignment) == names and "<b>&" in "".join(
        ElementTree.parse(tmp_path / "graph.svg").getroot().itertext()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("maxCPUs"), "line 1: maxCPUs is missing"),
        (lambda w: w["nodes"][0].update(fpgaLatency=-1), "line 6: fpgaLatency must be a finite number"),
        (lambda w: w["nodes"][0].update(supportedOnFpga="no"), "must be true, false, 0 or 1"),
        (lambda w: w["nodes"].append(w["nodes"][0]), "two nodes have the id"),
        (lambda w: w["edges"][0].update(destId=99), "there is no node 99"),
        (lambda w: w["edges"].append({"sourceId": 11, "destId": 10, "cost": 1}), "is on a cycle"),
        (lambda w: w["edges"][0].update(destId="\x1b[2J"), r"there is no node \\x1b\[2J"),
        (lambda w: w["nodes"][0].update(Size=w["nodes"][0].pop("size")), "line 6: 'Size' .* Did you mean 'size'"),
        (lambda w: w["nodes"][0].update(cpuLatency=1e40), "can be at most"),
        (lambda w: w.update(maxCPUs=0), "node 13 runs only on a CPU"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, change, message):
    change(content := workload(0, 7))
    with pytest.raises(UsageError, match=message):
        place_workload(saved(tmp_path, content), "latency")


def test_the_command_needs_no_torch_and_scores_what_it_printed(tmp_path):
    content = workload(2, 30)
    file, out, picture = saved(tmp_path, content), tmp_path / "out.json", tmp_path / "graph.svg"
    script = "import sys; sys.modules['torch'] = None; from lanista.cli.app import main; main()"
    options = ["--objective", "latency", "--devices", "3", "--time-limit", "0.3", "--json", "-o", out]
    command = [sys.executable, "-c", script, "place", file, *options, "--picture", picture]
    printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert plain_time(content, printed["assignment"], "latency") == pytest.approx(printed["time"])
    assert place_workload(file, "latency", accelerators=3, assignment=out).time == printed["time"]
    circles = [one for one in ElementTree.parse(picture).iter() if one.tag.endswith("circle") and len(one)]
    assert len({(one.get("fill"), one[0].text.split()[-1]) for one in circles}) == len(
        {*printed["assignment"].values()}
    )


@pytest.mark.skipif(not DATA.is_dir(), reason=f"The published workloads are not in {DATA}: set LANISTA_SHARED")
@pytest.mark.parametrize(
    ("name", "expected"),
    [("throughput-operator/bert_l-3_training", 54.207), ("latency-layer/resnet50_inference", 1156.881)],
)
def test_published_workloads_pass_the_checker(name, expected):
    file, objective = DATA / f"{name}.json", name.partition("-")[0]
    found = place_workload(file, objective, time_limit=1)
    check = runpy.run_path(str(SHARED / "tools/check_placement.py"))["check"]
    verdict = check(json.loads(file.read_text()), found.assignment, objective == "latency")
    assert verdict["feasible"] and verdict.get("latency", verdict["max_load"]) == pytest.approx(found.time)
    assert found.time <= expected * 1.02
