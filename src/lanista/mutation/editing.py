"""`ModelGraph`: the primitives with which mutators edit a candidate."""

import dataclasses
import re
from collections import Counter
from operator import getitem
from typing import Any

import torch
from torch import nn

from lanista.errors import MutationError, whole_number
from lanista.graph.copying import copy_model
from lanista.mutation import operators
from lanista.mutation.circuit import ARGUMENTS, Circuit, Edge, Feed, Step, same
from lanista.mutation.circuits import Circuits
from lanista.mutation.insertion import Inserted, Lineage, check_where, insert, insertions_at, take_off
from lanista.mutation.operators import Operator
from lanista.mutation.overwriting import copy_output, may_overwrite, needs_its_output
from lanista.mutation.paths import Namer, ancestors, detach, joined, module_at, module_path, relative, walk
from lanista.mutation.rewired import checked_merge
from lanista.mutation.shapes import Shapes
from lanista.mutation.survey import Run
from lanista.space.choose import Choose


@dataclasses.dataclass(frozen=True)
class Node:
    """A call of a module, or another step of a forward pass, such as an addition."""

    name: str
    graph: "ModelGraph" = dataclasses.field(repr=False)

    @property
    def module(self) -> Any:
        """None for a step that is no module."""
        return module_at(self.graph.model, module_path(self.name))

    @property
    def input_shape(self) -> torch.Size:
        return self.graph.shapes.first(self.name, "input", outside=True).shape

    @property
    def output_shape(self) -> torch.Size:
        return self.graph.shapes.first(self.name, "output", outside=True).shape

    @property
    def width(self) -> int:
        return self.graph.shapes.width(self.name).length

    @property
    def inputs(self) -> list["Node"]:
        circuit = self.graph.circuits.holding(self.name)
        feeds = circuit.feeds(relative(self.name, circuit.scope))
        return [Node(joined(circuit.scope, edge.source), self.graph) for feed in feeds for edge in feed.edges]

    @property
    def readers(self) -> list["Node"]:
        circuit = self.graph.circuits.holding(self.name)
        names = circuit.readers(relative(self.name, circuit.scope))
        return [Node(joined(circuit.scope, name), self.graph) for name in names if not name.endswith(">")]

    @property
    def is_called_again(self) -> bool:
        return self.graph.circuits.is_step(f"{self.name}@2")

    @property
    def gives_several(self) -> bool:
        """Whether it is a module whose output is a tuple."""
        if self.module is not None and (call := self.graph.shapes.seen(self.name)):
            return type((call.outside or call).result) is tuple
        return isinstance(self.module, operators.GIVE_PAIRS)

    def __str__(self) -> str:
        return self.name


Named = Node | str


