"""`Layout`: an allocation of a chain with a periodic schedule, in the form that the solvers work on."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lanista.planning import kernels
from lanista.planning.chain import Chain
from lanista.planning.kernels import OFFLOAD, RECOMPUTE, UNFIT, Bench
from lanista.planning.plan import KINDS, Operation, Plan, Stage
from lanista.planning.problem import Groups, Problem
from lanista.planning.simulator import PER_STEP


@dataclass(frozen=True, eq=False)
class Layout:
    problem: Problem
    chain: Chain
    groups: Groups
    rows: np.ndarray
    """A row for each stage, and one for the end: see `kernels`."""
    period: float
    """Per batch. It is raised to the greatest load."""
    shifts: tuple[float, ...] = (0.0,)
    """For each batch of a period, how far it is from even spacing."""
    score: float = math.inf
    """The time per batch, once it is judged."""
    blur: float = 0.0
    """Above 0, it is judged by a smooth estimate, on which the annealer crosses barriers: see `kernels.Bench`."""

    @staticmethod
    def of(
        problem: Problem, chain: Chain, stages: Sequence[tuple[int, tuple[int, ...], int]], period: float
    ) -> "Layout":
        """From each stage's first position, devices and mode."""
        used = {devices for _, devices, _ in stages}
        taken = {device for devices in used for device in devices}
        groups = tuple(sorted(used | {single for single in problem.singles if single[0] not in taken}))
        numbers = {devices: number for number, devices in enumerate(groups)}
        rows = [(first, numbers[devices], mode, kernels.BLOCKING, 0) for first, devices, mode in stages]
        return Layout(problem, chain, groups, np.array([*rows, (len(chain), 0, 0, 0, 0)], np.int64), period).annealed(0)

    @property
    def fits(self) -> bool:
        return self.score < UNFIT

    @property
    def fullest(self) -> float:
        """If it does not fit, the greatest share of its memory that a device needs."""
        return self.score / UNFIT

    @property
    def stages(self) -> tuple[Stage, ...]:
        rows, order = self.rows.tolist(), self.chain.order
        return tuple(
            Stage(tuple(order[first:end]), self.groups[group], mode == RECOMPUTE, mode == OFFLOAD)
            for (first, group, mode, *_), (end, *_) in itertools.pairwise(rows)
        )

    def annealed(
        self,
        steps: int,
        seed: int = 0,
        heat: float = 0.01,
        cold: float = 1e-3,
        penalty: float = 1.0,
        ceiling: float = math.inf,
    ) -> "Layout":
        """The best that is met in so many steps. With none, this layout with its score.

        The temperature falls from `heat` to `cold`, as shares of the time. Memory that is lacking costs `penalty`
        times its share. The period stays below `ceiling` unless a load exceeds that.
        """
        return self._run(steps, seed, heat, cold, penalty, ceiling)[0]

    def at(self, period: float) -> "Layout":
        """Judged at another period. At 0, its period is the greatest load."""
        return dataclasses.replace(self, period=period).annealed(0)

    def tightened(self) -> "Layout":
        """At the least period that fits, by bisection. That is exact for 1F1B*, whose memory falls with the period."""
        best = self.at(0.0)
        low = best.period
        if best.fits:
            return min(best, self, key=by_score)
        best = self if self.fits else self.at(self.serial_time)
        high = best.period
        while best.fits and high > low * (1 + 1e-9):
            middle = math.sqrt(low * high)
            trial = self.at(middle)
            low, high = (low, middle) if trial.fits else (middle, high)
            best = min(trial, best, key=by_score)
        return best

    @property
    def serial_time(self) -> float:
        """A period so long that only one batch is ever in flight."""
        return float(self._run(0)[1].durations[: 6 * len(self.rows) - 6].sum())

    def operations(self) -> list[Operation]:
        """With a flush, without those that happen once a step."""
        batches, stages = len(self.shifts), self.stages
        starts = self._run(0)[1].starts.reshape(-1, 6, batches)
        starts, operations = (starts - starts[0, kernels.F].min()).tolist(), []
        for stage, cost in enumerate(self.problem.costs(stages).of):
            for batch in range(batches):
                for number, kind in enumerate(KINDS[:6]):
                    if kind in cost.work:
                        operations.append(
                            Operation(kind, stage, batch, starts[stage][number][batch], cost.work[kind].duration)
                        )
                end = starts[stage][kernels.B][batch] + cost.work["backward"].duration
                for kind in PER_STEP:
                    if kind in cost.work and not self.problem.flush:
                        operations.append(Operation(kind, stage, batch, end, cost.work[kind].duration))
                        end += cost.work[kind].duration
        return sorted(operations, key=lambda operation: operation.start)

    def plan(self) -> Plan:
        """Without a flush."""
        batches, runs = len(self.shifts), np.count_nonzero(np.diff(self.rows[:-1, kernels.GROUP])) + 1
        is_contiguous = runs == len(set(self.rows[:-1, kernels.GROUP]))
        name = "1f1b*" if is_contiguous and batches == 1 else f"{batches}-periodic"
        problem, operations = self.problem, tuple(self.operations())
        return Plan(problem.cluster, self.stages, operations, self.period * batches, batches, name, problem.updates)

    def _run(
        self,
        steps: int,
        seed: int = 0,
        heat: float = 1.0,
        cold: float = 1.0,
        penalty: float = 1.0,
        ceiling: float = math.inf,
    ) -> tuple["Layout", Bench]:
        count = len(self.rows) - 1
        room = count + 3 + (32 + 2 * len(self.groups) if steps else 0)
        layouts, timings = np.zeros((3, room, 5), np.int64), np.tile([*self.shifts, float(self.period)], (3, 1))
        layouts[:, : count + 1], bench = self.rows, self._bench(room)
        cooling = (cold / heat) ** (1 / max(steps, 1))
        random = np.random.SeedSequence(seed).generate_state(1, np.uint64)
        score, count = kernels.anneal(
            self.chain.tables,
            bench,
            layouts,
            timings,
            count,
            steps,
            float(ceiling),
            heat,
            cooling,
            float(penalty),
            random,
        )
        *shifts, period = timings[2].tolist()
        rows = layouts[2, : count + 1].copy()
        return dataclasses.replace(self, rows=rows, period=period, shifts=tuple(shifts), score=score), bench

    def _bench(self, room: int) -> Bench:
        problem, groups, batches = self.problem, len(self.groups), len(self.shifts)
        resources, placed = groups * (groups + 2), 6 * room * batches
        return Bench(
            *problem.tables_of(self.groups),
            modes=np.array(problem.modes),
            batches=batches,
            flush=problem.flush,
            stashes=problem.updates == "stash",
            blur=self.blur,
            durations=np.zeros(6 * room),
            resources=np.zeros(6 * room, np.int64),
            widths=np.empty(resources),
            loads=np.empty(resources),
            heads=np.empty(resources, np.int64),
            following=np.zeros(placed, np.int64),
            starts=np.zeros(placed),
            gaps=np.zeros(placed),
            fronts=np.zeros((batches, 2)),
            fixed=np.zeros((groups, 2)),
            holdings=np.zeros((placed, 3)),
        )


def by_score(layout: Layout) -> float:
    return layout.score
