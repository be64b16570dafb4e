"""A study's tensor files, and whose weights are worth keeping. The ledger calls it, under its lock."""

from collections.abc import Callable
from pathlib import Path

from lanista.study import store
from lanista.study.folder import write_whole
from lanista.study.study import Study
from lanista.study.trial import Trial
from lanista.training.tensor_files import Packed, files_needed


class Vault:
    def __init__(self, study: Study, writer: store.Store, keep: float, is_needed: Callable[[Trial], bool]) -> None:
        """`is_needed` says whether a trial's weights must stay however it ranks."""
        self._study, self._store, self._keep, self._is_needed = study, writer, keep, is_needed
        self._kept = [trial for trial in study.trials if trial.has_weights and trial.duplicate_of is None]
        writer.remove_unused_files(study.trials)
        self._frozen_files = set(study.path.glob(f"frozen-{'[0-9a-f]' * 32}.safetensors"))
        self.remove([])

    def offer(self, trial: Trial, outcome: Trial, weights: Packed) -> list[Trial]:
        """Keep the weights of `trial`, which ends like `outcome`, if they are worth it. Returns whom they displace."""
        worth_keeping = None if len(self._kept) < self._keep else self._worth_keeping([*self._kept, outcome])
        if worth_keeping is not None and outcome not in worth_keeping:
            return []
        self.write(store.weights_file(self._study.path, trial.number), weights)
        dropped = [] if worth_keeping is None else self._drop_all_but(worth_keeping)
        self._kept.append(trial)
        trial.has_weights = True
        return dropped

    def surplus(self) -> list[Trial]:
        """The trials whose weights are no longer needed."""
        return self._drop_all_but(self._worth_keeping(self._kept))

    def write(self, file: Path, packed: Packed) -> None:
        for name in packed.frozen:
            if self._study.path / name not in self._frozen_files:
                write_whole(self._study.path / name, packed.frozen_file(name))
                self._frozen_files.add(self._study.path / name)
        write_whole(file, packed.data)

    def remove(self, dropped: list[Trial]) -> None:
        """Once their rows are saved: remove these trials' weights, and the frozen ones that nothing now needs."""
        for trial in dropped:
            store.weights_file(self._study.path, trial.number).unlink(missing_ok=True)
        unneeded = set(self._frozen_files)
        for file in self._store.tensor_files() if unneeded else ():
            with file.open("rb") as opened:
                unneeded -= {self._study.path / name for name in files_needed(opened)}
            if not unneeded:
                break
        self._frozen_files -= unneeded
        for file in unneeded:
            file.unlink(missing_ok=True)

    def _worth_keeping(self, trials: list[Trial]) -> set[Trial]:
        if len(trials) <= self._keep:
            return set(trials)
        goal = self._study.goal
        best = sorted(trials, key=goal.standing)[: int(self._keep)]
        return {*best, *(goal.pareto(trials) if len(goal.names) > 1 else ()), *filter(self._is_needed, trials)}

    def _drop_all_but(self, worth_keeping: set[Trial]) -> list[Trial]:
        dropped = [trial for trial in self._kept if trial not in worth_keeping]
        self._kept = [trial for trial in self._kept if trial in worth_keeping]
        return dropped
