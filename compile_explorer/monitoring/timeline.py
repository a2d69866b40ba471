"""The record of a loop's steps. It keeps the latest, so its size does not grow with the run."""

import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Literal

from compile_explorer.monitoring.card_clock import CardClock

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
    """From its call of the model to the next one, compiling included. It is `device_ms` once that is known."""
    call_ms: float = 0.0
    """The part of that inside the model."""
    compiles: tuple[Compile, ...] = ()
    paused: bool = False
    """The program did something else before its next call, such as saving or waiting."""
    host_ms: float = 0.0
    """How long the program took to go through it, which on a GPU may only be to queue its work."""
    device_ms: float | None = None
    """From when a CUDA device began it to when that finished it. None until then, and on other devices."""
    is_on_card: bool = False

    @property
    def compile_s(self) -> float:
        return sum((each.seconds for each in self.compiles), 0.0)

    @property
    def is_ordinary(self) -> bool:
        """Whether its time counts in medians and plots."""
        return not (self.paused or self.compiles or (self.is_on_card and self.device_ms is None))


class Timeline:
    """Times are `time.perf_counter()`'s."""

    def __init__(self, card: CardClock) -> None:
        self.card = card
        self.ended: deque[Step] = deque(maxlen=KEPT_STEPS)
        self.compiles: deque[Compile] = deque(maxlen=KEPT_COMPILES)
        self.count = 0
        self.compile_s = 0.0
        self.open: Step | None = None
        self._started = 0.0
        self._reading = threading.Lock()
        self._gaps_ms: dict[Kind, deque[float]] = {}

    def start(self, kind: Kind, plan: int, now: float) -> Step:
        self.open = step = Step(self.count, kind, plan)
        self.count += 1
        self._started = now
        step.is_on_card = self.card.start(step)
        return step

    def end(self, now: float) -> None:
        step, self.open = self.open, None
        if step is not None:
            self.card.end()
            step.ms = step.host_ms = 1000 * (now - self._started)
            if not step.is_on_card:
                self._settle(step)
            self.ended.append(step)
            self.read_card()

    def read_card(self) -> None:
        """Any thread may, and none waits for another."""
        if not self._reading.acquire(blocking=False):
            return
        try:
            for step, whole_ms, call_ms in self.card.read():
                step.ms, step.call_ms = whole_ms, call_ms
                self._settle(step)
                step.device_ms = whole_ms
        finally:
            self._reading.release()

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
        self.read_card()
        if (step := self.open) is None:
            return list(self.ended)
        so_far_ms = 1000 * (now - self._started)
        so_far = replace(step, ms=so_far_ms, host_ms=so_far_ms)
        so_far.paused = self._is_pause(so_far)
        return [*self.ended, so_far]

    def _settle(self, step: Step) -> None:
        step.paused = self._is_pause(step)
        if step.kind not in self._gaps_ms:
            self._gaps_ms[step.kind] = deque(maxlen=9)
        self._gaps_ms[step.kind].append(step.ms - step.call_ms)

    def _is_pause(self, step: Step) -> bool:
        gap_ms = step.ms - step.call_ms
        if gap_ms > SHORTEST_PAUSE_MS and not step.compiles and (usual := self._gaps_ms.get(step.kind)):
            return gap_ms > PAUSE_OVER_USUAL * median(usual)
        return False
