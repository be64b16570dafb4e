"""Exploratory training for PyTorch. The names listed here are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lanista import graphs, parallel, placement, planning, report, strategies, zoo
    from lanista.errors import Invalid, LanistaError, MutationError, StorageError, TrialError, UsageError, WorkerError
    from lanista.mutation.editing import ModelGraph
    from lanista.mutation.mutator import Evolving, Mutator
    from lanista.mutation.space import Space
    from lanista.mutation.standard import InputMutator, InsertingMutator, OperatorMutator, WidthMutator
    from lanista.mutation.targets import Chain
    from lanista.space.choose import Choose
    from lanista.study.explore import explore
    from lanista.study.placing import place
    from lanista.study.preflight import preflight
    from lanista.study.search import search
    from lanista.study.single import evaluate, train
    from lanista.study.splitting import measure, plan, profile
    from lanista.study.study import Study, load
    from lanista.study.trial import Trial
    from lanista.training.task import Task

__version__ = "0.1.0"
__all__ = [
    "Chain",
    "Choose",
    "Evolving",
    "InputMutator",
    "InsertingMutator",
    "Invalid",
    "LanistaError",
    "ModelGraph",
    "MutationError",
    "Mutator",
    "OperatorMutator",
    "Space",
    "StorageError",
    "Study",
    "Task",
    "Trial",
    "TrialError",
    "UsageError",
    "WidthMutator",
    "WorkerError",
    "evaluate",
    "explore",
    "graphs",
    "load",
    "measure",
    "parallel",
    "place",
    "placement",
    "plan",
    "planning",
    "preflight",
    "profile",
    "report",
    "search",
    "strategies",
    "train",
    "zoo",
]

# Names load on first use, so that reading a study never pays for importing torch.
_HOMES = {
    "Chain": "mutation.targets",
    "Choose": "space.choose",
    "Evolving": "mutation.mutator",
    "InputMutator": "mutation.standard",
    "InsertingMutator": "mutation.standard",
    "Invalid": "errors",
    "LanistaError": "errors",
    "ModelGraph": "mutation.editing",
    "MutationError": "errors",
    "Mutator": "mutation.mutator",
    "OperatorMutator": "mutation.standard",
    "Space": "mutation.space",
    "Study": "study.study",
    "StorageError": "errors",
    "Task": "training.task",
    "Trial": "study.trial",
    "TrialError": "errors",
    "UsageError": "errors",
    "WidthMutator": "mutation.standard",
    "WorkerError": "errors",
    "evaluate": "study.single",
    "explore": "study.explore",
    "load": "study.study",
    "place": "study.placing",
    "measure": "study.splitting",
    "plan": "study.splitting",
    "preflight": "study.preflight",
    "profile": "study.splitting",
    "search": "study.search",
    "train": "study.single",
}


def __getattr__(name: str) -> Any:
    if name in ("graphs", "parallel", "placement", "planning", "report", "strategies", "zoo"):
        return import_module(f"lanista.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'lanista' has no attribute {name!r}")
    from lanista.runtime.startup import importing

    with importing():
        globals()[name] = getattr(import_module(f"lanista.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
