"""Taking one model through its epochs, with checkpoints. On several ranks, the first reads and writes them."""

import contextlib
import functools
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from lanista.graph.bytecode import is_library_module
from lanista.parallel.rank_learner import RankLearner
from lanista.runtime.collectives.group import Group
from lanista.runtime.threads import finish
from lanista.study.fingerprint import Fingerprint, refusal, task_parts
from lanista.study.folder import write_whole, writing_to
from lanista.training import saving, tensor_files
from lanista.training.feed import Feed
from lanista.training.learner import Learner
from lanista.training.loop import fit


def _architecture(module: nn.Module) -> Any:
    """What training leaves as it is. The description of a user's own layer might show a trained value."""
    shapes = [weight.shape for weight in module.parameters(recurse=False) if not nn.parameter.is_lazy(weight)]
    return type(module), shapes, is_library_module(type(module).__module__) and module.extra_repr()


class _Alone:
    """The checkpoints of a learner that is no rank."""

    def __init__(self, learner: Learner) -> None:
        self.checkpoint = functools.partial(saving.learner_state, learner)
        self.resume: Any = functools.partial(saving.load_learner_state, learner)


class Run:
    """The one member of a cohort."""

    def __init__(self, learner: Learner, group: Group, method: Any = None, deadline: float = math.inf) -> None:
        """After `deadline`, by the wall clock, it stops at the end of an epoch."""
        self._deadline = deadline
        self.learner, self._group, self._method = learner, group, method
        self._keeper = learner if isinstance(learner, RankLearner) else _Alone(learner)
        self._file: Path | None = None
        self._checkpoints = saving.Checkpointer()
        self._drifting: list[str] = []

    def finish(self, feed: Feed, file: Path | None, choices: Mapping[str, Any]) -> Learner:
        learner, group, self._file = self.learner, self._group, file
        with contextlib.ExitStack() as stack:
            stack.enter_context(feed.reading())
            if file is not None:
                if group.rank == 0:
                    stack.enter_context(writing_to(file.parent))
                state = self._earlier_state(file, choices) if group.rank == 0 else None
                if group.broadcast_object(state is not None):
                    self._keeper.resume(state)
                del state
            if not learner.finished:
                finish(fit([self], feed))
        return learner

    def epoch_ended(self) -> bool:
        learner, group = self.learner, self._group
        is_over, is_due = group.broadcast_object(
            (learner.finished or time.time() > self._deadline, self._checkpoints.is_due)
        )
        if self._file is not None and (is_over or is_due):
            self._checkpoints.take(functools.partial(self._save, self._file))
        return not is_over

    def failed(self, error: Exception) -> None:
        raise error

    def _save(self, file: Path) -> None:
        state = self._keeper.checkpoint()
        if self._group.rank == 0:
            write_whole(file, functools.partial(tensor_files.write, state | self._identity()))

    def _earlier_state(self, file: Path, choices: Mapping[str, Any]) -> dict[str, Any] | None:
        learner = self.learner
        layers = [(name, _architecture(module)) for name, module in learner.model.named_modules()]
        settings = {"model": layers, "seed": learner.seed, "choices": sorted(choices.items())}
        method = {} if self._method is None else {"parallel": self._method}
        self._fingerprint = Fingerprint(task_parts(learner.task) | settings | method)
        if not file.exists():
            return None
        state = tensor_files.unpack(file)
        self._drifting = state["drifting"]
        if changes := self._fingerprint.changes(state["fingerprint"], self._drifting):
            raise refusal(file.parent, changes, f"Undo the change, use another path, or delete {file}.")
        return state

    def _identity(self) -> dict[str, Any]:
        drifting = sorted({*self._drifting, *self._fingerprint.drifted()})
        return {"fingerprint": self._fingerprint.digests, "drifting": drifting}
