"""`Timetable`: when a plan has each operation of each micro-batch, however long training goes on."""

import itertools
import math

from lanista.errors import UsageError
from lanista.planning import Plan


class Timetable:
    """A plan's table, repeated without end."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._operations = plan, {operation[:3]: operation for operation in plan.operations}
        for key in itertools.product(("forward", "backward"), range(len(plan.stages)), range(plan.batches)):
            if key not in self._operations:
                raise UsageError("The plan has no {} of stage {} for batch {}.".format(*key))

    def has(self, kind: str, stage: int) -> bool:
        return all((kind, stage, batch) in self._operations for batch in range(self.plan.batches))

    def start(self, kind: str, stage: int, number: int) -> float:
        """For micro-batch `number`."""
        turns, batch = divmod(number, self.plan.batches)
        return self._operations[kind, stage, batch].start + turns * self.plan.period

    def end(self, kind: str, stage: int, number: int) -> float:
        """A hair early, so as to come before whatever starts then."""
        operation = self._operations[kind, stage, number % self.plan.batches]
        return self.start(kind, stage, number) + 0.999 * operation.duration

    def delays(self, parts: int) -> list[int]:
        """For each device, how many updates old its weights are in a step of so many micro-batches."""
        plan, delays = self.plan, [int(self.plan.updates == "two-version")] * len(self.plan.cluster.devices)
        for index, stage in enumerate(plan.stages if plan.updates == "stash" else ()):
            flight = max(self.end("backward", index, n) - self.start("forward", index, n) for n in range(plan.batches))
            for device in stage.devices:
                delays[device] = max(delays[device], math.ceil((parts - 1 + flight / plan.time_per_batch) / parts) - 1)
        return delays
