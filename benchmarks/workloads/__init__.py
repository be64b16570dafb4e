"""The searches that are timed, in plain PyTorch as a user would write them."""

from importlib import import_module


def _workload(module, name):
    # Each imports only its own libraries, so that no side is timed with another's already loaded.
    return lambda data: getattr(import_module(f"benchmarks.workloads.{module}"), name)(data)


WORKLOADS = {
    "small-mlp": _workload("tabular", "small_mlp"),
    "wide-mlp": _workload("tabular", "wide_mlp"),
    "mobile-cnn": _workload("vision", "mobile_cnn"),
    "frozen-text": _workload("frozen_text", "frozen_text"),
    "adapters": _workload("vision", "adapters"),
    "char-transformer": _workload("characters", "char_transformer"),
    "resnets": _workload("vision", "resnets"),
    "branching": _workload("tabular", "branching"),
    "branching-item": _workload("tabular", "branching_item"),
    "gated-tables": _workload("assorted", "gated_tables"),
    "intents": _workload("assorted", "intents"),
    "mixers": _workload("assorted", "mixers"),
    "mnasnet": _workload("published", "mnasnet"),
    "nasnet": _workload("published", "nasnet"),
    "amoebanet": _workload("published", "amoebanet"),
}
