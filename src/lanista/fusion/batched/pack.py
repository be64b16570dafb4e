"""A pack: candidates that take each step as one computation, from the batch to the updated weights."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.batched import replay
from lanista.fusion.batched.bounds import OUT_OF_RANGE
from lanista.fusion.batched.program import Program, Stack
from lanista.fusion.batched.shelf import Shelf
from lanista.fusion.batched.tape import Tape, dropout_keys
from lanista.fusion.batched.update import Update
from lanista.fusion.checking import TOLERANCE
from lanista.fusion.tracing import Steps

Outcome = tuple[float, list[Tensor]] | Exception
"""The sum of a member's losses and each of its other outputs over all batches, or why it has none."""


def program_of(tapes: Sequence[Tape]) -> Program:
    trained = {weight for tape in tapes for weight in tape.trained}
    written = {buffer for tape in tapes for buffer in tape.written}
    return Program([tape.graph for tape in tapes], trained, written, tapes[0].placement.device)


class Pack:
    """A run is `begin`, `step` for each batch, and `end`. Only `end` changes the members."""

    def __init__(self, tapes: Sequence[Tape], program: Program) -> None:
        self.tapes = tapes
        self.steps_begun = 0
        self.replay: replay.Replay | None = None
        self._program, self._first = program, tapes[0]
        self._device = device = tapes[0].placement.device
        kinds: dict[tuple[str, torch.dtype], list[Stack]] = collections.defaultdict(list)
        for stack in program.stacks:
            kinds[stack.role, stack.tensors[0].dtype].append(stack)
        self._shelves = [Shelf(stacks) for stacks in kinds.values()]
        self._stacks = {slot: view for shelf in self._shelves for slot, view in shelf.views(shelf.flat).items()}
        self._update: Update | None = None
        self._gradients: dict[int, Tensor] = {}
        for shelf in self._shelves:
            if shelf.stacks[0].role == "trained":
                self._update = Update(shelf, tapes)
                self._gradients = shelf.views(self._update.gradient)
        self._faults = torch.zeros(len(tapes), device=device)

    def begin(self, requests: Sequence[Steps]) -> None:
        self._keys = requests[0].keys
        self.steps_begun += len(self._keys)
        self._faults.zero_()
        for shelf in self._shelves:
            shelf.load(shelf.flat, shelf.tensors)
        self._controls = [dropout_keys(self._program, [steps.keys for steps in requests], self._device)]
        self._controls.append(self._update.load(requests) if self._update else self._controls[0][:, :0])
        self._results = []
        for output in self._program.outputs:
            value = self.tapes[output.members[0]].graph.outputs[output.index]
            shape = len(output.members), len(self._keys), *value.shape
            self._results.append(torch.empty(shape, dtype=value.dtype, device=self._device))

    def check(self, batch: Sequence[Tensor]) -> None:
        """In place of a run's steps: compare its first pass with PyTorch's, for the members that still have it."""
        with replay.without_waiting(self._device):
            stacks = self._pass(self._controls[0][0], batch)
        found: dict[Tensor, Tensor] = {}
        for shelf in self._shelves:
            flat = self._update.gradient if self._update and shelf.stacks[0].role == "trained" else shelf.flat
            found |= zip(shelf.tensors, shelf.read(flat), strict=True)
        agreements = []
        for tape, outputs in zip(self.tapes, self._by_member(stacks), strict=True):
            kinds = outputs, [found[weight] for weight in tape.trained], [found[buffer] for buffer in tape.written]
            agreements += [_agree(*pair) for pair in zip(kinds, tape.expected or (), strict=False) if pair[0]]
        if agreements and not torch.stack(agreements).all():
            raise Unsupported("its merged calls differed from PyTorch's")

    def capture(self, batch: Sequence[Tensor], lane: replay.Lane) -> None:
        self.replay = replay.Replay(self._step, [*(control[0] for control in self._controls), *batch], lane)

    def step(self, number: int, batch: Sequence[Tensor]) -> None:
        if self._first.is_random:
            generator = self.replay.generator if self.replay else replay.generator_of(self._device)
            generator.manual_seed(int(self._keys[number]))
        with torch.cuda.stream(self.replay.lane.stream) if self.replay else contextlib.nullcontext():
            stacks = (self.replay or self._step)(*(control[number] for control in self._controls), *batch)
            for result, stack in zip(self._results, stacks, strict=True):
                result[:, number] = stack

    def end(self) -> list[Outcome]:
        has_loss = self._first.has_loss
        losses = torch.zeros_like(self._faults, dtype=torch.float64, device="cpu")
        for output, result in zip(self._program.outputs, self._results, strict=True):
            if has_loss and output.index == 0:
                losses[output.members] = result.flatten(1).sum(1, dtype=torch.float64).cpu()
        outcomes: list[Outcome] = [
            IndexError(OUT_OF_RANGE) if faults else (loss, [part.flatten(0, 1) for part in parts[has_loss:]])
            for faults, loss, parts in zip(
                self._faults.tolist(), losses.tolist(), self._by_member(self._results), strict=True
            )
        ]
        for shelf in self._shelves:
            if shelf.stacks[0].role != "read":
                shelf.store(shelf.flat, shelf.tensors)
        if self._update:
            self._update.store(len(self._keys))
        self._results, self._controls = [], []
        return outcomes

    def _step(self, keys: Tensor, coefficients: Tensor, *batch: Tensor) -> list[Tensor]:
        stacks = self._pass(keys, batch)
        if self._update:
            self._update.apply(coefficients)
        return stacks

    def _pass(self, keys: Tensor, batch: Sequence[Tensor]) -> list[Tensor]:
        weights = {slot: self._stacks[slot].detach().requires_grad_() for slot in self._gradients}
        with self._first.surroundings():
            stacks = self._program.run(batch, keys, self._stacks | weights, self._faults)
        if self._update:
            gradients = torch.autograd.grad(stacks, list(weights.values()), list(map(torch.ones_like, stacks)))
            torch._foreach_copy_(list(self._gradients.values()), gradients)
            self._update.clip()
        return [stack.detach() for stack in stacks]

    def _by_member(self, stacks: Sequence[Tensor]) -> list[list[Any]]:
        outputs: list[list[Any]] = [[None] * len(tape.graph.outputs) for tape in self.tapes]
        for output, stack in zip(self._program.outputs, stacks, strict=True):
            for member, row in zip(output.members, stack, strict=True):
                outputs[member][output.index] = row
        return outputs


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    ours, theirs = (torch.cat([part.flatten() for part in parts]).double() for parts in (found, expected))
    return torch.where(ours == theirs, 0, ours - theirs).norm() <= TOLERANCE * theirs.norm() + 1e-7
