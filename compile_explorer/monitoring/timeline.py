"""The record of a loop: its latest steps, and a summary of all. Its size does not grow with the run."""

import threading
from collections import deque
from dataclasses import replace
from itertools import islice, takewhile
from statistics import median

from compile_explorer.monitoring.card_clock import CardClock
from compile_explorer.monitoring.memory import MemoryLog
from compile_explorer.monitoring.step import Compile, Kind, Step
from compile_explorer.monitoring.totals import Totals

KEPT_STEPS, KEPT_COMPILES = 10_000, 1000
SHORTEST_PAUSE_MS, PAUSE_OVER_USUAL = 1000.0, 10
_SUM_EVERY, _NOT_YET_SUMMED = 256, 64
"""A late backward still changes the kind of one of the newest steps."""


class Timeline:
    """Times are `time.perf_counter()`'s."""

    def __init__(self, card: CardClock) -> None:
        self.card, self.memory = card, MemoryLog()
        self.ended: deque[Step] = deque(maxlen=KEPT_STEPS)
        self.compiles: deque[Compile] = deque(maxlen=KEPT_COMPILES)
        self.count = self.steps_with_compiles = 0
        self.compile_s = 0.0
        self.open: Step | None = None
        self._started = 0.0
        self._reading = threading.Lock()
        self._summed: tuple[Totals, list[Step]] = (Totals(), [])
        """With the ended steps that it lacks. They are replaced as one, since other threads read them."""

    def start(self, kind: Kind, plan: int, now: float) -> Step:
        self.open = step = Step(self.count, kind, plan, {})
        self.count += 1
        self._started = now
        step.is_on_card = self.card.start(step)
        return step

    def end(self, now: float) -> None:
        step, self.open = self.open, None
        if step is None:
            return
        step.ms = step.host_ms = ms = 1000.0 * (now - self._started)
        self.ended.append(step)
        self._summed[1].append(step)
        if step.is_on_card:
            self.card.end()
            self.read_card()
        elif ms > SHORTEST_PAUSE_MS:
            step.paused = self._is_pause(step)
        if not self.count % _SUM_EVERY:
            self._sum()

    def read_card(self) -> None:
        """Any thread may, and none waits for another."""
        if not self._reading.acquire(blocking=False):
            return
        try:
            for step, whole_ms, call_ms, waited in self.card.read():
                step.ms, step.call_ms, step.card_waited = whole_ms, call_ms, waited
                step.paused = self._is_pause(step)
                step.device_ms = whole_ms
        finally:
            self._reading.release()

    def leave_out(self, seconds: float) -> None:
        """Of the open step, since the monitor itself took them."""
        self._started += seconds

    def add_compile(self, path: str, cause: str, seconds: float) -> None:
        found = Compile(max(self.count - 1, 0), path, cause, seconds)
        self.steps_with_compiles += not self.compiles or self.compiles[-1].step != found.step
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

    def totals(self) -> Totals:
        """Of every step that has ended."""
        self.read_card()
        totals, rest = self._summed
        return totals.plus(rest.copy())

    def _sum(self) -> None:
        totals, rest = self._summed
        self.read_card()
        unread = self.card.oldest_unread()
        final = list(takewhile(lambda step: step is not unread, rest[:-_NOT_YET_SUMMED]))
        self._summed = totals.plus(final), rest[len(final) :]

    def _is_pause(self, step: Step) -> bool:
        if (gap_ms := step.ms - step.call_ms) <= SHORTEST_PAUSE_MS or step.compiles:
            return False
        alike = (s for s in reversed(self.ended.copy()) if s.kind == step.kind and s.index < step.index)
        usual = [each.ms - each.call_ms for each in islice(alike, 9)]
        return bool(usual) and gap_ms > PAUSE_OVER_USUAL * median(usual)
