"""A learner whose frozen start is not run, but read from columns beside the batch."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lanista.errors import Unsupported
from lanista.fusion import optimizers
from lanista.fusion.onednn import FastestLinear
from lanista.fusion.optimizers import only_sets_rates
from lanista.fusion.shared.features import FeatureCache
from lanista.fusion.shared.idle import idle_weights, may_have_idle_weights
from lanista.fusion.shared.prefix import Prefix, find_prefix, frozen_modules, intercepting
from lanista.fusion.shared.results import tensors_of
from lanista.graph.contents import stamp
from lanista.graph.copying import copy_model
from lanista.graph.premises import Premises
from lanista.graph.reachable import PythonState
from lanista.training.batches import Chunk, Table, TableChunk, WithFeatures
from lanista.training.learner import Learner, Predictor, Work

_TRIAL_EXAMPLES = 3
_MOST_EXAMPLES_AT_ONCE = 32


class _Enough(BaseException):
    """Ends a forward pass once the features are known."""


@dataclass
class _Found(Premises):
    prefixes: dict[Hashable, Prefix | None] = field(default_factory=dict)


def _trial_examples(table: Table) -> Table:
    """A few examples, and two more so far out that they would show in any statistic of a batch."""
    columns = [column[torch.arange(_TRIAL_EXAMPLES + 2) % len(table)] for column in table.columns]
    for column in filter(torch.is_floating_point, columns):
        column[_TRIAL_EXAMPLES:] *= 100
    return Table(columns, table.structure)


class SharingLearner(Learner):
    prefix_device: torch.device | None = None

    def __init__(self, *args: Any, measure: bool) -> None:
        """With `measure`, timings may pick between ways of doing the same thing."""
        super().__init__(*args)
        self._measure = measure
        self._sharing: dict[bool, _Found] = {}
        self._prefix: Prefix | None = None
        self._elsewhere: dict[bool, tuple[Any, nn.Module, Any]] = {}
        self._stamps: dict[Tensor, Any] = {}
        self._frozen: dict[str, nn.Module] = {}
        self._idle: set[str] = set()
        self._may_idle, self._has_woken = True, False
        self._is_new_pass = True
        self._snapshot: PythonState | None = None
        """Dropped whenever user code may have changed the state."""
        self._schedule_is_known = not self.steps_scheduler or only_sets_rates(self.scheduler, self._state)

    def follow(self, scheduler: Any) -> None:
        """Take into account that another learner's scheduler runs between this one's steps."""
        self._schedule_is_known = only_sets_rates(scheduler, self._state)

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._is_new_pass, self._snapshot = True, None

    def begin_evaluation(self) -> None:
        super().begin_evaluation()
        self._is_new_pass, self._snapshot = True, None

    def train(self, chunk: Chunk) -> Work:
        for piece in self._with_features(chunk, training=True):
            yield from super().train(piece)

    def predict(self, chunk: Chunk) -> Work:
        for piece in self._with_features(chunk, training=False):
            yield from super().predict(piece)

    def forward(self, batch: Any, with_loss: bool = True) -> tuple[Any, Any, Any]:
        if not isinstance(batch, WithFeatures):
            return super().forward(batch, with_loss)
        assert self._prefix is not None
        features = dict(zip(self._prefix.features, batch.features, strict=True))
        calls, count = iter(self._prefix.calls), len(batch.features[0])

        def remembered(path: str, real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            call = next(calls, None)
            if call is not None and call.path != path:
                raise Unsupported("its frozen layers ran in another order on this batch; use fuse=False")
            if call and call.is_cached and self._idle and torch.is_grad_enabled():
                self._wake(self._frozen[path])
            if call is None or not call.is_cached or self._has_woken or self._has_been_written_to():
                return real(*args, **kwargs)
            # Nothing depends on an output that was not kept.
            blank = functools.partial(torch.zeros, device=self.placement.device)
            outputs = [
                features[out] if out in features else blank(count, *out.shape[1:], dtype=out.dtype)
                for out in call.outputs
            ]
            return call.form.filled(outputs)

        with intercepting(self._frozen, remembered):
            return super().forward(batch.batch, with_loss)

    def _wake(self, module: nn.Module) -> None:
        """If this batch may train weights that seemed idle, its features are void, and none is taken for idle again."""
        with torch._C.DisableTorchFunction():
            if any(weight.requires_grad for weight in module.parameters()):
                self._may_idle, self._has_woken, self._idle = False, True, set()

    def _has_been_written_to(self) -> bool:
        """Whether a frozen weight has changed in this pass, as a teacher's does that follows its student.

        Writes to `.data` leave no version, so the smallest weight stands for the rest until the next pass.
        """
        stamps = self._stamps.items()
        with torch._C.DisableTorchFunction():
            weights = (pair for pair in stamps if isinstance(pair[0], nn.Parameter))
            smallest, old = min(weights, key=lambda pair: pair[0].numel())
            return stamp(smallest) != old or any(tensor._version != old[0] for tensor, old in stamps)

    def _with_features(self, chunk: Chunk, training: bool) -> Iterator[Chunk]:
        if self._has_woken:
            self._sharing, self._is_new_pass, self._has_woken = {}, True, False
        prefix = self._prefix = self._prefix_for(chunk, training) if isinstance(chunk, TableChunk) else None
        if prefix is None or not isinstance(chunk, TableChunk):
            yield chunk
            return
        self.shared, self._stamps = prefix.description, self._sharing[training].stamps
        size = sum(math.prod(value.shape[1:]) * value.dtype.itemsize for value in prefix.features)
        cache = chunk.table.lasting.setdefault("features", FeatureCache())

        def compute(table: Table, rows: Tensor) -> list[Tensor]:
            with self.timings.of("frozen layers"):
                return self._compute(prefix, training, table, rows)

        yield from cache.extend(chunk, prefix.key, prefix.columns, size, compute)

    def _prefix_for(self, chunk: TableChunk, training: bool) -> Prefix | None:
        if self._is_new_pass:
            self._is_new_pass = False
            may_change_any_step = not self._schedule_is_known or optimizers.is_hooked(self.optimizer)
            self._frozen = {} if may_change_any_step else self._review(chunk.table, training)
        if not self._frozen:
            return None
        mode, layout = self._sharing[training], chunk.table.layout
        if layout not in mode.prefixes:
            with self.timings.of("capture"):
                mode.prefixes[layout] = prefix = self._find(chunk.table, training)
            if prefix is not None:
                tensors = list(mode.state.tensors.values())
                mode.stamps |= {tensors[index]: stamp(tensors[index]) for index in prefix.sources}
        return mode.prefixes[layout]

    def _review(self, table: Table, training: bool) -> dict[str, nn.Module]:
        """The frozen modules as a pass begins. What was found of them earlier is dropped if it may no longer hold."""
        frozen = frozen_modules(self.model, self._idle)
        may_idle = training and self._may_idle and may_have_idle_weights(self._state())
        if not (frozen or may_idle) or self._still_hold(self._sharing.get(training)):
            return frozen
        self._sharing[training] = _Found(self._state())
        if not (may_idle or (training and self._idle)):
            return frozen
        self._idle = set()
        # An exception here is the model's own, and its first real step will raise it.
        with self.timings.of("capture"), contextlib.suppress(Exception):
            self._idle = self._idle_weights(table)
        return frozen_modules(self.model, self._idle)

    def _idle_weights(self, table: Table) -> set[str]:
        model, forward = self._spare(training=True)
        batch = table.take(torch.arange(_TRIAL_EXAMPLES) % len(table), self.placement)
        return idle_weights(model, lambda: forward(batch)[0])

    def _state(self, afresh: bool = False) -> PythonState:
        if afresh or self._snapshot is None:
            self._snapshot = PythonState(self.model, *self.other_roots)
        return self._snapshot

    def _still_hold(self, premises: Premises | None) -> bool:
        return premises is not None and premises.hold_in(self._state())

    def _spare(self, training: bool) -> tuple[nn.Module, Callable[[Any], Any]]:
        """A copy of the model, and its forward pass, which can be run without consequence."""
        spare = copy.copy(self)
        spare.model = copy_model(self.model)
        for name in self._idle:
            spare.model.get_parameter(name).requires_grad_(False)
        return spare.model, lambda batch: Predictor.forward(spare, batch, with_loss=training)

    def _find(self, table: Table, training: bool) -> Prefix | None:
        # Every candidate is tried on the same examples, so that equal keys can be seen to give equal features.
        if table.layout not in table.lasting:
            table.lasting[table.layout] = _trial_examples(table)
        examples = table.lasting[table.layout]
        try:
            model, forward = self._spare(training)
            batch = examples.take(torch.arange(_TRIAL_EXAMPLES), self.placement)
            prefix = find_prefix(
                model, forward, batch, self.other_roots, table.lasting.setdefault("answers", {}), bool(self._idle)
            )
            if prefix is not None and prefix.key not in table.lasting:
                among_others = self._compute(prefix, training, examples, torch.arange(len(examples)).flip(0))
                table.lasting[prefix.key] = [feature.flip(0)[:_TRIAL_EXAMPLES] for feature in among_others]
            if prefix is not None and not all(map(self._agree, prefix.sample, table.lasting[prefix.key])):
                raise Unsupported("what they give for an example depends on the rest of its batch")
        except Exception as error:
            self.reasons["unshared"] = f"its frozen layers were not shared: {error}"
            return None
        return prefix

    def _agree(self, first: Tensor, second: Tensor) -> bool:
        # On a GPU, convolutions round to fewer bits, in ways that depend on the batch size.
        tolerance = 1e-4 if self.placement.device.type == "cpu" and self.task.precision == "float32" else 1e-2
        return bool((first.double() - second.double()).norm() <= tolerance * first.double().norm())

    def _compute(self, prefix: Prefix, training: bool, table: Table, rows: Tensor) -> list[Tensor]:
        is_trial, placement = len(rows) <= _TRIAL_EXAMPLES + 2, self.placement
        if self.prefix_device is None or is_trial:
            model, forward = self._spare(training)
        else:
            placement = dataclasses.replace(placement, device=self.prefix_device)
            model, forward = self._spare_elsewhere(prefix, training, self.prefix_device)
        features = [
            torch.empty(len(rows), *value.shape[1:], dtype=value.dtype, device="cpu") for value in prefix.features
        ]
        places = dict(zip(prefix.features, features, strict=True))
        calls, start = iter(prefix.calls), 0

        def keeping(path: str, real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            call, result = next(calls), real(*args, **kwargs)
            for value, output in zip(call.outputs, tensors_of(result), strict=False):
                if value in places:
                    places[value][start : start + len(output)] = output
            if call is prefix.calls[-1]:
                raise _Enough
            return result

        linear = FastestLinear() if self._measure else contextlib.nullcontext()
        with torch.no_grad(), intercepting(frozen_modules(model), keeping), linear:
            for part in rows.split(min(_MOST_EXAMPLES_AT_ONCE, self.task.evaluation_batch_size)):
                calls = iter(prefix.calls)
                with contextlib.nullcontext() if is_trial else self._spare_cores(), contextlib.suppress(_Enough):
                    forward(table.take(part, placement))
                start += len(part)
        return features

    def _spare_elsewhere(self, prefix: Prefix, training: bool, device: torch.device) -> tuple[nn.Module, Any]:
        """The latest for each mode stays there, as data that is loaded needs it for every chunk."""
        key = prefix.key, [call.path for call in prefix.calls], device
        if self._elsewhere.get(training, (None,))[0] != key:
            model, forward = self._spare(training)
            self._elsewhere[training] = key, model.to(device), forward
        return self._elsewhere[training][1:]

    def _spare_cores(self) -> contextlib.AbstractContextManager[None]:
        """The surroundings in which features are computed."""
        return contextlib.nullcontext()
