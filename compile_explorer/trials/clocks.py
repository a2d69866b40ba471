"""Timing work that a device does after the call that asked for it has returned."""

import time
from typing import Any

import torch


class Stopwatch:
    """Starts when made, once the device is idle."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        synchronize(device)
        self._start = self._now()

    def read_ms(self) -> float:
        """Waits for the work that has been queued so far."""
        end = self._now()
        if self._device.type != "cuda":
            return float(end - self._start) * 1000
        end.synchronize()
        # Ratios need times above zero, and events resolve about half a microsecond.
        return max(float(self._start.elapsed_time(end)), 0.0005)

    def _now(self) -> Any:
        if self._device.type != "cuda":
            synchronize(self._device)
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
