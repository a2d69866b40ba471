"""The record of a loop's steps. It keeps the latest, so its size does not grow with the run."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Literal

Kind = Literal["train", "eval", "generate"]
Shapes = Mapping[str, tuple[int, ...]]

KEPT_STEPS, KEPT_COMPILES = 10_000, 1000
SHORTEST_PAUSE_MS, PAUSE_OVER_USUAL = 1000, 10


@dataclass(frozen=True)
class Compile:
    step: int
    path: str
    cause: str
    seconds: float


@dataclass(slots=True)
class Step:
    index: int
    kind: Kind
    plan: int
    """The number of the plan that it ran under, from 1."""
    shapes: Shapes = field(default_factory=dict)
    """Of the tensors that the model was called with, by argument."""
    ms: float = 0.0
    """From its call of the model to the next one, compiling included."""
    call_ms: float = 0.0
    """The part of that inside the model."""
    compiles: tuple[Compile, ...] = ()
    paused: bool = False
    """The program did something else before its next call, such as saving or waiting."""

    @property
    def compile_s(self) -> float:
        return sum((each.seconds for each in self.compiles), 0.0)

    @property
    def is_ordinary(self) -> bool:
        """Whether its time counts in medians and plots."""
        return not (self.paused or self.compiles)


class Timeline:
    """Times are `time.perf_counter()`'s."""

    def __init__(self) -> None:
        self.ended: deque[Step] = deque(maxlen=KEPT_STEPS)
        self.compiles: deque[Compile] = deque(maxlen=KEPT_COMPILES)
        self.count = 0
        self.compile_s = 0.0
        self.open: Step | None = None
        self._started = 0.0
        self._gaps_ms: dict[Kind, deque[float]] = {}

    def start(self, kind: Kind, plan: int, shapes: Shapes, now: float) -> Step:
        self.open = step = Step(self.count, kind, plan, shapes)
        self.count += 1
        self._started = now
        return step

    def end(self, now: float) -> None:
        step, self.open = self.open, None
        if step is not None:
            gap_ms = self._measure(step, now)
            if step.kind not in self._gaps_ms:
                self._gaps_ms[step.kind] = deque(maxlen=9)
            self._gaps_ms[step.kind].append(gap_ms)
            self.ended.append(step)

    def leave_out(self, seconds: float) -> None:
        """Of the open step, since the monitor itself took them."""
        self._started += seconds

    def add_compile(self, path: str, cause: str, seconds: float) -> None:
        found = Compile(max(self.count - 1, 0), path, cause, seconds)
        self.compiles.append(found)
        self.compile_s += seconds
        if step := self.open:
            step.compiles += (found,)

    def steps(self, now: float) -> list[Step]:
        """With the open step, as far as it has come."""
        if (step := self.open) is None:
            return list(self.ended)
        self._measure(so_far := replace(step), now)
        return [*self.ended, so_far]

    def _measure(self, step: Step, now: float) -> float:
        """Gives the time outside the model."""
        step.ms = 1000 * (now - self._started)
        gap_ms = step.ms - step.call_ms
        if gap_ms > SHORTEST_PAUSE_MS and not step.compiles and (usual := self._gaps_ms.get(step.kind)):
            step.paused = gap_ms > PAUSE_OVER_USUAL * median(usual)
        return gap_ms
