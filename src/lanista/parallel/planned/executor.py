"""`Executor`: one rank's part in taking batches through a plan."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lanista.graph.graph import Value, substitute
from lanista.parallel.planned.agenda import AT_ONCE, Action, Agenda
from lanista.parallel.planned.passes import Arrival, Gradients, Pass
from lanista.parallel.planned.scripts import Part, Script
from lanista.parallel.planned.segments import Segment
from lanista.parallel.planned.shelf import Shelf
from lanista.parallel.planned.timetable import Timetable
from lanista.parallel.planned.weights import Weights
from lanista.planning import Operation
from lanista.planning.measuring.clock import now
from lanista.runtime.collectives.mail import Mail
from lanista.runtime.engine import Engine


@dataclass(eq=False)
class _Job:
    """A segment's work on one micro-batch."""

    segment: Segment
    part: Any
    """Its `Part`, on its own rank and until it begins. Jobs refer to each other, and so are freed late."""
    rank: int
    step: int
    number: int
    """Of the micro-batch, in the plan's table."""
    sources: "list[_Job]" = field(default_factory=list)
    targets: "list[_Job]" = field(default_factory=list)
    work: Any = None
    """Its `Pass`, on its own rank and while it is in flight."""
    actions: dict[str, Action] = field(default_factory=dict)

    @property
    def stage(self) -> int:
        return self.segment.stage

    def values_for(self, target: "_Job") -> list[Value]:
        return self.segment.exports[target.stage]

    def label(self, kind: str, target: "_Job") -> Hashable:
        return kind, self.step, self.number, self.stage, target.stage


