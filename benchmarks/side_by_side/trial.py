"""One contender on one case, in this process. Arguments: case, contender, cache folder, file for the figures."""

import copy
import fcntl
import inspect
import json
import os
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from types import CodeType, FrameType
from typing import IO, Any
from unittest.mock import patch

import accelerate
import torch
import transformers
from torch import nn
from torch._inductor.utils import fresh_cache

import compile_explorer as ce
from benchmarks.outputs import is_close
from benchmarks.side_by_side.cases import CASES
from benchmarks.side_by_side.contenders import CONTENDERS, NESTED, TURNS
from compile_explorer.results.events import Sample
from compile_explorer.results.statistics import FEWEST_PAIRS, paired_speedup
from compile_explorer.runtime.backends import default_device
from compile_explorer.torch_private.dynamo import frames
from compile_explorer.worker.stepping.toolchain import compile_a_block
from compile_explorer.workloads.clocks import Stopwatch, synchronize

MOST_PAIRS = 200
STEPS_BEFORE_TIMING = 3
"""CUDA graphs are recorded in these."""


def run(case_name: str, contender: str, cache_folder: str, turns: IO[str]) -> dict[str, Any]:
    fcntl.flock(turns, fcntl.LOCK_SH)
    case, device = CASES[case_name], default_device()
    torch.manual_seed(0)
    # Both sides are copies: weights that are mapped from a checkpoint's file run at another pace.
    twin = copy.deepcopy(case.model()).to(device)
    inputs = {name: tensor.to(device) for name, tensor in case.inputs().items()}
    if contender == NESTED and hasattr(twin.config, "use_cache"):
        # A nested region may not write to the KV cache. Its eager twin goes without one too.
        twin.config.use_cache = False
    model = copy.deepcopy(twin)
    layers = [model.get_submodule(path) for path in ce.select(model, "@repeated")]
    layer_code = inspect.unwrap(type(layers[0]).forward).__code__
    expected = case.step(twin, inputs)
    calls = len(_eager_calls(lambda: case.step(twin, inputs), layer_code))
    if contender != "eager":
        compile_a_block(ce.Plan.full(), device)

    is_near = partial(is_close, tolerance=case.tolerance)

    def timed_ms(which: nn.Module) -> float:
        stopwatch = Stopwatch(device)
        case.step(which, inputs)
        return stopwatch.read_ms()

    # `fresh_cache` empties the caches in memory. The folder that it makes is swapped for the given one.
    with fresh_cache(), _cache_in(cache_folder):
        stopwatch = Stopwatch(device)
        model = CONTENDERS[contender][1](model, layers, case.mode)
        actual = case.step(model, inputs)
        first_call_s = stopwatch.read_ms() / 1000
        # A linked plan that has stepped aside would pass for a regional one.
        statuses = applied.status().values() if (applied := ce.applied_to(model)) else ()
        reasons = [status.not_linked for status in statuses if status.not_linked]
        if reasons:
            raise RuntimeError(reasons[0])
        is_equal = all(map(is_near, actual, expected))
        del actual, expected
        for _ in range(STEPS_BEFORE_TIMING):
            is_equal &= all(map(is_near, case.step(model, inputs), case.step(twin, inputs)))
        eager_calls = _eager_calls(lambda: case.step(model, inputs), layer_code)
        synchronize(device)
        fcntl.flock(turns, fcntl.LOCK_EX)
        samples: list[Sample] = []
        deadline, order = time.monotonic() + case.sampling_s, random.Random(0)
        while len(samples) < FEWEST_PAIRS or (time.monotonic() < deadline and len(samples) < MOST_PAIRS):
            times = {which: timed_ms(which) for which in order.sample([twin, model], 2)}
            samples.append(Sample(len(samples), eager_ms=times[twin], plan_ms=times[model]))
    speedup = paired_speedup(samples)
    return {
        "machine": machine(),
        "first_call_s": first_call_s,
        "step_ms": median(sample.plan_ms for sample in samples),
        "eager_ms": median(sample.eager_ms for sample in samples),
        "speedup": speedup.estimate,
        "interval": [speedup.low, speedup.high],
        "layers": len(layers),
        "layers_compiled": len(layers) - len(set(eager_calls)),
        "calls": calls,
        "calls_compiled": calls - len(eager_calls),
        "is_equal": is_equal,
    }


def machine() -> str:
    device = f"{os.cpu_count()} cores of {torch.cpu.get_capabilities()['cpu_name']}, no GPU"
    versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, accelerate))
    return f"{torch.cuda.get_device_name() if torch.cuda.is_available() else device}, with {versions}"


def _cache_in(folder: str) -> Any:
    return patch.dict(
        os.environ, TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=str(Path(folder, "triton"))
    )


def _eager_calls(step: Callable[[], Any], code: CodeType) -> list[int]:
    """A layer's id for each time that its own Python code runs in a step. Compiled code is another object."""
    seen = []

    def watch(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and frame.f_code is code:
            seen.append(id(frame.f_locals["self"]))

    # Dynamo would otherwise try to trace the watcher.
    frames.never_compile(watch)
    sys.setprofile(watch)
    try:
        step()
    finally:
        sys.setprofile(None)
    return seen


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    *arguments, output = sys.argv[1:]
    with Path(os.environ.get(TURNS, f"{output}.lock")).open("a") as turns:
        Path(output).write_text(json.dumps(run(*arguments, turns)))
