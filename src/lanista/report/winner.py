"""The winner's graph: the one part of a report that needs PyTorch and runs the user's code."""

from typing import Any

from torch import nn

from lanista.errors import UsageError
from lanista.exporting.inputs import described
from lanista.inspection.drawing import as_svg
from lanista.inspection.trace import trace
from lanista.study.export import stored_inputs
from lanista.study.study import Study
from lanista.study.trial import Trial


def winner_as_svg(study: Study, best: Trial, example: Any) -> bytes:
    model = best.model()
    if not isinstance(model, nn.Module):
        raise UsageError(f"The space builds a {type(model).__name__}, not a module.")
    if example is None and not (example := stored_inputs(study.path, model)):
        raise UsageError("The study does not know the model's inputs. Give --input, such as 1x3x32x32, or example.")
    return as_svg(trace(model, described(example)[0]).graph)
