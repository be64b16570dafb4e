"""A trial's model: as it starts training, and as it ended."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lanista.space.build import Builder, build
from lanista.space.choose import Choose
from lanista.study.problem import Problem, Ticket
from lanista.study.transfer.weights import inherit
from lanista.training import saving, tensor_files
from lanista.training.batches import Chunk, TableChunk
from lanista.training.learner import Predictor
from lanista.training.measures import forward_on
from lanista.training.task import Task


def starting(problem: Problem, ticket: Ticket, sample: Chunk | None = None) -> Any:
    """The candidate, with its parent's weights if it has one. `sample` is a batch of the task's."""
    if ticket.parent is None:
        return build(problem.space, ticket.choices, problem.seed, ticket.rehearsed)
    parent_choices, file = ticket.parent
    parent = build(problem.space, parent_choices, problem.seed)
    load_weights(parent, file, ticket.read)
    child = build(problem.space, ticket.choices, problem.seed, ticket.rehearsed)

    def forward_of(model: nn.Module) -> Callable[[], Any]:
        return one_pass(problem, model, Choose.fixed(parent_choices if model is parent else ticket.choices), sample)

    if isinstance(child, nn.Module):
        inherit(child, parent, None if sample is None and problem.criteria.example is None else forward_of)
    return child


def one_pass(problem: Problem, model: nn.Module, choose: Choose, sample: Chunk | None) -> Callable[[], Any]:
    """A function that gives the model's outputs for the first batch of `sample`, or else for the user's example."""
    if sample is None or not isinstance(problem.task, Task):
        return forward_on(model, problem.criteria.example)
    return pass_over(sample, model, problem.task, choose)


def pass_over(sample: Chunk, model: nn.Module, task: Task, choose: Choose) -> Callable[[], Any]:
    predictor = Predictor(model, task, choose, 0, None)
    batch = sample.batch(0, predictor.placement)
    return lambda: predictor.forward(batch, with_loss=False)[1]


def a_few_of(sample: Chunk) -> Chunk:
    return TableChunk(sample.table, sample.rows[:1, :3]) if isinstance(sample, TableChunk) else sample


def tried_on(space: Any, task: Any, sample: Chunk, choose: Choose) -> Builder:
    """A `Space` that names the mutator to blame if its candidate cannot take a few of these examples."""
    few = a_few_of(sample)
    return functools.partial(space, run=lambda model: pass_over(few, model, task, choose)())


def load_weights(model: nn.Module, file: Path, read: Callable[[Path], bytes] = Path.read_bytes) -> None:
    with tensor_files.reporting_damage():
        saving.load_model_state(model.cpu(), tensor_files.unpack(read(file), file.parent, read))


def borrow(model: nn.Module, original: nn.Module, names: dict[str, str]) -> None:
    """Give a duplicate what its original has learnt. Its unused layers stay as they were built."""
    mine, theirs = named_tensors(model), named_tensors(original)
    with torch.no_grad():
        for name, source in names.items():
            mine[name].copy_(theirs[source])
            counters = [one.replace("running_mean", "num_batches_tracked") for one in (name, source)]
            if counters[0] in mine and counters[1] in theirs:
                mine[counters[0]].copy_(theirs[counters[1]])


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())
