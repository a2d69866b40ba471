"""Recording steps with torch.profiler, to split a step by kind of work."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, record_function, supported_activities

from compile_explorer.protocol.context import Context, WorkerState
from compile_explorer.results import trace
from compile_explorer.results.work_kinds import KINDS, Parts, scaled_to
from compile_explorer.torch_private.measuring.profiling import (
    ranges_around_cpp_kernels,
    start_kineto_quietly,
    unrecorded,
)
from compile_explorer.worker.stepping.steps import Steps
from compile_explorer.workloads.clocks import Stopwatch, synchronize

STEP = trace.Span.STEP.value
_MOST_BATCHES, _MOST_PASSES = 8, 5
_LARGE_PRODUCT_MS, _LARGEST_SIDE = 5, 8192


def split_step(steps: Steps, step_ms: float, recording_ms: float = 100) -> Parts:
    """Of the model as it is now. The parts add up to `step_ms`, which is a step's time without the profiler."""
    stride = -(-len(steps.batches) // _MOST_BATCHES)
    batches = range(0, len(steps.batches), stride)
    passes = max(1, min(_MOST_PASSES, int(recording_ms / step_ms / len(batches))))
    # A machine's speed wanders, so the profiler's own cost is found from steps in turns. CUPTI cannot pause.
    takes_turns = (passes > 1 or stride > 1) and steps.subject.device.type == "cpu"
    plain_ms = []
    with recording(steps) as recorded:
        for _ in range(passes):
            if takes_turns:
                with unrecorded():
                    plain_ms.append(fmean(record_step(steps, index) for index in batches))
            for index in batches:
                record_step(steps, index)
    events = recorded["traceEvents"]
    ranges, found = step_ranges(events), []
    for first in range(0, len(ranges), len(batches)):
        reading = trace.read(events, ranges[first : first + len(batches)], {})
        found.append(reading.step_parts(min(plain_ms or [step_ms])))
    # Another process that takes the core away only ever adds time, to whichever operation it meets.
    return scaled_to({kind: min(parts[kind] for parts in found) for kind in KINDS}, step_ms)


@contextmanager
def recording(steps: Steps, *, shapes: bool = False) -> Iterator[dict[str, Any]]:
    """Gives a dictionary that holds the trace afterwards."""
    device, recorded = steps.subject.device, dict[str, Any]()
    retire_after_profiling(steps.context, device)
    wanted = [a for a in supported_activities() if a is ProfilerActivity.CPU or a.name == device.type.upper()]
    start_kineto_quietly()
    with (
        ranges_around_cpp_kernels(),
        torch.profiler.profile(activities=wanted, record_shapes=shapes) as profiler,
    ):
        with record_function("start"):  # The profiler's own start would be charged to the first step.
            torch.zeros(1, device=device)
            synchronize(device)
        yield recorded
    with tempfile.TemporaryDirectory(prefix="compile-explorer-") as folder:
        file = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(file))
        recorded.update(json.loads(file.read_bytes(), strict=False))
    recorded.pop("traceName", None)


def record_step(steps: Steps, index: int) -> float:
    """One step in a range of its own, with another up to the first new token. Gives its milliseconds."""
    steps.context.check_cancelled()
    arguments, stopwatch = steps.arguments(index), Stopwatch(*steps.subject.devices)
    with record_function(STEP), ExitStack() as first_token:

        def on_token(tokens: Tensor, scores: Tensor) -> Tensor:
            first_token.close()
            return scores

        if steps.workload.kind == "generate":
            first_token.enter_context(record_function(trace.Span.FIRST_TOKEN.value))
        steps.step(*arguments, on_token=on_token)
        return stopwatch.read_ms()


def step_ranges(events: list[trace.TraceEvent]) -> list[trace.TraceEvent]:
    found = (e for e in events if e.get("cat") == trace.RANGE and e["name"] == STEP)
    return sorted(found, key=lambda event: event["ts"])


def retire_after_profiling(context: Context, device: torch.device) -> None:
    """CUPTI stays attached and slows each launch. Eager has more of those, so later plans would look better."""
    if device.type != "cuda":
        return
    if context.worker.in_process:
        WorkerState.has_profiled_cuda = True
    else:
        context.worker.is_unfit = True


def large_product_gflops(device: torch.device, dtype: torch.dtype) -> float:
    """The rate of a square product that is large enough to keep this device busy."""
    side = 128
    while True:
        # It draws no random number, since the generators may be the user's.
        matrix = torch.linspace(-1, 1, side * side, device=device).to(dtype).view(side, side)
        output, times_ms = torch.empty_like(matrix), []
        for _ in range(4):
            stopwatch = Stopwatch(device)
            torch.mm(matrix, matrix, out=output)
            times_ms.append(stopwatch.read_ms())
        if min(times_ms) > _LARGE_PRODUCT_MS or side >= _LARGEST_SIDE:
            return 2 * side**3 / min(times_ms) / 1e6
        side *= 2
