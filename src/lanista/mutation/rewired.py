"""Giving a module a new forward pass, while it keeps its attributes, hooks and place among classes."""

import collections
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lanista.errors import one_of
from lanista.graph.graph import substitute
from lanista.mutation.circuit import ARGUMENTS, MORE_KEYWORDS, OUTPUT, Circuit, Feed, Step
from lanista.mutation.paths import module_at

MERGES: dict[str, Callable[[list[Any]], Any]] = {
    "sum": lambda values: functools.reduce(operator.add, values),
    "mean": lambda values: functools.reduce(operator.add, values) / len(values),
    "product": lambda values: functools.reduce(operator.mul, values),
    "cat": lambda values: torch.cat(values, 1),
    "cat_last": lambda values: torch.cat(values, -1),
}


def checked_merge(merge: str) -> str:
    one_of("merge", merge, list(MERGES))
    return merge


class Wiring:
    """A finished circuit, which never changes."""

    def __init__(self, circuit: Circuit) -> None:
        self.steps, order = dict(circuit.steps), circuit.order()
        edges = [(name, edge) for name in order for edge in self.steps[name].edges]
        copies = collections.Counter(edge.source for _, edge in edges if edge.is_new)
        finished = collections.defaultdict(list)
        for source, last_reader in {edge.source: name for name, edge in edges}.items():
            finished[last_reader].append(source)
        self.schedule = [(name, copies[name], finished[name]) for name in order]

    def __deepcopy__(self, made: Any) -> "Wiring":
        return self

    def run(self, module: nn.Module, given: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        values: dict[str, Any] = {}
        # A new edge carries a copy, or an in-place ReLU on either side would change what the other side reads.
        spares: dict[str, list[Any]] = {}

        def gather(feed: Feed) -> Any:
            parts = [spares[edge.source].pop() if edge.is_new else values[edge.source] for edge in feed.edges]
            return parts[0] if len(parts) == 1 else MERGES[feed.merge](parts)

        for name, copies, finished in self.schedule:
            step = self.steps[name]
            try:
                args, kwargs = substitute((step.args, step.kwargs), Feed, gather)
                kwargs |= kwargs.pop(MORE_KEYWORDS, {})
                values[name] = _take(step, module, *((given, keywords) if name == ARGUMENTS else (args, kwargs)))
            except Exception as error:
                error.add_note(f"At node {name!r} of a rewired {type(module).__name__}.")
                raise
            if copies:
                spares[name] = [pytree.tree_map_only(Tensor, torch.clone, values[name]) for _ in range(copies)]
            for source in finished:
                del values[source]
        return values[OUTPUT]


def _take(step: Step, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    match step.kind:
        case "module":
            return module_at(module, step.target)(*args, **kwargs)  # type: ignore[misc]
        case "function":
            return step.target(*args, **kwargs)
        case "method":
            return getattr(args[0], step.target)(*args[1:], **kwargs)
        case "attribute":
            return operator.attrgetter(step.target)(module)
        case "arguments":
            return arguments_of(module_at(module, step.target), args, kwargs)
        case "input":
            return args[0][step.target]
    return args[0]


_signature: Any = functools.lru_cache(maxsize=1024)(inspect.signature)


def arguments_of(module: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A value for each parameter of its forward method."""
    bound = _signature(type(module).forward).bind(module, *args, **kwargs)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def wiring_of(module: nn.Module | None) -> Wiring | None:
    return getattr(module, "__dict__", {}).get("_wiring")


def rewire(module: nn.Module, circuit: Circuit) -> None:
    wiring = Wiring(circuit)
    if wiring_of(module) is None:
        module.__class__ = _rewired_class(cast(Any, type(module)))
    vars(module)["_wiring"] = wiring


@functools.cache
def _rewired_class(base: Any) -> Any:
    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._wiring.run(self, args, kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (base,), self.__getstate__()

    return type(base.__name__, (base,), {"forward": forward, "__reduce_ex__": reduce, "__module__": base.__module__})


def _blank(base: Any) -> Any:
    return object.__new__(_rewired_class(base))
