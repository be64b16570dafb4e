"""One micro-batch in one segment: its forward, backward and weight passes."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lanista.errors import UsageError
from lanista.graph.graph import Node, Value
from lanista.parallel.planned.calls import call, holds, weight_pass_of
from lanista.parallel.planned.scripts import Part
from lanista.parallel.planned.segments import Segment
from lanista.parallel.planned.shelf import Shelf
from lanista.runtime.seeding import derive, generators_for

Arrival = dict[Value, Tensor]
Gradients = dict[Value, Tensor | None]


class Pass:
    def __init__(
        self,
        segment: Segment,
        part: Part,
        stored: dict[Tensor, Tensor],
        device: torch.device,
        join: Callable[[list[Arrival]], Arrival] | None = None,
    ) -> None:
        """`stored` has what stands for each weight in this step. By default `join` merges the arrivals."""
        self._segment, self._part, self._stored, self._device = segment, part, stored, device
        self._join = join or (lambda arrivals: {value: one[value] for one in arrivals for value in one})
        self.recomputes = self.defers = False
        self.shelf: Shelf | None = None
        self._edges: dict[Value, GradientEdge] = {}
        self._returns: list[Gradients] = []
        self._deferred: list[Callable[[], None]] = []

    def forward(self, arrivals: list[Arrival]) -> Arrival:
        """Returns the segment's exports."""
        if not (self.recomputes and torch.is_grad_enabled()):
            return self._run(arrivals)
        # The second run must see the buffers that the first saw, and not update the real ones again.
        changing = self._segment.recording.changing
        self._again = arrivals, {tensor: tensor.clone() for tensor in self._segment.stored if tensor in changing}
        with torch.no_grad():
            return self._run(arrivals)

    def backward(self, gradients: list[Gradients]) -> list[Gradients]:
        """From the gradients of the exports, those of each arrival. Either may be absent."""
        if self.recomputes:
            self._stored = self._stored | self._again[1]
            self._run(self._again[0])
            del self._again
        pairs = [
            (self._edges[value], self._here(value, gradient))
            for some in gradients
            for value, gradient in some.items()
            if gradient is not None and value in self._edges
        ]
        gradients.clear()
        self._edges.clear()
        if pairs:
            torch.autograd.backward([edge for edge, _ in pairs], [gradient for _, gradient in pairs])
        returns, self._returns = self._returns, []
        return [{value: some.pop(value) for value in list(some)} for some in returns]

    def weight_pass(self) -> None:
        with torch.no_grad():
            while self._deferred:
                self._deferred.pop()()

    def _run(self, arrivals: list[Arrival]) -> Arrival:
        segment, recording, scene = self._segment, self._segment.recording, self._part.scene
        for generator in generators_for(self._device)[1:]:  # for a GPU's fused dropout
            generator.manual_seed(derive(scene.key, segment.stage, scene.first))
        tensors = self._part.given | self._join([self._entered(arrival) for arrival in arrivals])
        is_moved = self._device != recording.device

        def read(value: Value) -> Tensor:
            tensor: Any = tensors[value] if value in tensors else self._stored.get(value.tensor, value.tensor)  # type: ignore[arg-type]
            return self._here(value, tensor) if is_moved else tensor

        with self.shelf.collecting(self._stored.values()) if self.shelf else contextlib.nullcontext():
            for node in segment.nodes:
                tensors.update(zip(node.outputs, self._call(node, read), strict=False))
                for value in segment.releases.get(node, ()):
                    tensors.pop(value, None)
        exports = {value: read(value) for value in segment.exported}
        if torch.is_grad_enabled():
            self._edges = {value: get_gradient_edge(one) for value, one in exports.items() if one.requires_grad}
        return {value: tensor.detach() for value, tensor in exports.items()}

    def _call(self, node: Node, read: Callable[[Value], Tensor]) -> list[Tensor]:
        segment, recording, scene = self._segment, self._segment.recording, self._part.scene
        if node.name == "guard":
            return [] if holds(node, read) else self._refuse(node)
        origin = recording.graph.origins[node]
        split = self.defers and origin.takes_gradients and origin.autocast is None and weight_pass_of(node)
        if split and read(split[0]).requires_grad:
            x, weight, deferred = read(split[0]).detach(), read(split[1]), self._deferred
            results = call(recording, node, lambda one: weight.detach() if one is split[1] else read(one), scene)
            results[0].register_hook(functools.partial(_defer, deferred, weight, split[2], [x]))
            return results
        results = call(recording, node, read, scene, node in segment.in_place)
        if node in recording.steering and [one.shape for one in results] != [one.shape for one in node.outputs]:
            self._refuse(node)
        if (scale := scene.scales.get(node)) is not None:
            # A mean over no labels is NaN.
            return [results[0] * scale if scale else torch.zeros_like(results[0])]
        return results

    def _entered(self, arrival: Arrival) -> Arrival:
        arrival = {value: self._here(value, tensor) for value, tensor in arrival.items()}
        if torch.is_grad_enabled():
            self._returns.append(returns := Gradients())
            for value in [value for value in arrival if value.requires_grad]:
                arrival[value] = _Entry.apply(returns, value, _ANCHOR, arrival[value])
        return arrival

    def _here(self, value: Value, tensor: Tensor) -> Tensor:
        return tensor if value in self._segment.recording.on_host else tensor.to(self._device)

    def _refuse(self, node: Node) -> Any:
        raise UsageError(
            f"At {self._segment.recording.name_of(node)}, the model's control flow or sizes depend on its weights, so "
            "a plan cannot run it. Compute both branches and use torch.where, or train with DataParallel."
        )


_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class _Entry(Function):
    """Catches a gradient. A leaf would do, but would keep its tensor in memory until then."""

    @staticmethod
    def forward(ctx: Any, returns: Gradients, value: Value, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.returns, ctx.value = returns, value
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        ctx.returns[ctx.value] = gradient
        return None, None, None, None


def _defer(deferred: list[Any], weight: Tensor, gradient_of: Any, held: list[Tensor], dy: Tensor | None) -> None:
    def accumulate(x: Tensor) -> None:
        gradient = gradient_of(x, dy)
        if weight.grad is None:
            weight.grad = gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)
        else:
            weight.grad += gradient

    if dy is not None:
        deferred.append(functools.partial(accumulate, held.pop()))
