"""The built-in mutators. They use only what a user's own may."""

import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from lanista.errors import MutationError, UsageError, whole_number
from lanista.mutation import operators
from lanista.mutation.editing import ModelGraph, Node
from lanista.mutation.insertion import check_where
from lanista.mutation.mixing import AllOptions, feed_from_all
from lanista.mutation.mutator import Mutator
from lanista.mutation.operators import Operator
from lanista.mutation.paths import ancestors, joined, module_at, nearest
from lanista.mutation.resizing import obstacles
from lanista.mutation.rewired import checked_merge
from lanista.mutation.shapes import Broken
from lanista.mutation.targets import Target
from lanista.space.choose import Choose

Options = Mapping[Any, Operator | None]


def _checked_options(options: Options) -> dict[Any, Operator | None]:
    if not isinstance(options, Mapping) or not options:
        raise UsageError("The options must be a dict of factories, such as {'gelu': nn.GELU, 'unchanged': None}.")
    for operator in options.values():
        if operator is not None:
            operators.questions_of(operator)
    return dict(options)


class OperatorMutator(Mutator):
    """Replaces each match by one of `options`. None leaves it as it is."""

    def __init__(self, target: Target, options: Options, *, carry_width: bool = False, **settings: Any) -> None:
        super().__init__(target, **settings)
        self.options, self.carry_width = _checked_options(options), carry_width

    def mutate(self, graph: ModelGraph, nodes: list[Node], choose: Choose) -> None:
        is_module = len(nodes) == 1 and nodes[0].module is not None and "@" not in nodes[0].name
        if choose.mixer and is_module and not self.carry_width:
            return graph.update(nodes[0], AllOptions(choose, "", self.options, "replacement"))
        operator = self.options[choose("", list(self.options))]
        if operator is None:
            return
        if is_module:
            return graph.update(nodes[0], operator, self.carry_width)
        if self.carry_width:
            raise UsageError("carry_width needs a single module as its target.")
        first, last = nodes[0], nodes[-1]
        new = graph.create(f"{first.name.rpartition('.')[2]}_replacement", operator)
        for slot, source in enumerate(first.inputs[: 1 if operators.takes_one_input(new.module) else None]):
            graph.connect(source, new, slot)
        graph.redirect(last, new)
        for node in nodes:
            graph.delete(node)


class InsertingMutator(Mutator):
    """Runs one of `options` after each match, or before it. None inserts nothing."""

    def __init__(
        self, target: Target, options: Options, *, where: str = "after", residual: bool = False, **settings: Any
    ) -> None:
        super().__init__(target, **settings)
        check_where(where)
        self.options, self.where, self.residual = _checked_options(options), where, residual

    def mutate(self, graph: ModelGraph, nodes: list[Node], choose: Choose) -> None:
        node, operator = nodes[-(self.where == "after")], self._operator(choose)
        if operator is None:
            return
        if node.module is not None and "@" not in node.name and (len(nodes) == 1 or not node.is_called_again):
            return graph.insert(node, operator, self.where, self.residual)
        # One call among several, or a step that is no module, has no hook to hang it on.
        source = node if self.where == "after" else node.inputs[0]
        new = graph.create(f"{node.name.rpartition('.')[2]}_{self.where}", operator, node, self.where == "after")
        graph.redirect(source, new, None if self.where == "after" else [node], keep=self.residual)
        graph.connect(source, new)

    def _operator(self, choose: Choose) -> Operator | None:
        if choose.mixer:
            return AllOptions(choose, self.where, self.options, "residual" if self.residual else "insertion")
        return self.options[choose(self.where, list(self.options))]


