"""Whatever a profile, plan or cluster file holds, reading it gives a result or an error that names the file."""

import json
import os
import time
from pathlib import Path

import damage
import pytest

from lanista import UsageError
from lanista.planning import Cluster, Plan, Profile, files, profile, solve
from lanista.planning.profile import Node, Tie

COSTS = "forward_compute_time=1.5, backward_compute_time=3.0, activation_size=[8.0; 2.0], parameter_size=40.0"
PIPEDREAM = "".join(f"node{n} -- Linear(4, 4) -- {COSTS}\n" for n in (1, 2, 3)) + "\tnode1 -- node2\n\tnode2 -- node3\n"
CLUSTER = {
    "devices": [{"count": 4, "per_machine": 2, "memory": "16GiB"}, {"memory": 8e9, "speed": 0.5, "kind": "cpu"}],
    "link": {"bandwidth": "10 GB/s"},
    "network": {"bandwidth": "8Gbit/s", "latency": "50us"},
}
NODES = [Node("a", 1, 2, 8, weights=4), Node("b", 3, 4, 8, ("a",), saved=2), Node("c", 1, 1, 8, ("a", "b"))]
PROFILE = Profile(NODES, [Tie(("a", "c"), weights=8)], 32, ["a note"])


@pytest.fixture(scope="module")
def plan():
    return json.loads(json.dumps(solve(PROFILE, Cluster.uniform(2, 1e9, 1e9), method="contiguous").as_dict()))


def toml(content):
    def text(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {text(item)}" for key, item in value.items()) + "}"
        return f"[{', '.join(map(text, value))}]" if isinstance(value, list) else json.dumps(value).lower()

    entries = content.items() if isinstance(content, dict) else [("devices", content)]
    return "\n".join(f"{json.dumps(key)} = {text(value)}" for key, value in entries)


def read(kind, content):
    Path("file").write_bytes(content if isinstance(content, bytes) else content.encode())
    start = time.process_time()
    try:
        result = kind.load("file")
    except UsageError as error:
        assert str(error).startswith("file") and len(str(error)) < 1000 and str(error).isprintable()
    else:
        str(result).encode(errors="replace")
        result.save("again")
        assert kind.load("again") == result
    assert time.process_time() - start < 5


@damage.examples
def test_profiles(data):
    read(Profile, json.dumps(damage.edited(data, json.loads(json.dumps(PROFILE.as_dict())))))
    read(Profile, damage.corrupted(data, files.as_json(PROFILE.as_dict()).encode()))
    read(Profile, damage.corrupted(data, PIPEDREAM.encode()))


@damage.examples
def test_plans(plan, data):
    short = plan | {"flushed": None}
    read(Plan, json.dumps(damage.edited(data, plan)))
    read(Plan, json.dumps(damage.edited(data, short)))
    read(Plan, damage.corrupted(data, files.as_json(short).encode()))


@damage.examples
def test_clusters(data):
    read(Cluster, toml(damage.edited(data, CLUSTER)))
    Path("sound").write_text(toml(CLUSTER))
    Cluster.load("sound").save("sound")
    read(Cluster, damage.corrupted(data, Path("sound").read_bytes()))


def test_limits_are_refused_at_once(monkeypatch):
    with Path("huge").open("wb") as file:
        file.truncate(files.MOST_BYTES + 1)
    for kind in (Profile, Plan, Cluster):
        for path in ["huge", *["/dev/zero"] * os.path.exists("/dev/zero")]:
            with pytest.raises(UsageError, match="larger than"):
                kind.load(path)
    read(Cluster, "[[devices]]\nmemory = 1\ncount = 1024\n" * 5000)
    monkeypatch.setattr(profile, "MOST_NODES", 2)
    with pytest.raises(UsageError, match="at most 2"):
        Profile(NODES)
