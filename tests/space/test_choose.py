import enum
import functools
import itertools

import numpy as np
import pytest
import torch
import toys
from torch import nn

import lanista
from lanista import Choose, UsageError
from lanista.strategies import Grid


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@pytest.mark.parametrize(
    "options",
    [
        [1, 1.0, True, "1", None],
        [(1, 2), [1, 2], {"tuple": (3,)}],
        [nn.ReLU, torch.tanh, functools.partial(nn.ELU, 0.5), torch.float64],
        [lambda: 1, lambda: 2],
        [np.float32(0.5), np.int64(3), np.arange(2), np.sin, np.cos],
        list(Colour),
    ],
)
def test_any_option_comes_back_as_itself_from_a_stored_study(options):
    def space(choose):
        return choose("option", options)

    study = toys.search(space, lambda candidate, trial: 0.0, strategy=Grid())
    loaded = lanista.load(study.path, space)
    assert all(trial.model() is option for trial, option in zip(loaded.trials, options, strict=True))
    assert repr(toys.outcomes(loaded)) == repr(toys.outcomes(study))


def test_one_name_is_one_decision():
    choose = Choose.fixed({"width": 8, "depth": 2.0, "lr": 1})
    assert [choose("width", [4, 8]), choose("width", (4, 8)), choose("width", {8, 4})] == [8, 8, 8]
    assert repr((choose.int("depth", 1, 3), choose.float("lr", 0, 1), choose("only", ["one"]))) == "(2, 1.0, 'one')"


def test_only_the_chosen_layer_is_built():
    layer = Choose.fixed({"op": "wide"}).layer("op", {"broken": lambda: 1 / 0, "wide": lambda: nn.Linear(2, 5)})
    assert layer.weight.shape == (5, 2)


@pytest.mark.parametrize(("pick", "picked", "total"), [(1, 2, 100), (2, (0, 2), 101), (2, [1, 2], 110)])
def test_inputs_sums_the_picked_tensors(pick, picked, total):
    select = Choose.fixed({"skip": picked}).inputs("skip", 3, pick=pick)
    assert select([torch.tensor(1), torch.tensor(10), torch.tensor(100)]) == total


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda choose: choose("x", []), "no options"),
        (lambda choose: choose("x", "abc"), "must be a list"),
        (lambda choose: choose("x", itertools.count()), "too many options"),
        (lambda choose: choose(3, [1]), "must be a string"),
        (lambda choose: choose("x", [5, 6]), "1 is not an option of choice 'x'"),
        (lambda choose: choose("xx", [5, 6]), "Did you mean 'x'"),
        (lambda choose: [choose("x", [1, 2]), choose("x", [1, 3])], r"two option lists: \[1, 2\] and \[1, 3\]"),
        (lambda choose: choose.int("x", 3, 1), "low <= high"),
        (lambda choose: choose.int("x", 0.5, 2), "whole numbers"),
        (lambda choose: choose.int("x", 2, 3), "from 2 to 3"),
        (lambda choose: choose.float("x", 0, 1, log=True), "above 0"),
        (lambda choose: choose.float("x", 0, float("inf")), "finite"),
        (lambda choose: choose.layer("x", [nn.ReLU]), "dict of factories"),
        (lambda choose: choose.inputs("x", 2, pick=3), "cannot pick 3 of 2"),
        (lambda choose: choose.inputs("x", 2)(torch.ones(2)), "list of 2 tensors"),
    ],
)
def test_mistakes(ask, message):
    with pytest.raises(UsageError, match=message):
        ask(Choose.fixed({"x": 1}))
