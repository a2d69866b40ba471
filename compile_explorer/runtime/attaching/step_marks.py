"""What happens once for each step: its NVTX range, and its bounds for CUDA graphs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from compile_explorer.runtime import cuda_graphs, nvtx_ranges
from compile_explorer.runtime.attaching.forward_wrapper import Handler


class StepMarks:
    """A step is one call of the model, unless the user draws it wider with `applied.step()`."""

    def __init__(self, nvtx: bool, has_cuda_graphs: bool) -> None:
        self.is_needed = nvtx or has_cuda_graphs
        self._nvtx = nvtx
        self._thread = threading.local()

    @contextmanager
    def step(self) -> Iterator[None]:
        if getattr(self._thread, "in_step", False):
            yield
            return
        self._thread.in_step = True
        try:
            with (
                cuda_graphs.one_step(),
                nvtx_ranges.named_range(nvtx_ranges.STEP) if self._nvtx else nullcontext(),
            ):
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
        with self._marks.step(), cuda_graphs.one_chain():
            return self._region.run(args, kwargs) if self._region else self._forward(*args, **kwargs)

    def traced(self) -> None:
        """An enclosing `torch.compile` marks its own steps."""
        if self._region:
            self._region.traced()

    def follow(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
