"""Exporting a trial's model."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from lanista.errors import UsageError
from lanista.exporting.files import Export, export, format_of
from lanista.exporting.inputs import Input
from lanista.study import store
from lanista.study.folder import PathLike, absolute
from lanista.training.saving import model_state


def export_trial(folder: Path, model: Any, untrained: Any, out: PathLike, example: Any, overwrite: bool) -> Export:
    """`untrained` builds the same candidate afresh."""
    file = absolute(out)
    if file.parent.resolve() == folder.resolve() and store.is_own_file(file.name):
        raise UsageError(f"{file.name} is the name of one of the study's own files. Choose another.")
    if example is None and isinstance(model, nn.Module) and format_of(file) != "safetensors":
        example = stored_inputs(folder, model) or None
    result = export(model, file, example, overwrite=overwrite)
    if result.format == "safetensors" and (changed := _changed_outside_the_state_dict(model, untrained())):
        result.notes.append(
            f"Training changed {', '.join(changed[:5])}, which a state dict leaves out, so these weights alone may "
            "not reproduce the score. A .pt2 file holds everything."
        )
    return result


def stored_inputs(folder: Path, model: nn.Module) -> list[Input]:
    contents = store.read(folder)
    inputs = [Input(**fields) for fields in (contents.facts.get("inputs", ()) if contents else ())]
    # Training converts data to the type of the weights.
    dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    for one in inputs if dtype in (torch.float32, torch.float64) else ():
        one.dtype = str(dtype).removeprefix("torch.") if "float" in one.dtype else one.dtype
    return inputs


def _changed_outside_the_state_dict(model: nn.Module, untrained: nn.Module) -> list[str]:
    built, changed = model_state(untrained)["modules"], []
    for path, module in model_state(model)["modules"].items():
        is_lazy = built[path]["class"] != module["class"] or built[path]["class"].startswith("Lazy")
        for name, value in () if is_lazy else module["attributes"].items():
            start = built[path]["attributes"].get(name)
            are_tensors = isinstance(value, torch.Tensor) and isinstance(start, torch.Tensor)
            if not (value.equal(start) if are_tensors else type(value) is type(start) and value == start):
                changed.append(f"{path}.{name}".lstrip("."))
    return changed
