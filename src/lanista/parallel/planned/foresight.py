"""What follows from a batch alone, which every rank works out for itself before a step."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lanista.graph.graph import Node, Value, needed_for
from lanista.parallel.planned.calls import Scene, call, holds
from lanista.parallel.planned.recording import Recording
from lanista.runtime.seeding import MASK, generators_for, seed_everything
from lanista.training.dropout import site_offset


class Foresight:
    def __init__(self, recording: Recording, wanted: Iterable[Value], left_out: Iterable[Node] | None = None) -> None:
        """For a whole batch it also checks the guards and follows the draws. For a part, name what is given instead."""
        self._recording, self._wanted, is_whole, gone = recording, set(wanted), left_out is None, set(left_out or ())
        draws = recording.draws if is_whole else ()
        nodes = [n for n in recording.graph.nodes if n in draws or not (recording.needs_weights(n) or n in gone)]
        self._nodes = needed_for(self._wanted, nodes, lambda node: node in draws or (is_whole and node.name == "guard"))

    def of(self, given: dict[Value, Tensor], scene: Scene) -> dict[Value, Tensor] | None:
        """The wanted values, or None if this batch takes another path. It fills in the scene's generator states."""
        recording, tensors, site = self._recording, dict(given), None
        with torch.no_grad():
            for node in self._nodes:

                def read(value: Value, node: Node = node) -> Tensor:
                    if value in recording.weighted:
                        return self._dummy(value, node)
                    return tensors.get(value, value.tensor)  # type: ignore[return-value]

                if node.name == "guard":
                    if not holds(node, read):
                        return None
                    continue
                if node in recording.draws:
                    if site is None:
                        seed_everything(scene.key)
                    if site != recording.sites[node]:  # each dropout starts the generator afresh
                        site = recording.sites[node]
                        torch.default_generator.manual_seed((scene.key + site_offset(site)) & MASK)
                    scene.states[node] = [generator.get_state() for generator in generators_for(recording.device)]
                tensors.update(zip(node.outputs, call(recording, node, read, scene), strict=False))
        return {value: tensors.get(value, value.tensor) for value in self._wanted}  # type: ignore[misc]

    def _dummy(self, value: Value, node: Node) -> Tensor:
        """A call draws as many numbers for it as for the real operand, in the same order."""
        strides, recording = node.strides[node.operands.index(value)], self._recording
        device = "cpu" if value in recording.on_host else recording.device
        return torch.empty_strided(value.shape, strides, dtype=value.dtype, device=device).fill_(0.5)
