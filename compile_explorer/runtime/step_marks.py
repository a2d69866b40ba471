"""What happens once for each step: its NVTX range, and the mark that CUDA graphs need."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from compile_explorer.runtime import nvtx_ranges
from compile_explorer.runtime.stand_in import Handler


class StepMarks:
    """A step is one call of the model, unless the user draws it wider with `applied.step()`."""

    def __init__(self, nvtx: bool, cuda_graphs: bool) -> None:
        self.is_needed = nvtx or cuda_graphs
        self._nvtx = nvtx
        self._cuda_graphs = cuda_graphs
        self._thread = threading.local()

    @contextmanager
    def step(self) -> Iterator[None]:
        if getattr(self._thread, "in_step", False):
            yield
            return
        if self._cuda_graphs:
            # Unmarked, each region's call would count as a new step and free its predecessor's memory.
            torch.compiler.cudagraph_mark_step_begin()
        self._thread.in_step = True
        try:
            with nvtx_ranges.named_range(nvtx_ranges.STEP) if self._nvtx else nullcontext():
                yield
        finally:
            self._thread.in_step = False


class StepHandler:
    """Runs the model's `forward` as a step: through `region` where the model is one, and else eager."""

    def __init__(self, marks: StepMarks, forward: Callable[..., Any], region: Handler | None) -> None:
        self._marks = marks
        self._forward = forward
        self._region = region

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._marks.step():
            return self._region.run(args, kwargs) if self._region else self._forward(*args, **kwargs)

    def traced(self) -> None:
        """An enclosing `torch.compile` marks its own steps."""
        if self._region:
            self._region.traced()

    def follow(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
