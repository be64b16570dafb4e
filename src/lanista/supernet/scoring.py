"""Scoring many candidates with the supernet's weights, a batch at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from lanista.errors import Unsupported
from lanista.fusion.backends import Backends
from lanista.fusion.checking import compare
from lanista.runtime.seeding import seed_everything
from lanista.runtime.startup import importing
from lanista.runtime.threads import finish
from lanista.space.choose import Choose, FixedAnswers
from lanista.space.decisions import Choices
from lanista.supernet.calibration import calibrating, live_norms
from lanista.supernet.learner import refuse
from lanista.supernet.net import Supernet, is_about_layout
from lanista.supernet.prefixes import sharing_prefixes
from lanista.training.batches import Chunk, TableChunk
from lanista.training.feed import Feed
from lanista.training.learner import Predictor

if TYPE_CHECKING:
    from lanista.supernet.kernel_scoring import KernelScorer

Scored = tuple[Callable[[], nn.Module], dict[str, float]] | Exception
"""What gives a candidate's model, whose weights are the bank's own, and its metrics. Or what it raised."""
# Recording and checking every option is paid back after about this many candidates.
_BREAK_EVEN_CANDIDATES = 32
_BYTES_PER_WEIGHT = 1024


class Scorer:
    def __init__(self, net: Supernet, feed: Feed, batch_size: int, calibration: int, backends: Backends) -> None:
        self._net, self._feed, self._backends = net, feed, backends
        self._batch_size, self._calibration = batch_size, calibration
        self._output_bytes = 0
        self._kernels: KernelScorer | None = None
        self.reason: str | None = None
        """Why it runs in PyTorch."""
        self.untrained: Choices | None = None
        """A candidate with weights that training never met."""

    def compile(self, candidates: float, cores: int) -> None:
        """Use the kernels, if they can take the supernet and are worth it for so many."""
        net, fuse = self._net, self._backends.fuse
        if not (fuse and net.suits_kernels and self._feed.task.step is None):
            self.reason = (
                "kernels score only a Task's loss, on a CPU, in a space of layers and inputs" if fuse else "fuse=False"
            )
        elif candidates < _BREAK_EVEN_CANDIDATES and fuse != "always":
            self.reason = "compiling would not pay for so few trials"
        else:
            self._kernels, self.reason = net.try_kernels(functools.partial(self._checked_kernels, cores))

    @torch.no_grad()
    def _checked_kernels(self, cores: int) -> "KernelScorer":
        with importing():
            from lanista.supernet.kernel_scoring import KernelScorer
            from lanista.supernet.recording import covering_paths

        assert self._net.whole is not None
        sample, paths = next(_single_batches(self._feed.validation())), covering_paths(self._net)
        predictor = self._predictor(self._net.whole.model)
        kernels = KernelScorer(self._net, predictor, self._calibration_batches, sample, cores)
        few = self._calibration_batches[:1]
        for path, (found,) in zip(paths, kernels.outputs(paths, few, [sample])[0], strict=True):
            with calibrating(live_norms(self._net.activate(path))) as expect:
                for batch in few:
                    expect(batch.size(0))
                    predictor.forward(batch.batch(0, predictor.placement), with_loss=False)
            expected = predictor.forward(sample.batch(0, predictor.placement), with_loss=False)[1]
            compare("outputs", zip(*map(pytree.tree_leaves, (found, expected)), strict=True))
        return kernels

    def _predictor(self, model: nn.Module) -> Predictor:
        return Predictor(model, self._feed.task, Choose(refuse), self._net.seed, self._net.bank.device)

    @property
    def bytes_each(self) -> int:
        """The most that a candidate holds while it is scored: its modules, and any weights that are not views."""
        bank = self._net.bank
        copies = 0 if self._net.whole is not None else sum(weight.nbytes for weight in bank.parameters())
        return 1 + copies + _BYTES_PER_WEIGHT * len(bank.entries) + self._output_bytes

    @functools.cached_property
    def _calibration_batches(self) -> list[Chunk]:
        """The same for every candidate."""
        batches, count = [], 0
        for batch in _single_batches(self._feed.train.chunks(self._batch_size)):
            if count >= self._calibration:
                break
            if batch.size(0) > 1:
                batches.append(batch)
                count += batch.size(0)
        return batches

    def score(self, cohort: Sequence[Choices]) -> list[Scored]:
        with torch.no_grad():
            try:
                if self._kernels is not None:
                    return self._score_by_kernels(self._kernels, cohort)
            except Unsupported as refusal:
                self._kernels, self.reason = None, str(refusal)
            results = self._score(cohort)
            if self._net.bank.is_channels_last and any(
                isinstance(one, Exception) and is_about_layout(one) for one in results
            ):
                self._net.bank.lay_out(is_channels_last=False)
                return self._score(cohort)
        return results

    def _score_by_kernels(self, kernels: "KernelScorer", cohort: Sequence[Choices]) -> list[Scored]:
        net, targets = self._net, []
        assert net.whole is not None
        predictor, owners = self._predictor(net.whole.model), {role: one for one, role in net.whole.roles.items()}

        def chunks() -> Iterator[Any]:
            for chunk in self._feed.validation():
                yield chunk
                targets.append((chunk.targets(0, chunk.steps, predictor.placement), chunk.rows.numel()))  # type: ignore[union-attr]

        def model_of(choices: Choices, statistics: torch.Tensor) -> nn.Module:
            candidate = net.plain(FixedAnswers(choices))
            kernels.give(statistics, {owners.get(role): one for one, role in candidate.roles.items()})
            return candidate.model

        paths = [net.path(FixedAnswers(choices)) for choices in cohort]
        results: list[Scored] = []
        for choices, outputs, statistics in zip(
            cohort, *kernels.outputs(paths, self._calibration_batches, chunks()), strict=True
        ):
            try:
                for part, (wanted, count) in zip(outputs, targets, strict=True):
                    predictor.add_outputs(part, wanted, count)
                self._note_size(predictor)
                results.append((functools.partial(model_of, choices, statistics), predictor.scores()))
            except Exception as error:
                results.append(error)
        return results

    def _note_size(self, predictor: Predictor) -> None:
        kept = pytree.tree_leaves([vars(one) for one in predictor._predictions])
        self._output_bytes = sum(one.nbytes for one in kept if torch.is_tensor(one))

    def _score(self, cohort: Sequence[Choices]) -> list[Scored]:
        net = self._net
        results: dict[int, Scored] = {}
        candidates: dict[int, Any] = {}

        def each(indices: Any, action: Callable[[int], Any]) -> None:
            for index in indices:
                try:
                    if index not in results:
                        action(index)
                except Exception as error:
                    results[index] = error

        def build(index: int) -> None:
            with torch.enable_grad():
                candidates[index] = net.plain(FixedAnswers(cohort[index]))
            if candidates[index].is_news:
                self.untrained = cohort[index]

        each(range(len(cohort)), build)
        order = list(candidates)
        predictors = {index: self._predictor(net.activate(one)) for index, one in candidates.items()}
        if self._backends.fuse:
            order = [order[place] for place in sharing_prefixes(list(candidates.values()))]
        norms = {index: live_norms(predictors[index].model) for index in order}
        with contextlib.ExitStack() as stack:
            expects = {index: stack.enter_context(calibrating(norms[index])) for index in order if norms[index]}

            def calibrate(batch: Chunk, index: int) -> None:
                seed_everything(net.seed)
                expects[index](batch.size(0))
                predictors[index].forward(batch.batch(0, predictors[index].placement), with_loss=False)

            for batch in self._calibration_batches if expects else ():
                each(expects, functools.partial(calibrate, batch))
        for batch in _single_batches(self._feed.validation()):
            each(order, lambda index, batch=batch: finish(predictors[index].predict(batch)))  # type: ignore[misc]
        for index in order[:1]:
            self._note_size(predictors[index])
        each(
            order, lambda index: results.update({index: (lambda: predictors[index].model, predictors[index].scores())})
        )
        return [results[index] for index in range(len(cohort))]


def _single_batches(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    for chunk in chunks:
        if isinstance(chunk, TableChunk):
            yield from (TableChunk(chunk.table, rows) for rows in chunk.rows.split(1))
        else:
            yield chunk
