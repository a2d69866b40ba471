"""How much memory a loop holds as its model's call returns, which in training is close to the peak."""

from math import inf
from typing import NamedTuple

import psutil
import torch

from compile_explorer.monitoring.guard import log

_EVERY_S = 0.2
_MOST_READINGS = 200


class Reading(NamedTuple):
    step: int
    used: int
    """Bytes in a card's tensors, or else those that the process has resident."""
    reserved: int | None
    """Bytes that torch's allocator holds on the card."""


class MemoryLog:
    """It keeps the highest reading of each stretch of steps, and the stretches grow with the run."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self.next_time = 0.0
        self._stretch = 1
        self._process = psutil.Process()

    def read(self, step: int, card: torch.device | None, now: float) -> None:
        """The allocator's counters are on the host, so this waits for no card."""
        self.next_time = now + _EVERY_S
        try:
            self._add(self.readings, Reading(step, *self._bytes(card)))
        except (
            RuntimeError,
            psutil.Error,
        ) as error:  # An allocator that was plugged into torch keeps no counters.
            self.next_time = inf
            log.warning("The monitor cannot read the memory in use, and plots none from here on: %s", error)
        while len(self.readings) > _MOST_READINGS:
            self._stretch *= 2
            fewer: list[Reading] = []
            for reading in self.readings:
                self._add(fewer, reading)
            self.readings = fewer

    def _bytes(self, card: torch.device | None) -> tuple[int, int | None]:
        if card is None:
            return self._process.memory_info().rss, None
        counters = torch.cuda.memory_stats_as_nested_dict(card)
        return counters["allocated_bytes"]["all"]["current"], counters["reserved_bytes"]["all"]["current"]

    def _add(self, readings: list[Reading], new: Reading) -> None:
        if readings and (readings[-1].reserved is None) != (new.reserved is None):
            readings.clear()  # The model has moved to the card, or off it.
        if not readings or readings[-1].step // self._stretch != new.step // self._stretch:
            readings.append(new)
        elif new.used >= readings[-1].used:
            readings[-1] = new