class InputMutator(Mutator):
    """Feeds each match from `pick` of `sources`. None among them is its present input.

    A name is looked for beside the match first, and then further out. By default, the sources are the modules that
    run before it in the same forward pass and give the right shape.
    """

    def __init__(
        self,
        target: Target,
        sources: Iterable[str | None] | None = None,
        *,
        pick: int = 1,
        merge: str = "sum",
        slot: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__(target, **settings)
        self.sources = None if sources is None else [sources] if isinstance(sources, str) else list(sources)
        self.pick, self.merge, self.slot = (
            whole_number("pick", pick),
            checked_merge(merge),
            whole_number("slot", slot, 0),
        )
        listed = self.sources
        if listed is not None and not (len(listed) >= pick and all(isinstance(one, str | None) for one in listed)):
            raise UsageError(f"sources must list the names of at least {pick} nodes, not {listed!r:.80}.")

    def mutate(self, graph: ModelGraph, nodes: list[Node], choose: Choose) -> None:
        node = nodes[0]
        if self.sources is None:
            offered: dict[Any, Node | None] = dict(enumerate([None, *self._earlier(graph, node)]))
            name = f"input of {len(offered)}"
        else:
            name, offered = "input", {one: one and self._found(graph, node, one) for one in self.sources}  # type: ignore[misc]
        pick = min(self.pick, len(offered))
        options: Iterable[Any] = list(offered) if pick == 1 else itertools.combinations(offered, pick)
        if choose.mixer and self.merge == "sum" and pick < len(offered):
            picks = list(itertools.combinations(range(len(offered)), pick))
            mixture = choose.mixer.mix_inputs(choose.offer(name, options)[0], picks)
            return feed_from_all(graph, node, self.slot, list(offered.values()), mixture)
        labels = [choose(name, options)] if pick == 1 else choose(name, options)
        sources = [source for label in labels if (source := offered[label])]
        if any(one.gives_several for one in sources) and not self._takes_several(graph, node):
            sources = list(map(graph.first_of, sources))
        if len(sources) == len(labels):
            graph.disconnect(None, node, self.slot)
        for source in sources:
            graph.connect(source, node, self.slot, self.merge)

    def _takes_several(self, graph: ModelGraph, node: Node) -> bool:
        call = graph.shapes.seen(node.name) if node.module is not None else None
        if call and self.slot < len(call.args):
            return type(call.args[self.slot]) is tuple
        return any(one.gives_several for one in node.inputs[self.slot : self.slot + 1])

    def _found(self, graph: ModelGraph, node: Node, name: str) -> Node:
        places = [joined(outer, name) for outer in reversed(ancestors(node.name))]
        for path in [name[1:]] if name.startswith("/") else places:
            if path != node.name and module_at(graph.model, path) is not None:
                return graph[path]
        for path in [name[1:]] if name.startswith("/") else places:
            if module_at(graph.model, path) is not None or graph.circuits.is_step(path):
                return graph[path]
        raise UsageError(f"the source {name!r} is no node. {nearest(name, graph.circuits.names())}")

    def _earlier(self, graph: ModelGraph, node: Node) -> list[Node]:
        circuit, present = graph.circuits.holding(node.name), node.inputs
        nodes = [Node(joined(circuit.scope, name), graph) for name in circuit.order()]
        earlier = nodes[: nodes.index(node)] if node in nodes else []
        modules = (
            one for one in earlier if one not in present and one.module is not None and graph.shapes.seen(one.name)
        )
        return [one for one in modules if one.output_shape == node.input_shape]


class WidthMutator(Mutator):
    """Gives each match one of `widths`: a number of features, or as a float, a multiple of what it has.

    Every layer that depends on that width follows. Matches that must be equally wide make one decision.
    """

    def __init__(self, target: Target, widths: Iterable[float], *, multiple_of: int = 1, **settings: Any) -> None:
        super().__init__(target, **settings)
        self.widths = list(widths) if isinstance(widths, Iterable) else []
        self.multiple_of = whole_number("multiple_of", multiple_of)
        if not self.widths or not all(isinstance(one, numbers.Real) and 0 < one < 2**31 for one in self.widths):
            raise UsageError(
                f"widths must be a list of positive numbers, such as [64, 128] or [0.5, 1.0], not {widths!r}."
            )

    def matches(self, graph: ModelGraph) -> list[list[Node]]:
        firsts: dict[Any, list[Node]] = {}
        refusal = None
        for nodes in super().matches(graph):
            try:
                dim = graph.shapes.width(nodes[0].name)
                if reasons := obstacles(dim):
                    raise MutationError(f"the width of {nodes[0].name!r} cannot change: {'; '.join(reasons)}.")
                firsts.setdefault(dim, nodes)
            except Broken:
                raise
            except MutationError as error:
                refusal = refusal or error
        if refusal and not firsts and self.required:
            raise UsageError(str(refusal))
        return list(firsts.values())

    def mutate(self, graph: ModelGraph, nodes: list[Node], choose: Choose) -> None:
        width = choose("width", self.widths)
        if not isinstance(width, numbers.Integral) and width != 1:
            graph.set_width(nodes[0], max(1, round(width * nodes[0].width / self.multiple_of)) * self.multiple_of)
        elif isinstance(width, numbers.Integral):
            graph.set_width(nodes[0], int(width))
