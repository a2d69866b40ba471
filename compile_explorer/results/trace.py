"""Reading torch.profiler's trace: whose time is it, and what kind of work?

Forward time belongs to the module's range. A backward operation has the sequence number of the forward
operation that it belongs to, and a kernel has the correlation number of the call that launched it.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from compile_explorer.results.work_kinds import (
    KINDS,
    LIBRARY,
    Parts,
    WorkKind,
    flops_of,
    kind_of_kernel,
    kind_of_operator,
    scaled_to,
    total_ms,
)

TraceEvent = dict[str, Any]
MODULE = "compile_explorer.module"
"""The category of a module's range. Its `args` hold the path."""
RANGE = "user_annotation"
_BACKWARD = "autograd::engine::evaluate_function"
_LAUNCHES = ("cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver")
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
# A range that Python opens costs about as much as recording ten operators.
_WEIGHTS = {MODULE: 10, RANGE: 10}
# What recording one operator can cost. Beyond these, a difference between two steps is the machine's noise.
_LEAST_EVENT_MS, _MOST_EVENT_MS = 0.0004, 0.002


class Span(Enum):
    """A part of the step that is no module, with how the name of its range starts."""

    STEP = "whole step"
    FIRST_TOKEN = "first token"
    OPTIMIZER = "Optimizer."


Owner = str | Span


