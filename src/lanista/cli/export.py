"""What `lanista export` does and prints."""

import dataclasses
from pathlib import Path

from lanista.cli.loading import load_with_space
from lanista.cli.printing import listed, print_json, print_lines
from lanista.study.study import load

_LOADING = {
    "safetensors": "model.load_state_dict(safetensors.torch.load_file({!r}))",
    "pt2": "model = torch.export.load({!r}).module()",
    "onnx": "session = onnxruntime.InferenceSession({!r})",
}


def run_export(
    path: Path, space: str, out: Path, number: int | None, inputs: list[str], overwrite: bool, as_json: bool
) -> None:
    load(path).trial(number)  # so that these mistakes are reported before any of the user's code runs
    study = load_with_space(path, space)
    trial = study.trial(number)
    result = study.export(out, trial=trial.number, example=inputs or None, overwrite=overwrite)
    if as_json:
        facts = {"trial": trial.number, "choices": trial.choices, "metrics": trial.metrics}
        print_json(dataclasses.asdict(result) | {"path": str(result.path)} | facts)
        return
    lines = [f"Wrote trial {trial.number} ({listed(trial.metrics)}) to {result.path}"]
    if result.inputs:
        lines.append(f"Its inputs, in which ? marks a free size: {', '.join(result.inputs)}")
    else:
        lines.append(f"Build the model with the choices {trial.choices}")
    print_lines(*lines, *result.notes, f"To load it: {_LOADING[result.format].format(str(result.path))}")
