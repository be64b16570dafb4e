"""A training step of a profile on a cluster: the event simulator, and the `Plan` that it gives."""

import dataclasses
import graphlib
import itertools

import numpy as np

from lanista.placement import kernels
from lanista.placement.graph import Graph, packed, runs
from lanista.placement.problem import Operations, Shared
from lanista.placement.timed import Timed
from lanista.planning.cluster import Cluster, Link
from lanista.planning.plan import Operation, Plan, Stage, Usage
from lanista.planning.profile import Node, Profile


def _in_order(profile: Profile) -> list[Node]:
    """As they are listed, if that is an order that they can run in."""
    index = {node.name: number for number, node in enumerate(profile.nodes)}
    if all(index[name] < index[node.name] for node in profile.nodes for name in node.inputs):
        return list(profile.nodes)
    sorter = graphlib.TopologicalSorter({node.name: node.inputs for node in profile.nodes})
    return [profile.named[name] for name in sorter.static_order()]


class Step(Timed):
    """Its graph has a node's forward, backward and update as one time, and a tensor's trip both ways as one price."""

    objective = "step"
    _kernel = staticmethod(kernels.anneal_step)

    def __init__(self, profile: Profile, cluster: Cluster) -> None:
        self.profile, self.cluster, self._nodes = profile, cluster, _in_order(profile)
        index = {node.name: number for number, node in enumerate(self._nodes)}
        inputs = [[index[name] for name in node.inputs] for node in self._nodes]
        returns: list[bool] = []
        for node, sources in zip(self._nodes, inputs, strict=True):
            returns.append(bool(node.backward or node.trained) or any(returns[source] for source in sources))
        fields = "forward backward update output kept scratch".split()
        rows = [[getattr(node, field) for node in self._nodes] for field in fields]
        self._costs = np.array([*rows, [node.resident(1) for node in self._nodes], returns], float)
        self._speed = np.array([device.speed for device in cluster.devices])
        self._tied = [(sorted({index[name] for name in tie.nodes}), tie) for tie in profile.ties if tie.nodes]
        self._update_pace = profile.total("update") / (profile.total("trained") or 1.0)
        super().__init__(self._operations(inputs))
        self._order = self.flow.by_urgency()

    def _operations(self, inputs: list[list[int]]) -> Operations:
        devices, costs = self.cluster.devices, self._costs
        link = self.cluster.link or self.cluster.network or Link(1.0)
        nets = [[node] for node in range(len(inputs))]
        for node, sources in enumerate(inputs):
            for source in sources:
                nets[source].append(node)
        prices = [link.time(size) * (1 + returns) for size, returns in costs[[kernels.OUTPUT, kernels.RETURNS]].T]
        ties = [Shared(users, tie.resident(1), 2 * link.time(tie.trained)) for users, tie in self._tied]
        size = costs[kernels.RESIDENT] + costs[kernels.KEPT]
        time = costs[: kernels.OUTPUT].sum(0)[:, None] / self._speed
        is_accelerator = np.array([device.kind.lower() != "cpu" for device in devices])
        capacity = np.array([device.memory for device in devices])
        bare = Graph.without_nets(time, np.ones(time.shape, bool), size, capacity, is_accelerator)
        shares = size.copy()
        for tie in ties:
            shares[tie.users] += tie.size / len(tie.users)
        whole = dataclasses.replace(bare, size=shares, is_accelerator=is_accelerator | ~is_accelerator.any())
        whole = whole.with_nets(nets + [tie.users for tie in ties], prices + [tie.price for tie in ties])
        names, kinds = [node.name for node in self._nodes], [node.operation for node in self._nodes]
        labels = [
            f"{'acc' if kind else 'cpu'}{sum(is_accelerator[:i] == kind)}" for i, kind in enumerate(is_accelerator)
        ]
        return Operations(names, kinds, labels, whole, bare.with_nets(nets, prices), np.arange(len(size)), ties)

    def reserving(self, memory: float) -> Operations:
        """With that much less on each device."""
        graph = self.operations.graph
        graph = dataclasses.replace(graph, capacity=np.maximum(graph.capacity - memory, graph.capacity / 4))
        flow = dataclasses.replace(self.operations.flow, capacity=graph.capacity, is_accelerator=graph.is_accelerator)
        return dataclasses.replace(self.operations, graph=graph, flow=flow)

    def _machines(self) -> np.ndarray:
        return np.unique([device.machine for device in self.cluster.devices], return_inverse=True)[1]

    def _new_model(self) -> kernels.Simulation:
        nodes, count = len(self.graph), self.graph.devices
        source, reader, _ = self.flow.edges
        edges = np.lexsort([np.argsort(self._order)[reader], source])
        source, reader = source[edges], reader[edges]
        ties = [(tie.resident(1), tie.trained, tie.trained * self._update_pace) for _, tie in self._tied]
        latency, pace, device = np.zeros((count, count)), np.zeros((count, count)), np.zeros((6, count))
        for pair in itertools.permutations(range(count), 2):
            link = self.cluster.among(pair)
            latency[pair], pace[pair] = link.latency, 1e3 / link.bandwidth
        device[kernels.SPEED] = self._speed
        tie_start, tie_user = packed(users for users, _ in self._tied)
        in_start, in_edge = runs(reader, nodes)
        return kernels.Simulation(
            *(self._order, runs(source, nodes)[0], reader, in_start, in_edge, source, self._costs),
            *(tie_start, tie_user, np.array(ties, float).reshape(-1, 3), self.graph.capacity, latency, pace, device),
            clock=np.zeros((3, nodes)),
            state=np.zeros((5, nodes), np.int64),
            head=np.zeros(count, np.int64),
            link=np.zeros((count, count)),
            carries=np.zeros(len(source), bool),
        )

    def memory(self, where: np.ndarray) -> np.ndarray:
        self.timed(where)
        return self.model.device[kernels.PEAK].copy()

    def lower_bound(self) -> float:
        """The critical path on the fastest device, or all the work shared out."""
        passes = self._costs[kernels.FORWARD] + self._costs[kernels.BACKWARD]
        work = passes.sum() + self._costs[kernels.UPDATE].sum()
        return float(max(self.flow.remaining(passes).max() / self._speed.max(), work / self._speed.sum()))

    def plan(self, where: np.ndarray) -> Plan:
        period, model = self.timed(where)[0], self.model
        groups, times = self._stages(where), self._costs[: kernels.OUTPUT] / self._speed[where]
        stage_of = {node: index for index, nodes in enumerate(groups) for node in nodes}
        updates = [times[kernels.UPDATE, nodes].sum() for nodes in groups]
        has_weights = [any(self._nodes[node].trained for node in nodes) for nodes in groups]
        for users, tie in self._tied:
            for device, user in {where[user]: user for user in users[::-1] if tie.trained}.items():
                has_weights[stage_of[user]] = True
                updates[stage_of[user]] += (user != users[0]) * tie.trained * self._update_pace / self._speed[device]
        stages, operations = [], []
        free, busy = model.device[kernels.FREE].copy(), np.zeros(self.graph.devices)
        for index, nodes in enumerate(groups):
            device = int(where[nodes[0]])
            stages.append(Stage(tuple(self._nodes[node].name for node in sorted(nodes)), (device,)))
            for kind, row, first in (("forward", 0, nodes[0]), ("backward", 1, nodes[-1])):
                start = max(0.0, model.clock[kernels.FORWARD_END + row, first] - times[row, first])
                operations.append(Operation(kind, index, 0, float(start), float(times[row, nodes].sum())))
            if has_weights[index] or updates[index]:
                operations.append(Operation("update", index, 0, float(free[device]), float(updates[index])))
                free[device] += updates[index]
            busy[device] += times[:2, nodes].sum() + updates[index]
        peaks = model.device[kernels.PEAK].tolist()
        usage = tuple(Usage(peak, max(0.0, period - time)) for peak, time in zip(peaks, busy.tolist(), strict=True))
        facts = period, 1, "placed", "flush", self.profile.batch_size, usage, min(period, self.lower_bound())
        return Plan(self.cluster, tuple(stages), _in_turn(operations), *facts, self.profile.notes)

    def _stages(self, where: np.ndarray) -> list[list[int]]:
        """A device's run of nodes ends where it sends a tensor or first needs one, so joining them delays nothing."""
        model, groups, open_on = self.model, list[list[int]](), dict[int, list[int]]()
        receivers = set(model.reader[model.carries].tolist())
        for node in self._order.tolist():
            if node in receivers or where[node] not in open_on:
                groups.append([])
                open_on[where[node]] = groups[-1]
            open_on[where[node]].append(node)
            if model.state[kernels.IS_SENT, node]:
                del open_on[where[node]]
        return groups


def _in_turn(operations: list[Operation]) -> tuple[Operation, ...]:
    """Sorted by start. Starts are made to differ, as operations that take no time must still run in their turn."""
    rank = {"forward": 0, "backward": 1, "update": 2}
    operations.sort(key=lambda one: (rank[one.kind], -one.stage if one.kind == "backward" else one.stage))
    nudged = [one._replace(start=one.start * (1 + 1e-13 * i) + 1e-12 * i) for i, one in enumerate(operations)]
    return tuple(sorted(nudged, key=lambda one: one.start))
