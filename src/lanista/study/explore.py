"""`explore`: a study that the user drives, by asking for candidates and telling their scores."""

import atexit
import contextlib
import functools
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from lanista.errors import LanistaError, StorageError, TrialError, UsageError, whole_number
from lanista.exploration.constraints import Constraints
from lanista.exploration.inheritance import InheritedWeights
from lanista.exploration.stoppers import Stopper
from lanista.exploration.strategy import Strategy
from lanista.fusion.backends import Backends
from lanista.runtime.devices import borrowed, resolve_device
from lanista.space.build import Builder
from lanista.study import arguments, candidates
from lanista.study.criteria import Criteria
from lanista.study.folder import PathLike, study_folder
from lanista.study.goal import Goal, Names
from lanista.study.ledger import Ledger
from lanista.study.objective import RunningTrial
from lanista.study.opening import opened
from lanista.study.problem import Outlook, Problem, Report, Ticket
from lanista.study.proposer import Proposer
from lanista.study.study import Study
from lanista.study.trial import Trial

_open: "dict[Path, Exploration]" = {}


class AskedTrial(RunningTrial):
    """A trial that waits for `tell`."""

    @functools.cached_property
    def candidate(self) -> Any:
        """What the space builds for it. If that is a module, `tell` keeps the weights that it has by then."""
        with borrowed(self.device):
            return candidates.starting(self._problem, self._ticket)

    def report(self, result: Any = None, /, **metrics: Any) -> bool:
        """Add an epoch to its history. Returns False if the stopper has ended the trial."""
        return self._goes_on(self._merged(result, metrics))

    def __repr__(self) -> str:
        return f"AskedTrial(number={self.number}, choices={self.choices})"


class Exploration(Study):
    """A study that is open for `ask` and `tell`. Each call is stored before it returns."""

    def __init__(self, path: Path, problem: Problem, strategy: Strategy, keep: float, overwrite: bool) -> None:
        super().__init__(path, problem.goal, problem.seed, problem.space)
        self._problem = problem
        # A notebook's cell is run again while its last result still holds the folder.
        if earlier := _open.get(path.resolve()):
            earlier.close()
        with contextlib.ExitStack() as stack:
            writer, decisions = stack.enter_context(opened(self, problem, overwrite, retries_failures=False))
            self._proposer = Proposer(problem, None, strategy, None, self.trials, decisions)
            self._ledger = Ledger(problem, self, writer, self._proposer, keep, None)
            stack.callback(self._end)
            self._asked = {ticket.number: self._handle(ticket) for ticket in iter(self._ledger.claim, None)}
            self._closing, _open[path.resolve()] = stack.pop_all(), self
        atexit.register(self.close)

    @property
    def pending(self) -> list[AskedTrial]:
        """The trials that were asked for and not told, in this process or an earlier one."""
        return list(self._asked.values())

    def ask(self, choices: Mapping[str, Any] | None = None) -> AskedTrial | None:
        """A new trial: the strategy's next, or one with these `choices`. None if the strategy has no more."""
        self._check_open()
        proposer, accepted = self._proposer, None
        with borrowed(self._problem.backends.device):
            proposer.is_ready()
            while choices is None and accepted is None and proposer.end_reason is None:
                accepted = proposer.consider_next(1)
                proposer.is_ready()
            if choices is not None and not (accepted := proposer.consider(choices)):
                raise UsageError(f"{choices} has been tried already, is invalid, or breaks a constraint.")
        if accepted is None:
            proposer.raise_if_all_ruled_out(proposer.end_reason)
            return None
        self._ledger.enqueue(*accepted)
        if (ticket := self._ledger.claim()) is None:
            assert accepted[1] is not None
            raise accepted[1].error  # its builder's, and the trial is stored as failed
        self._asked[ticket.number] = self._handle(ticket)
        return self._asked[ticket.number]

    def tell(self, trial: AskedTrial | Trial | int, result: Any = None, /, **metrics: Any) -> Trial:
        """End a trial with its score: a number, a dict, or metrics by keyword. An exception or a NaN fails it."""
        self._check_open()
        stored = self._stored(trial)
        number = stored.number
        if stored.state == "stopped":
            return stored
        if stored.has_ended:
            raise UsageError(f"Trial {number} has been told already: it is {stored.state}.")
        asked = self._asked[number]
        # One from before the study was opened again is still the one that was trained.
        trained = trial if isinstance(trial, AskedTrial) and "candidate" in vars(trial) else asked
        asked._history = list(stored.history)
        failure = result if isinstance(result, Exception) else None
        try:
            if failure is None:
                asked._leave(asked._completed(vars(trained).get("candidate"), asked._merged(result, metrics)))
        except TrialError as error:
            failure = error
        if failure is not None:
            # A UsageError would end a search, which here is the user's to decide.
            asked._leave(asked._news().failed(TrialError(failure) if isinstance(failure, UsageError) else failure))
        return stored

    def stop(self) -> None:
        self.close()

    def close(self) -> None:
        """Release the folder. Pending trials stay pending for the next `explore`."""
        self._closing.close()

    def __enter__(self) -> "Exploration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stored(self, trial: Any) -> Trial:
        number: Any = getattr(trial, "number", trial)
        if isinstance(number, numbers.Integral) and int(number) in range(len(self.trials)):
            stored = self.trials[int(number)]
            if repr(getattr(trial, "_ticket", stored).choices) == repr(stored.choices):
                return stored
        raise UsageError(f"tell takes a trial that this study's ask gave, or its number, not {trial!r}.")

    def _handle(self, ticket: Ticket) -> AskedTrial:
        return AskedTrial(ticket, self._problem, self._send)

    def _send(self, report: Report) -> Outlook:
        self._check_open()
        outlook = self._ledger.report(report)
        if isinstance(self._ledger.fatal, StorageError):
            with contextlib.suppress(StorageError):
                self.close()
            raise self._ledger.fatal
        if self.trials[report.number].has_ended:
            self._asked.pop(report.number, None)  # it holds a model
        return outlook

    def _end(self) -> None:
        _open.pop(self.path.resolve(), None)
        atexit.unregister(self.close)
        self._ledger.pause_all()
        self.stop_reason = self._proposer.end_reason or "it was closed"

    def _check_open(self) -> None:
        if self.stop_reason is not None:
            raise LanistaError(f"The study in {self.path} is closed. Call lanista.explore again to go on.")


def explore(
    space: Builder,
    *,
    maximize: Names = None,
    minimize: Names = None,
    strategy: Strategy | None = None,
    stopper: Stopper | None = None,
    weights: InheritedWeights | None = None,
    constraints: Constraints = None,
    example: Any = None,
    keep: int | Literal["all"] = 5,
    device: Any = None,
    path: PathLike | None = None,
    overwrite: bool = False,
    seed: int = 0,
) -> Exploration:
    """Open a study for `ask` and `tell`. The arguments are those of `search`, and the same call again resumes it."""
    goal = Goal.of(maximize, minimize)
    problem = Problem(
        arguments.checked_space(space),
        Exploration.tell,
        goal,
        whole_number("seed", seed, 0),
        "last",
        Backends(False, False, resolve_device(device)),
        Criteria.of(goal, maximize, constraints, example, None),
        arguments.checked_stopper(stopper),
        arguments.checked_weights(weights),
    )
    strategy, kept = arguments.checked_strategy(strategy), arguments.checked_keep(keep)
    return Exploration(study_folder(path), problem, strategy, kept, overwrite)
