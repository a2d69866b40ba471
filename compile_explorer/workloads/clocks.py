"""Timing work that a device does after the call that asked for it has returned."""

import time
from typing import Any

import torch


class Stopwatch:
    """Starts when made, once the devices are idle."""

    def __init__(self, device: torch.device, *others: torch.device) -> None:
        self._device, self._others = device, others
        synchronize(device, *others)
        self._start: Any = self._record() if device.type == "cuda" else time.perf_counter()

    def read_ms(self) -> float:
        """Waits for the work that has been queued so far."""
        synchronize(*self._others)
        if self._device.type != "cuda":
            synchronize(self._device)
            return float(time.perf_counter() - self._start) * 1000
        end = self._record()
        end.synchronize()
        # Ratios need times above zero, and events resolve about half a microsecond.
        return max(float(self._start.elapsed_time(end)), 0.0005)

    def _record(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def synchronize(*devices: torch.device) -> None:
    for device in devices:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
