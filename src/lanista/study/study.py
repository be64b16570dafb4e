"""`Study`: the result of a search, live or loaded from its folder."""

import collections
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lanista.errors import LanistaError, UsageError, whole_number
from lanista.study import store, tables
from lanista.study.folder import PathLike, absolute
from lanista.study.goal import Goal
from lanista.study.trial import Trial

if TYPE_CHECKING:
    from lanista.exporting.files import Export


class Study:
    """See docs/studies.md."""

    def __init__(self, path: Path, goal: Goal, seed: int, space: Callable[..., Any] | None) -> None:
        self.path, self.goal, self.seed = path, goal, seed
        self.trials: list[Trial] = []
        self.stop_reason: str | None = None
        self.notes: list[str] = []
        self.one_shot: dict[str, Any] = {}
        """What a search with shared weights adds: "history", "chances" and "trust"."""
        self._space, self._restorer = space, self._restore  # one bound method for all trials

    @property
    def retrained(self) -> "Study":
        """The candidates of a search with shared weights that were then trained alone."""
        if not (self.one_shot and (store.stand_alone_folder(self.path) / store.DATABASE).exists()):
            raise LanistaError(
                "No candidate has been retrained. Search with weights=SharedWeights(retrain=3), say, and with few "
                "enough trials that any timeout leaves time for it."
            )
        return load(store.stand_alone_folder(self.path), self._space)

    @property
    def ranked(self) -> list[Trial]:
        """The trials that are complete and meet the constraints, best first."""
        return self.goal.ranked(self.trials)

    @property
    def best(self) -> Trial:
        ranked = self.goal.ranked(self.trials, 1)
        if not ranked and (broken := [trial for trial in self.trials if trial.state == "complete"]):
            nearest = min(broken, key=self.goal.standing)
            raise LanistaError(
                f"No complete trial meets the constraints. The nearest is trial {nearest.number}, with "
                f"{nearest.metrics}. Raise trials to go on, or loosen them on a new path."
            )
        if not ranked:
            raise LanistaError(f"No trial is complete yet ({self.summary}). Run the search again to go on.")
        return ranked[0]

    @property
    def pareto(self) -> list[Trial]:
        return self.goal.pareto(self.trials)

    @property
    def has_space(self) -> bool:
        return self._space is not None

    @property
    def summary(self) -> str:
        states = collections.Counter(trial.state for trial in self.trials)
        return ", ".join(f"{count} {state}" for state, count in states.most_common()) or "no trials"

    @property
    def ending(self) -> str:
        return f"It ended because {self.stop_reason}." if self.stop_reason else "It is running, or was killed."

    def trial(self, number: int | None) -> Trial:
        """The trial of this number, or else the best."""
        if number is not None and whole_number("trial", number, 0) >= len(self.trials):
            raise UsageError(f"There is no trial {number}: the study has {len(self.trials)}, numbered from 0.")
        return self.best if number is None else self.trials[number]

    def export(
        self, path: PathLike, *, trial: int | None = None, example: Any = None, overwrite: bool = False
    ) -> "Export":
        """Write the best model, or another trial's, as .safetensors, .pt2 or .onnx. See docs/export.md."""
        from lanista.study.export import export_trial

        chosen = self.trial(trial)
        return export_trial(self.path, chosen.model(), lambda: self._build(chosen), path, example, overwrite)

    def to_dataframe(self) -> Any:
        """A pandas row for each trial. See docs/reports.md."""
        return tables.as_dataframe(self.trials, self.goal)

    def to_optuna(self, storage: Any = None, name: str | None = None) -> Any:
        """A copy as an `optuna.Study`, in memory or in a storage such as "sqlite:///copy.db"."""
        from lanista.study.optuna_copy import copy_to_optuna

        return copy_to_optuna(self.path, self.trials, self.goal, storage, name)

    def stop(self) -> None:
        """From a callback: start no more trials."""
        self.stop_reason = self.stop_reason or "a callback stopped it"

    def add(self, trial: Trial) -> None:
        trial._restore = self._restorer
        self.trials.append(trial)

    def _build(self, trial: Trial) -> Any:
        if self._space is None:
            raise UsageError("Building a model needs its space: use lanista.load(path, space).")
        from lanista.runtime.seeding import private_generators
        from lanista.space.build import build

        with private_generators():
            return build(self._space, trial.choices, self.seed)

    def _restore(self, trial: Trial) -> Any:
        from torch import nn

        from lanista.study.candidates import borrow, load_weights
        from lanista.study.given_choices import remember_choices

        model = self._build(trial)
        if not isinstance(model, nn.Module):
            return model
        original = trial if trial.duplicate_of is None else self.trials[trial.duplicate_of]
        file = store.weights_file(self.path, original.number)
        if not (trial.has_weights and file.is_file()):
            raise LanistaError(
                f"The weights of trial {trial.number} were not kept, or {file} was removed. A search keeps the "
                "best few: pass keep='all' to keep every one."
            )
        if trial.borrowed is None:
            load_weights(model, file)
        else:
            borrow(model.cpu(), self._restore(original), trial.borrowed)
        remember_choices(model, trial.choices)
        return model.eval()

    def _repr_html_(self) -> str:
        return tables.leaderboard_html(f"{self.path}, to {self.goal}: {self.summary}.", self.ranked, self.goal)

    def __repr__(self) -> str:
        ranked = self.ranked
        return f"Study({str(self.path)!r}, {self.summary}{f', best {ranked[0].metrics}' if ranked else ''})"


def load(path: PathLike, space: Callable[..., Any] | None = None) -> Study:
    """Open a study without running it or any code from it. `Trial.model()` needs the `space`."""
    folder = absolute(path)
    folder = folder.parent if folder.name == store.DATABASE else folder
    contents = store.read(folder)
    if contents is None:
        raise UsageError(f"There is no study in {folder}. Give the folder that was passed to search as path.")
    facts = contents.facts
    study = Study(folder, Goal.of(facts["maximize"], facts["minimize"]), facts["seed"], space)
    study.stop_reason, study.notes = facts["stop_reason"], facts["notes"]
    study.one_shot = facts.get("one_shot", {})
    for trial in contents.trials:
        study.add(trial)
    if space is not None:
        from lanista.study.fingerprint import Fingerprint

        changes = Fingerprint({"space builder": space}).changes(facts["fingerprint"], facts["drifting"])
        if edits := [name for name in changes if name.startswith("space")]:
            warnings.warn(f"This is not quite the space that was searched: {', '.join(edits)} changed.", stacklevel=2)
    return study
