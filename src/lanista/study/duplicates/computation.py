"""What a candidate computes, without the layers that make no difference.

Recorded passes stand for a whole training only if nothing else can steer a later one. So there is a pass for each
mode and batch size, and a candidate is given up on if its Python code reads a tensor's value, draws random numbers or
changes any state, or if other code of the task's might change what it reads.
"""

import re
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lanista.errors import Unsupported
from lanista.fusion import optimizers
from lanista.fusion.batched.calls import Repeatable
from lanista.graph.bytecode import is_library_module, summarise
from lanista.graph.capture import Recorder
from lanista.graph.contents import memory_of
from lanista.graph.graph import Graph, Node, Value, needed_for, substitute
from lanista.graph.reachable import PythonState
from lanista.graph.shapes import check_fixed_shapes
from lanista.study.candidates import named_tensors
from lanista.study.duplicates.canonical import can_reorder, canonical
from lanista.training.batches import Chunk
from lanista.training.dropout import CounterDropout
from lanista.training.learner import Learner

_UNCHANGING = (type(None), bool, int, float, str, tuple, torch.dtype, torch.device)


def settings_of(group: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in group.items() if name not in ("params", "param_names")]


def computation(learner: Learner, batches: Sequence[tuple[bool, Chunk]], is_loose: bool) -> tuple[Any, list[str]]:
    """A description to compare, and the names of the model's tensors in it, in order. Or raises Unsupported.

    `batches` has one batch of each size for training (True), and for evaluation. The learner is spoilt. If
    `is_loose`, it leaves out the initial values of trainable weights, and the order of calls and sums.
    """
    model, optimizer = learner.model, learner.optimizer
    model.train()
    state = _Exposed(model, learner.loss_function, learner.task.step)
    _check_undisturbed(learner, state)
    start = {tensor: tensor.detach().clone() for tensor in model.buffers()}
    graphs, structures = zip(*(_record(learner, state, *batch) for batch in batches), strict=True)
    changing = set().union(*(graph.changing for graph in graphs))
    if any(tensor in changing for graph in graphs for tensor, _ in graph.assumed):
        raise Unsupported("Python code depends on a tensor that changes")
    stored: dict[Tensor, int] = {}
    unspelt: set[Tensor | None] = set()
    live = zip(graphs, _live_nodes(graphs), strict=True)
    calls = [_spelt(graph, nodes, stored, unspelt, is_loose) for graph, nodes in live]
    if not unspelt.isdisjoint(stored):
        raise Unsupported("a norm whose output is dropped gathers statistics for another pass")
    names = {tensor: name for name, tensor in named_tensors(model).items()}
    changed = [tensor for tensor in stored if tensor.requires_grad or tensor in changing]
    is_aliased = len({memory_of(tensor) for tensor in (*names, *stored)}) < len({*names, *stored})
    if is_aliased or any(tensor not in names or not (tensor.requires_grad or tensor in start) for tensor in changed):
        raise Unsupported("it changes tensors other than its own weights and buffers")
    groups = {weight: index for index, group in enumerate(optimizer.param_groups) for weight in group["params"]}

    def value_of(tensor: Tensor) -> Any:
        return (*tensor.shape, tensor.dtype) if is_loose and tensor in groups else start.get(tensor, tensor).detach()

    tensors = [(value_of(tensor), groups.get(tensor), optimizer.state.get(tensor)) for tensor in stored]
    training = type(optimizer), list(map(settings_of, optimizer.param_groups)), learner.scheduler
    return (calls, structures, tensors, training), [names[tensor] for tensor in changed]


class _Exposed(PythonState):
    """Also notes what other code could change: the variables that are read, and the objects behind them."""

    def __init__(self, *roots: Any) -> None:
        self.names: set[str] = set()
        self.objects: set[int] = set()
        super().__init__(*roots)

    def _variable(self, name: str, value: Any) -> None:
        is_code = isinstance(value, types.ModuleType | types.FunctionType | types.BuiltinFunctionType)
        if not is_code and not (isinstance(value, type) and is_library_module(value.__module__)):
            self.names.add(re.split(r"[.\[]", name)[0])
            if not isinstance(value, _UNCHANGING):
                self.objects.add(id(value))
        super()._variable(name, value)