class ModelGraph:
    """See docs/mutators.md. `model` is the candidate's own copy."""

    def __init__(self, model: nn.Module, run: Run | None) -> None:
        self.model, self.shapes = model, Shapes(model, run)
        self.circuits = Circuits(model, self.shapes)
        self.must_be_called: set[str] = set()
        """The modules whose edits come to nothing if their owners only borrow their weights."""
        self.displaced: dict[str, nn.Module] = {}
        """The modules that used to be at these paths."""
        self.focus: tuple[Node, Choose] | None = None
        """The first node of the match in hand, and its `choose`."""
        self._own = {id(part): part for part in _parts(model)}
        self._deleted_beside: dict[str, str] = {}
        self._may_overwrite = may_overwrite(model)
        self._names = Namer("_")
        self._places = Counter(module for _, module in walk(model))
        self._hooks = {hook.module: hook for module in self._places for hook in insertions_at(module)}
        self._like = next((weight for weight in model.parameters() if weight.is_floating_point()), None)

    def __getitem__(self, name: Named) -> Node:
        if "@" in str(name) or module_at(self.model, str(name)) is None:
            self.circuits.holding(str(name))
        return Node(str(name), self)

    def update(self, node: Named, operator: Operator, carry_width: bool = False) -> None:
        """Replace a module, for all its calls."""
        path, old = self._module_of(node)
        new = self._make(operator, self[node], "input", outside=False)
        if new is old:
            self.circuits.forget_within(path)
            return self.shapes.replaced(path, new)
        call = None if operators.takes_one_input(old) and not old._modules else self.shapes.seen(path)
        if carry_width:
            self.shapes.carry(path, new)
        self.circuits.forget_within(path)
        lineage = self._lineage(path)
        insertions = take_off(lineage, new)
        operators.fit(new, old, len(call.result) if call and type(call.result) is tuple else 0)
        if needs_its_output(old) is not True:
            self._guard(new)
        setattr(lineage[-2][1], lineage[-1][0], new)
        self._places.update(part for _, part in walk(new))
        self._places.subtract(part for _, part in walk(old))
        if hook := self._hooks.pop(old, None):
            hook.module, self._hooks[new] = new, hook
        self.shapes.replaced(path, new)
        self.displaced.setdefault(path, old)
        if type(new) is not type(old):
            self.must_be_called.add(path)
        for inserted in insertions:
            insert(inserted, self._lineage(path), self._alone)

    def insert(self, node: Named, operator: Operator, where: str = "after", residual: bool = False) -> None:
        """Run a new module on a module's input or output. `residual` adds its result to that."""
        check_where(where)
        (path, target), side = self._module_of(node), "output" if where == "after" else "input"
        new = self._make(operator, self[node], side)
        if not residual:
            self._guard(new)
        hook = self._hooks[new] = Inserted(new, where, residual)
        insert(hook, self._lineage(path), self._alone)
        self._places.update(part for _, part in walk(new))
        if self[path].module is not target:
            self.displaced.setdefault(path, target)
        self.shapes.replaced(path, new, side)
        self.must_be_called.add(path)

    def set_width(self, node: Named, width: int) -> None:
        """Change the number of features that a module gives, in every layer that depends on it."""
        self.shapes.set_width(self.shapes.width(self[node].name), whole_number("width", width))

    def create(self, name: str, operator: Operator, beside: Named | None = None, after: bool = False) -> Node:
        """A node with no edges yet. Its factory sees node `beside`, by default the first of the match.

        The shape that it sees is that node's input's, or with `after`, its output's.
        """
        assert self.focus is not None
        neighbour = self.focus[0] if beside is None else Node(str(beside), self)
        scope = self.circuits.editing(self._deleted_beside.get(neighbour.name, neighbour.name))
        module, holder = (
            self._make(operator, neighbour, "output" if after else "input"),
            module_at(self.model, scope.scope),
        )
        assert holder is not None
        name = self._names.free(re.sub(r"[.@<>]", "_", name) or "new", scope.scope, holder, scope.steps)
        holder.add_module(name, module)
        scope.put(name, Step("module", name, (Feed(),)))
        self.circuits.created.add(joined(scope.scope, name))
        return Node(joined(scope.scope, name), self)

    def first_of(self, node: Named) -> Node:
        """The node, or if it is a module that gives several values, as attention does, a node for the first."""
        found = self[node]
        if not found.gives_several:
            return found
        circuit, (source,) = self._editing(found)
        name = self._names.free("first", circuit.scope, module_at(self.model, circuit.scope), circuit.steps)
        circuit.put(name, Step("function", getitem, (Feed((Edge(source, is_new=True),)), 0)))
        return Node(joined(circuit.scope, name), self)

    def connect(self, source: Named, reader: Named, slot: int = 0, merge: str | None = None) -> None:
        """Add an edge to one of the reader's tensor arguments. Several edges to one are merged, by default summed."""
        merge = None if merge is None else checked_merge(merge)
        circuit, (start, end) = self._editing(source, reader)
        step, slots = circuit.steps[end], len(circuit.feeds(end))
        if slot == slots and joined(circuit.scope, end) in self.circuits.created:
            circuit.put(end, dataclasses.replace(step, args=(*step.args, Feed())))
        elif not 0 <= slot < slots:
            raise MutationError(f"{str(reader)!r} has {slots} inputs, so there is no slot {slot}.")
        edge = Edge(start, is_new=True)
        circuit.refeed(end, lambda at, feed: Feed((*feed.edges, edge), merge or feed.merge) if at == slot else feed)

    def disconnect(self, source: Named | None, reader: Named, slot: int | None = None) -> None:
        """Remove the edges from `source`, or from every node if it is None."""
        circuit, (end, *start) = self._editing(reader, *([] if source is None else [source]))
        if start and not any(edge.source in start for feed in circuit.feeds(end) for edge in feed.edges):
            raise MutationError(f"there is no edge from {str(source)!r} to {str(reader)!r}.")

        def without(at: int, feed: Feed) -> Feed:
            kept = tuple(edge for edge in feed.edges if start and edge.source not in start)
            return Feed(kept, feed.merge) if slot in (None, at) else feed

        circuit.refeed(end, without)

    def redirect(self, old: Named, new: Named, readers: list[Node] | None = None, keep: bool = False) -> None:
        """Let `readers`, by default all of `old`'s but `new`, read `new` in its place, or with `keep`, their sum."""
        circuit, (source, substitute, *named) = self._editing(old, new, *readers or ())
        for reader in named or circuit.readers(source):
            if reader != substitute and not reader.startswith("<check"):
                circuit.redirect(reader, source, [source, substitute] if keep else [substitute])

    def delete(self, node: Named, bridge: bool = False) -> None:
        """Remove a node and its edges. With `bridge`, its readers take its first input."""
        self.circuits.check_is_called(str(node))
        circuit, (name,) = self._editing(node)
        step = circuit.steps[name]
        if step.kind in ("input", "output") or (bridge and not step.feeds):
            raise MutationError(f"{str(node)!r} is where a forward pass starts or ends, so it cannot be deleted.")
        if bridge and len(step.feeds[0].edges) > 1:
            circuit.put(name, dataclasses.replace(step, kind="function", target=same, args=(step.feeds[0],), kwargs={}))
        else:
            for reader in circuit.readers(name) if bridge else ():
                circuit.redirect(reader, name, [edge.source for edge in step.feeds[0].edges])
            circuit.remove(name)
        self._deleted_beside[str(node)] = joined(circuit.scope, ARGUMENTS)
        if step.kind == "module":
            self.circuits.deleted.add(joined(circuit.scope, step.target))

    def commit(self) -> None:
        for scope in self.circuits.commit():
            self._lineage(scope)
            self.must_be_called.add(scope)
        self.must_be_called -= self.circuits.inlined
        self._deleted_beside.clear()

    def _guard(self, new: nn.Module) -> None:
        if self._may_overwrite and needs_its_output(new) is not False:
            new.register_forward_hook(copy_output)

    def _alone(self, lineage: Lineage) -> nn.Module:
        name, module = lineage[-1]
        if self._places[module] > 1:
            self._places[module] -= 1
            module = detach(lineage[-2][1], name)
            self._own[id(module)] = module
            self._places.update([module, *module.children()])
        return module

    def _editing(self, *nodes: Named) -> tuple[Circuit, list[str]]:
        circuit = self.circuits.editing(*map(str, nodes))
        return circuit, [relative(str(node), circuit.scope) for node in nodes]

    def _module_of(self, node: Named) -> tuple[str, nn.Module]:
        found = self[node]
        if found.module is None or not found.name:
            raise MutationError(f"{found.name!r} is not a module inside the model.")
        self.circuits.check_is_called(module_path(found.name))
        return module_path(found.name), found.module

    def _lineage(self, path: str) -> Lineage:
        """Each module above `path` will now call its children."""
        lineage = [(outer.rpartition(".")[2], module_at(self.model, outer)) for outer in (*ancestors(path), path)]
        for _, module in lineage[:-1]:
            operators.keep_calling_children(module)
        return lineage

    def _make(self, operator: Operator, node: Node, side: str, outside: bool = True) -> nn.Module:
        assert self.focus is not None
        choose, shape = self.focus[1], lambda: self.shapes.first(node.name, side, outside).shape
        answers = {"old": lambda: node.module, "shape": shape, "choose": lambda: choose}
        made = operators.make(operator, answers)
        # A factory may hand out the same module of the user's every time.
        module = copy_model(made, {id(part): part for part in _parts(made) if id(part) in self._own})
        neighbour = self.model if node.module is None else node.module
        like = next((weight for weight in neighbour.parameters() if weight.is_floating_point()), self._like)
        for part in module.modules():
            if id(part) not in self._own:
                part.training = neighbour.training
                if vars(part).get("inplace") is True:  # others may read its input
                    vars(part)["inplace"] = False
                if like is not None:
                    part._apply(lambda tensor: self._placed(tensor, like), recurse=False)
        self._own |= {id(part): part for part in _parts(module)}
        return module

    def _placed(self, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        is_default = tensor.dtype == torch.get_default_dtype()
        return tensor if id(tensor) in self._own else tensor.to(like.device, like.dtype if is_default else None)


def _parts(module: nn.Module) -> list[Any]:
    return [*module.modules(), *module.parameters(), *module.buffers()]