class Executor:
    def __init__(self, table: Timetable, mail: Mail, weights: Weights, device: torch.device) -> None:
        self._table, self._mail, self._weights, self._device = table, mail, weights, device
        self._plan, self._agenda = table.plan, Agenda()
        self._engine = Engine(int(any(stage.offload for stage in self._plan.stages)), device)
        self.last_rank = self._plan.stages[-1].devices[0]
        """It runs the finales, and so learns the results."""
        self.log: list[Operation] | None = None
        """If set, it gains what this rank does, with times in ms by the machine's clock."""
        self.restart()

    def restart(self) -> None:
        """Once all is drained. The next step has fresh weights."""
        self._steps = self._parts = 0
        self._updates: dict[tuple[int, int, int], Action] = {}
        """What brings each rank each owner's weights after each step."""
        self._weights.restart()

    def submit(self, script: Script, parts: list[Part], deliver: Callable[[Any], None]) -> None:
        """Train on a batch, or without gradients, predict. A stale schedule leaves the batch in flight.

        On the last rank, `deliver` is given what the recorded pass gave.
        """
        is_training, is_stale = torch.is_grad_enabled(), self._plan.stale_weights and torch.is_grad_enabled()
        jobs = list(self._jobs(script, parts))
        for job in jobs:
            job.part = job.part if job.rank == self._mail.rank else None
            self._add_forward(job, script, deliver)
        if is_training:
            for job in reversed(jobs):
                self._add_backward(job, script)
            self._add_update(jobs)
            self._steps += 1
        self._parts += len(script.counts) * is_stale
        self.drain(self._table.start("forward", 0, self._parts) if is_stale else math.inf)
        for job in jobs:  # what is left is held by the agenda alone
            job.actions.clear()

    def drain(self, horizon: float = math.inf) -> None:
        mine = [action for action in self._agenda.due(horizon) if action.rank == self._mail.rank]
        for place, action in enumerate(mine):
            for expected in (one for later in mine[place + 1 : place + 2] for one in later.expects):
                self._mail.expect(*expected)
            action.run()
            del action.run  # it holds its job's tensors

    def close(self) -> None:
        self._engine.close(cancel=True)

    def _jobs(self, script: Script, parts: list[Part]) -> Iterator[_Job]:
        number = self._parts + len(script.counts) - 1
        finale = _Job(script.finale, parts[-1], self.last_rank, self._steps, number)
        for number, (count, part) in enumerate(zip(script.counts, parts, strict=False), self._parts):
            jobs = {script.finale.stage: finale}
            for segment in script.segments[count]:
                devices = self._plan.stages[segment.stage].devices
                jobs[segment.stage] = job = _Job(segment, part, devices[number % len(devices)], self._steps, number)
                yield job
            for job in jobs.values():
                for target in (jobs[stage] for stage in job.segment.exports if job is not finale):
                    job.targets.append(target)
                    target.sources.append(job)
        yield finale

    def _add(self, job: _Job, kind: str, start: float, run: Callable[[], Any], after: Any, expects: Any = ()) -> None:
        job.actions[kind] = self._agenda.add(Action(job.rank, start, run, expects), after)

    def _add_forward(self, job: _Job, script: Script, deliver: Callable[[Any], None]) -> None:
        weights = self._weights
        after = [source.actions["forward"] for source in job.sources]
        for owner in {weights.owners[weight] for weight in job.segment.stored if weight in weights.owners}:
            after += filter(None, [self._updates.get((job.rank, owner, job.step - 1 - weights.delays[owner]))])
        if job.segment is script.finale:
            start = AT_ONCE if script.gathers else self._table.end("backward", job.stage - 1, job.number)
            run = functools.partial(self._finale, job, script, deliver)
        else:
            start = self._table.start("forward", job.stage, job.number)
            run = functools.partial(self._forward, job, script)
        expects = [(source.rank, source.label("send", job)) for source in job.sources]
        self._add(job, "forward", start, run, after, expects)

    def _add_backward(self, job: _Job, script: Script) -> None:
        table, stage, number = self._table, job.stage, job.number
        is_finale = job.segment is script.finale
        if not _has_backward(job) or (is_finale and not script.gathers):
            return
        returning = [target for target in job.targets if _returns(job, target, script)]
        after = [job.actions["forward"], *(target.actions["backward"] for target in returning)]
        if not is_finale and self._plan.stages[stage].offload:
            self._add(job, "offloaded", table.end("offload", stage, number), lambda: job.work.shelf.wait(), after[:1])
            start, earlier = table.start("prefetch", stage, number), [job.actions["offloaded"]]
            self._add(job, "prefetch", start, lambda: job.work.shelf.prefetch(), earlier + after[1:] * script.gathers)
            after.append(job.actions["prefetch"])
        start = AT_ONCE if is_finale else table.start("backward", stage, number)
        expects = [(target.rank, job.label("return", target)) for target in returning]
        self._add(job, "backward", start, functools.partial(self._backward, job, script), after, expects)
        if not is_finale and table.has("weight", stage):
            run = functools.partial(self._weight_pass, job)
            self._add(job, "weight", table.start("weight", stage, number), run, [job.actions["backward"]])

    def _add_update(self, jobs: list[_Job]) -> None:
        weights, step, ranks, add = self._weights, self._steps, range(self._mail.size), self._agenda.add
        shared, settings = weights.shared(), weights.settings()
        done: dict[int, list[Action]] = collections.defaultdict(list)
        for job in jobs:
            done[job.rank] += job.actions.values()
        pushes = {
            (owner, holder): add(
                Action(holder, AT_ONCE, functools.partial(weights.push, step, owner, some)), done[holder]
            )
            for (owner, holder), some in shared.items()
        }
        partners = [{holder: some for (owner, holder), some in shared.items() if owner == rank} for rank in ranks]
        reductions = []
        for rank in ranks:
            after = [*done[rank], *(push for pair, push in pushes.items() if rank in pair)]
            after += filter(None, [self._updates.get((rank, rank, step - 1))])
            run = functools.partial(self._timed, "reduce", None, weights.reduce, step, partners[rank])
            reductions.append(add(Action(rank, AT_ONCE, run), after))
        for rank in ranks:
            run = functools.partial(self._timed, "update", None, weights.update, step, settings, partners[rank])
            after = reductions if weights.clips_norm else [reductions[rank]]
            self._updates[rank, rank, step] = add(Action(rank, AT_ONCE, run), after)
        for (owner, holder), some in shared.items():
            after = [self._updates[owner, owner, step], reductions[holder]]
            after += filter(None, [self._updates.get((holder, owner, step - 1))])
            run = functools.partial(weights.pull, step, owner, some)
            self._updates[holder, owner, step] = add(Action(holder, AT_ONCE, run), after)
        self._updates = {key: one for key, one in self._updates.items() if key[2] >= step - max(weights.delays)}

    def _arrivals(self, job: _Job) -> list[Arrival]:
        messages = [self._mail.receive(source.rank, source.label("send", job)) for source in job.sources]
        return [
            dict(zip(one.values_for(job), got, strict=True)) for one, got in zip(job.sources, messages, strict=True)
        ]

    def _pass(self, job: _Job, join: Any = None) -> Pass:
        part, job.part = job.part, None
        return Pass(job.segment, part, self._weights.of_step(job.step, job.segment.stored), self._device, join)

    def _forward(self, job: _Job, script: Script) -> None:
        stage, work = self._plan.stages[job.stage], self._pass(job)
        if torch.is_grad_enabled() and _has_backward(job):
            job.work, work.defers = work, self._table.has("weight", job.stage)
            work.shelf = Shelf(self._engine) if stage.offload else None
            # All parts are then in flight at once, which only GPipe has made room for.
            work.recomputes = stage.recompute or (script.gathers and self._plan.schedule != "gpipe" and not work.shelf)
        exports = self._timed("forward", job, work.forward, self._arrivals(job))
        for target in job.targets:
            self._mail.send(target.rank, job.label("send", target), [exports[one] for one in job.values_for(target)])
        if work.shelf:
            work.shelf.offload()

    def _finale(self, job: _Job, script: Script, deliver: Callable[[Any], None]) -> None:
        def join(arrivals: list[Arrival]) -> Arrival:
            results: dict[int, Arrival] = collections.defaultdict(dict)
            for number, arrival in zip(numbers, arrivals, strict=True):
                results[number] |= arrival
            return script.join(list(results.values()) or [{}] * len(script.counts))

        numbers = [source.number for source in job.sources]
        with torch.set_grad_enabled(torch.is_grad_enabled() and script.gathers):
            work = self._pass(job, join)
            exports = work.forward(self._arrivals(job))
            job.work = work if torch.is_grad_enabled() else None
        deliver(substitute(job.segment.recording.graph.result, Value, exports.__getitem__))

    def _backward(self, job: _Job, script: Script) -> None:
        work, gradients = job.work, list[Gradients]()
        for target in job.targets:
            if _returns(job, target, script):
                message = self._mail.receive(target.rank, job.label("return", target))
                gradients.append(dict(zip(job.values_for(target), message, strict=True)))
                del message
        losses = job.segment.exports.get(script.finale.stage + script.gathers, ())
        share = 1.0 if script.gathers else 1 / len(script.counts)
        gradients.append({loss: torch.full(loss.shape, share, dtype=loss.dtype) for loss in losses})
        if work.shelf:
            work.shelf.let_go()
        for source, returned in zip(job.sources, self._timed("backward", job, work.backward, gradients), strict=True):
            if _returns(source, job, script):
                self._mail.send(
                    source.rank, source.label("return", job), list(map(returned.get, source.values_for(job)))
                )
        job.work = work if work.defers else None

    def _weight_pass(self, job: _Job) -> None:
        self._timed("weight", job, job.work.weight_pass)
        job.work = None

    def _timed(self, kind: str, job: _Job | None, function: Callable[..., Any], *args: Any) -> Any:
        if self.log is None:
            return function(*args)
        start, result = now(self._device), function(*args)
        stages = [index for index, stage in enumerate(self._plan.stages) if self._mail.rank in stage.devices]
        place = (job.stage, job.number) if job else (stages[0], 0) if stages else None
        self.log += [Operation(kind, *place, start, now(self._device) - start)] if place else []
        return result


def _has_backward(job: _Job) -> bool:
    return any(value.requires_grad for value in job.segment.exported)


def _returns(source: _Job, target: _Job, script: Script) -> bool:
    """Whether a message of gradients goes back. Those in it may still be absent."""
    is_silent = (target.segment is script.finale and not script.gathers) or not _has_backward(target)
    return not is_silent and any(value.requires_grad for value in source.values_for(target))