@dataclass
class Tally:
    """What an owner, and all that it calls, took as it was recorded."""

    pieces: list[tuple[WorkKind, float, float]] = field(default_factory=list)
    """The host's milliseconds by place in the step, each with its kind and its number of events."""
    device_ms: dict[WorkKind, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    kernels: int = 0

    @property
    def host_ms(self) -> Parts:
        return {kind: sum(ms for own, ms, _ in self.pieces if own == kind) for kind in KINDS}


@dataclass
class Reading:
    """Sums over some recorded steps."""

    steps: int
    recorded_ms: float
    on_device: bool
    tallies: dict[Owner, Tally] = field(default_factory=lambda: defaultdict(Tally))
    calls: Counter[str] = field(default_factory=Counter)
    flops: list[float | None] = field(default_factory=list)
    """Of each product and convolution."""
    has_backward: bool = False
    backward_ranges: list[TraceEvent] = field(default_factory=list)
    """New events, which name the module of each backward operation."""

    def event_ms(self, step_ms: float) -> float:
        """What the profiler added for each event, given a step's time without it."""
        step = self.tallies[Span.STEP]
        excess = (self.recorded_ms - step_ms * self.steps) / (sum(events for *_, events in step.pieces) or 1)
        return min(max(excess, _LEAST_EVENT_MS), _MOST_EVENT_MS)

    def step_parts(self, step_ms: float) -> Parts:
        """They add up to `step_ms`. On a GPU, overhead is the time in which it ran nothing."""
        parts = self._unscaled(Span.STEP, self.event_ms(step_ms))
        if self.on_device:
            parts["overhead"] = max(0.0, step_ms * self.steps - total_ms(self.tallies[Span.STEP].device_ms))
        return scaled_to(parts, step_ms)

    def shares_of(self, parts: Parts) -> dict[Owner, Parts]:
        """Each owner gets the share of a kind of work that it has in the recording."""
        event_ms = self.event_ms(total_ms(parts))
        found = {owner: self._unscaled(owner, event_ms) for owner in self.tallies}
        step = found[Span.STEP]
        return {
            owner: {kind: parts[kind] * min(1.0, own[kind] / (step[kind] or 1)) for kind in KINDS}
            for owner, own in found.items()
        }

    def _unscaled(self, owner: Owner, event_ms: float) -> Parts:
        tally = self.tallies[owner]
        if self.on_device:  # The card waits for whoever keeps the host busy.
            return tally.device_ms | {"overhead": total_ms(tally.host_ms)}
        # However cheap an operation is, recording it does not explain all its time. That floor is set for each
        # place, or the modules would add up to more than what holds them.
        parts = dict.fromkeys(KINDS, 0.0)
        for kind, ms, events in tally.pieces:
            parts[kind] += max(ms - event_ms * events, ms / 4)
        return parts


class _Place(NamedTuple):
    """Where in the step an event lies."""

    path: str | None = None
    modules: frozenset[str] = frozenset()
    """The module of `path`, and those that it runs in."""
    spans: frozenset[Span] = frozenset({Span.STEP})
    kind: WorkKind = "overhead"
    in_backward: bool = False


def has_kernels(events: Sequence[TraceEvent]) -> bool:
    return any(event.get("cat") == "kernel" for event in events)


def read(
    events: Sequence[TraceEvent], steps: Sequence[TraceEvent], ancestors: Mapping[str, Sequence[str]]
) -> Reading:
    """`steps` are the ranges to read, in order."""
    spans, steps_us = _within(events, steps), sum(step["dur"] for step in steps)
    reading = Reading(len(steps), steps_us / 1000, has_kernels(events))
    called = {span["args"]["path"] for span in spans if span["cat"] == MODULE}
    places: dict[int, _Place] = {}
    forward_places: dict[int, _Place] = {}
    launchers: dict[int, _Place] = {}
    host_us: dict[_Place, float] = defaultdict(float, {_Place(): steps_us})
    recorded: dict[_Place, float] = defaultdict(float)

    for span, parent in _with_parents(spans):
        name, arguments = span["name"], span.get("args", {})
        place = outer = places.get(id(parent), _Place())
        number = arguments.get("Sequence number")
        if span["cat"] == MODULE:
            path = arguments["path"]
            # A shared module is charged to its caller, and a checkpoint's recomputation to its own place.
            follows_caller = outer.path is not None and not outer.in_backward
            above = {p for p in ancestors[path] if not (follows_caller and p in called)}
            modules = frozenset({path, *above, *(outer.modules if follows_caller else ())})
            place = outer._replace(path=path, modules=modules)
            reading.calls[path] += 1
        elif span["cat"] == RANGE:
            place = outer._replace(spans=outer.spans | {s for s in Span if name.startswith(s.value)})
        elif span["cat"] in _LAUNCHES:
            launchers[arguments.get("correlation")] = place
        elif outer.in_backward:
            pass
        elif name.startswith(_BACKWARD):
            forward = forward_places.get(number, outer)
            owner = outer if forward.path is None else forward
            place = outer._replace(path=owner.path, modules=owner.modules, in_backward=True)
            reading.has_backward = True
            if place.path is not None:
                reading.backward_ranges.append(
                    {key: span[key] for key in ("ph", "pid", "tid", "ts", "dur")}
                    | {"cat": MODULE + ".backward", "name": f"{place.path or '@root'} backward"}
                )
        elif number is not None:
            # The number moves on once an operation has made a node, so the last to have it is the one.
            forward_places[number] = place
        # What a library's operator calls, such as a copy of its bias, is part of it.
        if span["cat"] == "cpu_op" and outer.kind not in LIBRARY:
            place = place._replace(kind=kind_of_operator(name))
            if place.kind in ("products", "convolutions"):
                reading.flops.append(flops_of(name, arguments))
        places[id(span)] = place
        host_us[outer] -= span["dur"]
        host_us[place] += 0 if name.endswith("Synchronize") else span["dur"]
        for half in (outer, place):
            recorded[half] += _WEIGHTS.get(span["cat"], 1) / 2

    for place, spent_us in host_us.items():
        for tally in _tallies(reading, place):
            tally.pieces.append((place.kind, max(0.0, spent_us) / 1000, recorded[place]))
    for event in events:
        if event.get("cat") in _DEVICE_WORK and (found := launchers.get(event["args"].get("correlation"))):
            kind = found.kind if found.kind in (*LIBRARY, "copies") else kind_of_kernel(event["name"])
            for tally in _tallies(reading, found):
                tally.device_ms[kind] += event["dur"] / 1000
                tally.kernels += event["cat"] == "kernel"
    return reading


def _tallies(reading: Reading, place: _Place) -> list[Tally]:
    owners: list[Owner] = [*place.modules, *place.spans]
    return [reading.tallies[owner] for owner in owners]


def _within(events: Sequence[TraceEvent], steps: Sequence[TraceEvent]) -> list[TraceEvent]:
    starts, own = [step["ts"] for step in steps], set(map(id, steps))
    return [
        event
        for event in events
        if event.get("cat") in (MODULE, RANGE, "cpu_op", *_LAUNCHES) and event.get("ph") == "X"
        if (at := bisect_right(starts, event["ts"])) and event["ts"] < _end(steps[at - 1])
        if id(event) not in own
    ]


def _with_parents(spans: Sequence[TraceEvent]) -> Iterator[tuple[TraceEvent, TraceEvent | None]]:
    """In order of time, each with the span of its thread that it lies in."""
    stacks: dict[Any, list[TraceEvent]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        stack = stacks[span["pid"], span["tid"]]
        # By its middle, since neighbours' ends are rounded.
        while stack and _end(stack[-1]) < span["ts"] + span["dur"] / 2:
            stack.pop()
        yield span, stack[-1] if stack else None
        stack.append(span)


def _end(span: TraceEvent) -> float:
    return float(span["ts"] + span["dur"])
