"""ONNX, through PyTorch's exporter. ONNX Runtime runs the file to check it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lanista.errors import from_extra
from lanista.graph.examples import Call


def require_onnx() -> None:
    # ONNX Runtime reports to its makers unless it is told not to before it loads.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for module in ("onnx", "onnxscript", "onnxruntime"):
        from_extra(module, "onnx", "Exporting to ONNX")


def write_onnx(program: Any, example: Call, file: Path) -> Callable[[Call], Any]:
    import onnxruntime

    structure = program.call_spec.out_spec
    outputs = torch.utils._pytree.tree_unflatten(range(structure.num_leaves), structure)
    is_named = isinstance(outputs, dict) and all(isinstance(part, int) for part in outputs.values())
    names = list(map(str, outputs)) if is_named else ["output"] if isinstance(outputs, int) else None
    converted = torch.onnx.export(program, output_names=names, dynamo=True, verbose=False)
    assert converted is not None
    # As one file, which fails above 2 GB. PyTorch's own `save` would put the weights in a second.
    file.write_bytes(converted.model_proto.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])

    def run(call: Call) -> list[torch.Tensor]:
        pairs = zip(session.get_inputs(), call.tensors, strict=True)
        arrays = {port.name: call.kwargs.get(port.name, tensor).cpu().numpy() for port, tensor in pairs}
        return list(map(torch.as_tensor, session.run(None, arrays)))

    return run