def _check_undisturbed(learner: Learner, inside: _Exposed) -> None:
    task, modules = learner.task, list(learner.model.modules())
    if not type(learner.optimizer).__module__.startswith("torch.optim") or optimizers.is_hooked(learner.optimizer):
        raise Unsupported("its optimizer may treat unused weights in its own way")
    if not all(is_library_module(method.__module__) for module in modules for method in (module.train, module.eval)):
        raise Unsupported("switching its mode runs the user's code")
    schedule = {name: part for name, part in getattr(learner.scheduler, "__dict__", {}).items() if name != "optimizer"}
    kind = type(learner.scheduler)
    outside = PythonState(task.metrics, task.train, task.valid, task.optimizer, task.scheduler, schedule, kind)
    summaries = [(function, summarise(function.__code__)) for function in outside.functions]
    writers = [(*one.__code__.co_freevars, *summary.attribute_names) for one, summary in summaries if summary.may_write]
    own = {id(part) for module in modules for part in (module, *module.parameters(False), *module.buffers(False))}
    is_shared = outside.reaches(inside.objects) or any(not inside.names.isdisjoint(names) for names in writers)
    reads_the_schedule = inside.reaches({id(part) for part in (learner.optimizer, learner.scheduler) if part})
    if reads_the_schedule or outside.reaches(own) or (writers and is_shared):
        raise Unsupported("other code may change what it reads")


def _record(learner: Learner, state: PythonState, training: bool, chunk: Chunk) -> tuple[Graph, str]:
    batch = chunk.batch(0, learner.placement)
    recorder = Recorder(pytree.tree_leaves(batch), state.tensors, Repeatable())
    learner.model.train(training)
    with torch.set_grad_enabled(training), CounterDropout(), recorder:
        loss, outputs, _ = learner.forward(batch, with_loss=training)
    results, structure = pytree.tree_flatten([loss] if training else [outputs] if loss is None else [loss, outputs])
    graph = recorder.finish([result for result in results if result is not None])
    learner.model.train()
    if recorder.problem or state.difference(PythonState(learner.model, learner.loss_function, learner.task.step)):
        raise Unsupported(recorder.problem or "its forward pass changes Python state")
    for node in graph.nodes:
        check_fixed_shapes(node)
    return graph, str(structure)


def _live_nodes(graphs: Sequence[Graph]) -> list[list[Node]]:
    """Those that the outputs depend on, in this pass or through a buffer in a later one."""
    read: set[Tensor] = set()

    def matters(node: Node) -> bool:
        if node.updates:
            return node.operands[0].tensor is None or node.operands[0].tensor in read
        return node.is_normalising_by_batch and any(value.tensor in read for value in node.operands[1:])

    while True:
        live = [needed_for(graph.outputs, graph.nodes, matters) for graph in graphs]
        values = [value for nodes in live for node in nodes for value in node.operands]
        values += [value for graph in graphs for value in graph.outputs]
        found = {value.tensor for value in values if value.tensor is not None}
        if len(found) == len(read):
            return live
        read = found


def _spelt(graph: Graph, nodes: list[Node], stored: dict[Tensor, int], unspelt: set[Any], is_loose: bool) -> str:
    """It numbers the tensors that it meets in `stored`, and adds those of the norms that it leaves out to `unspelt`."""
    numbers = {value: number for number, value in enumerate(graph.inputs)}

    def spell(value: Value) -> Any:
        if value.tensor is not None:
            return "stored", stored.setdefault(value.tensor, len(stored)), value.requires_grad
        return numbers.setdefault(value, len(numbers)), value.shape, value.dtype, value.requires_grad

    # A mask depends on how many dropout calls came before, used or not.
    sites = {node: site for site, node in enumerate(node for node in graph.nodes if node.name == "dropout")}
    calls = [
        (node.name, getattr(node.function, "__qualname__", ""), sites.get(node), node.args, node.kwargs, node.outputs)
        for node in nodes
    ]
    if is_loose and can_reorder(nodes):
        spelt = canonical(nodes, graph.outputs, spell)
        dropped = (node for node in nodes if node.is_normalising_by_batch and node.outputs[0] not in numbers)
        unspelt.update(value.tensor for node in dropped for value in node.operands[1:])
    else:
        spelt = substitute((calls, graph.outputs), Value, spell)
    if not all(isinstance(leaf, (*_UNCHANGING, slice, type(...))) for leaf in pytree.tree_leaves(spelt)):
        raise Unsupported("a call has an argument that cannot be compared")
    return repr(spelt)
