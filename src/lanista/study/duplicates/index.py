"""Finding the earlier trial, if any, that a new one would only repeat.

Each test is made only of candidates that agree in those before it:

1. the optimizer's settings, the batch size and the clipping, which cost nothing to read;
2. the untrained model's outputs for two examples;
3. a proof: the model, optimizer and scheduler are equal throughout, or they record the same `computation`.

A search for distinct architectures skips the second, as their initial weights may differ.
"""

import collections
import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator

import torch
from torch.utils import _pytree as pytree
from torch.utils.data import default_collate

from lanista.errors import Unsupported
from lanista.graph.reachable import PythonState
from lanista.runtime.devices import CPU
from lanista.runtime.seeding import seed_everything
from lanista.space.build import build
from lanista.space.choose import Choose
from lanista.study.duplicates.computation import computation, settings_of
from lanista.study.duplicates.hashing import Hasher
from lanista.study.problem import Problem
from lanista.study.trial import Trial
from lanista.training.batches import Chunk, LooseChunk, Table, TableChunk, as_batch
from lanista.training.feed import Feed, Reader
from lanista.training.learner import Learner
from lanista.training.sources import Examples, Picks


class Duplicates:
    def __init__(self, problem: Problem, feed: Feed, trials: list[Trial]) -> None:
        self._problem, self._feed, self._hasher = problem, feed, Hasher()
        self._unexamined: dict[tuple[str, ...], list[Trial]] = collections.defaultdict(list)
        """By signature so far. A key with no trials left still shows that it has been seen."""
        self._proofs: dict[str, tuple[Trial, list[str] | None]] = {}
        self.is_safe: Callable[[Trial, int | None], bool] = lambda trial, batch_size: True
        """Whether this process would survive `exercise`."""
        self._example = functools.cache(lambda reader: reader.source.dataset[0])
        for trial in trials:
            # Without a stopper, a stopped trial says too little about its like.
            if trial.signature and trial.duplicate_of is None and (problem.stopper or trial.state != "stopped"):
                self._unexamined[tuple(trial.signature[:1])].append(trial)

    def check(self, trial: Trial, rehearsed: Learner) -> None:
        """Mark `trial` if it is a duplicate, and otherwise remember it."""
        groups = list(map(settings_of, rehearsed.optimizer.param_groups))
        sizes = [value for name, value in trial.measures.items() if name != "latency"]
        settings = groups, rehearsed.batch_size, rehearsed.clip_norm, rehearsed.clip_value, sizes
        trial.signature = [hashlib.sha256(repr(settings).encode()).hexdigest()[:16]]
        if (earlier := self._earlier(trial)) is None:
            return
        for other in (*earlier, trial):
            other.signature[1:] = other.signature[1:] or [self._outputs(other)]
        for other in earlier:
            self._unexamined[tuple(other.signature)].append(other)
        if (earlier := self._earlier(trial)) is None:
            return
        for other in (*earlier, trial):
            for proof, names in self._prove(other, rehearsed.batch_size):
                original, its_names = self._proofs.setdefault(trial.signature[0] + proof, (other, names))
                if other is trial and original is not trial and self._are_apart(trial, original):
                    trial.duplicate_of = original.number
                    trial.borrowed = None if names is None else dict(zip(names, its_names or (), strict=True))
                    self._proofs = {key: found for key, found in self._proofs.items() if found[0] is not trial}
                    return

    def exercise(self, trial: Trial, batch_size: int | None) -> None:
        """Run the user's code as the second test does, or given a batch size, as the third."""
        self._outputs(trial) if batch_size is None else list(self._prove(trial, batch_size))

    def _earlier(self, trial: Trial) -> list[Trial] | None:
        """None if its signature is new. Else those with that signature that have yet to take the next test."""
        key = tuple(trial.signature)
        earlier = self._unexamined.get(key)
        self._unexamined[key] = [trial] if earlier is None else []
        return earlier

    def _are_apart(self, trial: Trial, original: Trial) -> bool:
        """False if building one changes what the other reads, as when a builder leaves its choices in a global."""
        learner = self._learner(trial)
        roots = learner.model, learner.loss_function, learner.task.step, getattr(learner.scheduler, "__dict__", None)
        before = PythonState(*roots)
        self._learner(original)
        return before.difference(PythonState(*roots)) is None

    def _learner(self, trial: Trial) -> Learner:
        problem = self._problem
        model = build(problem.space, trial.choices, problem.seed, rehearsed=trial.state == "pending")
        return Learner(model, self._feed.task, Choose.fixed(trial.choices), problem.seed, CPU)

    def _outputs(self, trial: Trial) -> str:
        """Empty if they cannot be had, which leaves it to the proof."""
        if self._problem.duplicates == "architecture" or not self.is_safe(trial, None):
            return ""
        threads = torch.get_num_threads()
        try:
            assert self._feed.valid is not None
            chunk, learner = self._batch(self._feed.valid, 2), self._learner(trial)
            learner.model.eval()
            seed_everything(0)
            torch.set_num_threads(1)
            with torch.no_grad():
                results = learner.forward(chunk.batch(0, learner.placement), with_loss=False)[:2]
            tensors = (part for part in pytree.tree_leaves(results) if isinstance(part, torch.Tensor))
            return hashlib.sha256(repr([part.flatten()[:256].tolist() for part in tensors]).encode()).hexdigest()[:16]
        except Exception:
            return ""
        finally:
            torch.set_num_threads(threads)

    def _prove(self, trial: Trial, batch_size: int) -> Iterator[tuple[str, list[str] | None]]:
        """Digests that only candidates which train alike can share. Whatever goes wrong, it is simply trained."""
        if not self.is_safe(trial, batch_size):
            return
        learner, is_loose = None, self._problem.duplicates == "architecture"
        with contextlib.suppress(Exception):
            learner = self._learner(trial)
            # A step function may ask for any choice at any time.
            if self._feed.task.step is None and not is_loose:
                yield self._hasher.digest((learner.model, learner.optimizer, learner.scheduler)), None
        # An unused layer may still take time.
        if learner is not None and "latency" not in trial.measures:
            with contextlib.suppress(Exception):
                description, names = computation(learner, self._every_batch(batch_size), is_loose)
                yield self._hasher.digest(description, without=learner.optimizer), names

    def _every_batch(self, batch_size: int) -> list[tuple[bool, Chunk]]:
        feed = self._feed
        assert feed.valid is not None
        sides = (True, feed.train, batch_size), (False, feed.valid, feed.task.evaluation_batch_size)
        return [(mode, self._batch(reader, size)) for mode, reader, full in sides for size in self._sizes(reader, full)]

    def _sizes(self, reader: Reader, full: int) -> list[int]:
        """Of all the batches that it will ever give."""
        source = reader.source
        if isinstance(source, Table) or (isinstance(source, Examples) and full > 1):
            is_dropped = reader is self._feed.train and self._feed.task.drop_last
            return sorted({min(full, len(source)), 0 if is_dropped else len(source) % full} - {0})
        sampler = getattr(source.iterable, "batch_sampler", None) if isinstance(source, Picks) else None
        if type(sampler) is not torch.utils.data.BatchSampler:
            raise Unsupported("its batches may have any shape")
        count, full = len(sampler.sampler), sampler.batch_size  # type: ignore[arg-type]
        return sorted({min(full, count), 0 if sampler.drop_last else count % full} - {0})

    def _batch(self, reader: Reader, size: int) -> Chunk:
        """Had without a pass over the data, which a cohort may be in the middle of."""
        source = reader.source
        if isinstance(source, Examples):
            return LooseChunk(as_batch(default_collate([self._example(reader)] * size)))
        if not isinstance(source, Table | Picks):
            raise Unsupported("its batches can only be read in order")
        table = source if isinstance(source, Table) else source.table
        return TableChunk(table, (torch.arange(size) % len(table))[None])
