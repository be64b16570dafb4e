"""Running a new module before or after an old one, by a hook, so that no path, index or class changes."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from lanista.errors import MutationError, UsageError
from lanista.mutation.paths import Namer, ancestors, walk
from lanista.mutation.rewired import wiring_of

Lineage = list[tuple[str, Any]]
"""The modules from the model down to one of its parts, with the name of each in the one before."""
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_WAYS_TO_ITERATE = {"children", "named_children", "_modules"}


class Inserted:
    """The hook. Of several inputs or outputs, it takes the first."""

    def __init__(self, module: nn.Module, where: str, is_residual: bool) -> None:
        self.module, self.where, self.is_residual = module, where, is_residual
        self.name = ""
        """The module's name in its parent."""
        self.depth = 0
        """How far below its target it hangs, on the first or last layer of a Sequential."""

    def __call__(self, owner: nn.Module, args: Any, given: Any) -> Any:
        if self.where == "after":
            return self._on_first(given)
        return (self._on_first(args), given) if args else (args, self._on_first(given))

    def hook_onto(self, module: nn.Module) -> None:
        if self.where == "after":
            module.register_forward_hook(self)
        else:
            module.register_forward_pre_hook(self, with_kwargs=True, prepend=True)

    def _on_first(self, value: Any) -> Any:
        if isinstance(value, dict):
            changed, key = copy.copy(value), next(iter(value))
            changed[key] = self._on_first(value[key])
            return changed
        if type(value) in (tuple, list):
            return type(value)([self._on_first(value[0]), *value[1:]])
        return value + self.module(value) if self.is_residual else self.module(value)


def check_where(where: str) -> None:
    if where not in ("before", "after"):
        raise UsageError(f"where must be 'before' or 'after', not {where!r}.")


def insertions_at(module: nn.Module) -> list[Inserted]:
    """The innermost first."""
    hooks = (*reversed(module._forward_pre_hooks.values()), *module._forward_hooks.values())
    return [hook for hook in hooks if isinstance(hook, Inserted)]


def insert(inserted: Inserted, lineage: Lineage, own: Callable[[Lineage], nn.Module]) -> None:
    """`own` gives the module at the end of a lineage, once no other place holds it."""
    target = own(lineage)
    lineage = [*lineage[:-1], (lineage[-1][0], target)]
    # The new module must be somebody's child, but not of one that runs all its children.
    for depth in reversed(range(len(lineage))):
        host = lineage[depth][1]
        if not _runs_its_children(host):
            name = "_".join([*(name for name, _ in lineage[depth + 1 :]), inserted.where])
            inserted.name = Namer("_").free(name, "", host)
            host.add_module(inserted.name, inserted.module)
            return inserted.hook_onto(target)
    if not (type(target).forward is nn.Sequential.forward and len(target._modules)):
        raise MutationError(f"there is no place for a module {inserted.where} this {type(target).__name__}.")
    name = list(target._modules)[-1 if inserted.where == "after" else 0]
    child: Any = target._modules[name]
    inserted.depth += 1
    insert(inserted, [*lineage, (name, child)], own)


def take_off(lineage: Lineage, successor: nn.Module) -> list[Inserted]:
    """Remove what was inserted around the last module, also from any copy of it in `successor`."""
    found = []
    for path, part in reversed(list(walk(lineage[-1][1]))):
        depth = len(ancestors(path))
        for inserted in insertions_at(part):
            if inserted.depth >= depth:
                _remove(inserted, part, [module for _, module in lineage])
                inserted.depth -= depth
                found.append(inserted)
    kinds = {(inserted.name, type(inserted.module)) for inserted in found}
    for part in list(successor.modules()) if found else ():
        for inserted in insertions_at(part):
            is_copy = type(part) is type(lineage[-1][1]) or inserted.depth > 0
            if is_copy and (inserted.name, type(inserted.module)) in kinds:
                _remove(inserted, part, [])
    return found


def _remove(inserted: Inserted, owner: nn.Module, above: list[nn.Module]) -> None:
    for hooks in (owner._forward_pre_hooks, owner._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook is inserted]:
            del hooks[key]
    for host in (owner, *above):
        if host._modules.get(inserted.name) is inserted.module:
            del host._modules[inserted.name]


def _runs_its_children(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    may_iterate = isinstance(module, _CONTAINERS) or not _WAYS_TO_ITERATE.isdisjoint(getattr(code, "co_names", ()))
    return may_iterate and wiring_of(module) is None
