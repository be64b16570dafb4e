"""Seeded ways to damage a file, for property tests of its reader."""

import copy
import os

import hypothesis
from hypothesis import strategies as st

# LANISTA_EXAMPLES=3000 searches longer, and LANISTA_SEED elsewhere.
_SETTINGS = hypothesis.settings(
    max_examples=int(os.environ.get("LANISTA_EXAMPLES", 30)),
    deadline=20_000,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    phases=[hypothesis.Phase.generate],
)
_EDGES = [0, -1, 1, 2, 0.5, 2**63, 10**400, 1e308, 5e-324, "", "\ud800", "\x1b[2J", "[/b]", "stopped", "running"]
VALUES = st.recursive(
    st.sampled_from(_EDGES) | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
)
_PIECES = [
    b"",
    b"\0",
    b"\xff",
    b"\n",
    b'"',
    b"-",
    b"=",
    b" -- ",
    b"nan",
    b"1e999",
    b"9" * 5000,
    b"[" * 5000,
    b" " * 10**5,
]


def examples(test):
    """Runs `test(data, ...)` on seeded draws."""
    return hypothesis.seed(int(os.environ.get("LANISTA_SEED", 0)))(_SETTINGS(hypothesis.given(data=st.data())(test)))


def edited(data, document):
    """A copy of nested dicts and lists, in which one part is replaced, removed, repeated or nested in itself."""
    holder = [copy.deepcopy(document)]
    places = list(_places(holder))
    rng = data.draw(st.randoms(use_true_random=True))
    parent, key = rng.choice(places)
    action = rng.choice(["replace", "replace", "replace", "remove", "copy", "nest"])
    if action == "remove" and parent is not holder:
        del parent[key]
    elif action == "copy":
        other, its_key = rng.choice(places)
        parent[key] = copy.deepcopy(other[its_key])
    else:
        parent[key] = [parent[key]] if action == "nest" else data.draw(VALUES)
    return holder[0]


def corrupted(data, content, keeps_length=False):
    """Bytes that are cut short, or have a few stretches overwritten."""
    rng, content = data.draw(st.randoms(use_true_random=True)), bytearray(content)
    if rng.random() < 0.15:
        return bytes(content[: rng.randrange(len(content))])
    used = [place for place, byte in enumerate(content) if byte]
    for _ in range(rng.randint(1, 3)):
        place = rng.choice(used)
        piece = rng.randbytes(1) if keeps_length or rng.random() < 0.3 else rng.choice(_PIECES)
        content[place : place + (1 if keeps_length else rng.choice([0, 1, 4, 30]))] = piece
    return bytes(content)


def _places(parent):
    for key in list(parent) if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from _places(parent[key])
