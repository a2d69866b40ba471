"""What `ce.monitor` costs: python -m benchmarks.monitor_overhead [--part step|memory|plots]

Times are set against those of a twin that is not watched. Run it on a quiet machine.
"""

import argparse
import copy
import gc
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from statistics import median

import psutil
import torch
from torch import Tensor, nn

import compile_explorer as ce
from scripts.jupyter_browser import jupyter_in_chromium

_SETUP = """
import copy, json, time, torch, compile_explorer as ce
from benchmarks.monitor_overhead import twenty_ms_loop
model, twin, seconds_for = twenty_ms_loop()
monitor = ce.monitor(model)
monitor
"""
_ROUNDS = """
from benchmarks.drawing_time import DrawingTime
drawing, listeners = DrawingTime(), monitor._recorder.between_steps
listeners[:] = map(drawing.wrapped, listeners)
rounds = [(seconds_for(model), seconds_for(twin)) for _ in range(5)]
print(json.dumps([drawing.seconds(), rounds]))
"""


class Tiny(nn.Module):
    """Called and answering as a Hugging Face model does."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, inputs: Tensor, attention_mask: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.linear(inputs)
        return {"loss": logits.sum(), "logits": logits}


BATCH = dict.fromkeys(("inputs", "attention_mask", "labels"), torch.ones(2, 4))


def train(model: nn.Module) -> None:
    model(**BATCH)["loss"].backward()


@torch.no_grad()
def evaluate(model: nn.Module) -> None:
    model(**BATCH)


def _us_a_step(step: Callable[[nn.Module], None], model: nn.Module) -> float:
    """The thread's processor time, to which other programs add little. A round holds one summing of the steps."""
    started = time.thread_time()
    for _ in range(256):
        step(model)
    return 1e6 * (time.thread_time() - started) / 256


def step_part() -> None:
    cases = {
        "a training step": (train, True),
        "an evaluation step": (evaluate, False),
        "a training step in eval mode, whose backward is hooked": (train, False),
    }
    model, twin = Tiny(), Tiny()
    with ce.monitor(model):
        for name, (step, is_training) in cases.items():
            model.train(is_training)
            added = median(_us_a_step(step, model) - _us_a_step(step, twin) for _ in range(101))
            print(f"Added to {name}: {added:.1f} µs (target: under 25)")


def memory_part() -> None:
    def mebibytes_after(steps: int) -> float:
        for _ in range(steps):
            train(model)
        gc.collect()
        return psutil.Process().memory_info().rss / 2**20

    with ce.monitor(model := Tiny()):
        early, late = mebibytes_after(50_000), mebibytes_after(250_000)
    print(f"Memory after 50,000 steps: {early:.1f} MiB; after 300,000: {late:.1f} MiB (target: flat)")


def twenty_ms_loop() -> tuple[nn.Module, nn.Module, Callable[[nn.Module], float]]:
    """The rows are chosen so that a training step takes 20 ms here. A round is 300 steps."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(12)))

    def seconds_for(which: nn.Module, steps: int = 300) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            which(rows).sum().backward()
        return time.perf_counter() - started

    rows = torch.randn(512, 256)
    for _ in range(3):
        rows = torch.randn(round(len(rows) * 0.4 / seconds_for(model, 20)), 256)
    return model, copy.deepcopy(model), seconds_for


def _page_seconds() -> float:
    """The processor time of the browser and the server so far."""
    seconds = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # The browser's helpers come and go.
            seconds += 0 if "ipykernel_launcher" in process.cmdline() else sum(process.cpu_times()[:2])
    return seconds


def plots_part() -> None:
    with jupyter_in_chromium() as jupyter:
        jupyter.open("monitor.ipynb")
        jupyter.python(f"import sys; sys.path[:0] = {json.dumps(sys.path[:1])}")
        monitor = jupyter.run_cell(_SETUP)
        jupyter.run_cell("seconds_for(model, 500)", 1)
        monitor.locator(".ce-figure-steps .ce-plot-key").first.wait_for()
        page_s = -_page_seconds()
        cell = jupyter.run_cell(_ROUNDS, 1)
        page_s += _page_seconds()
        kernel_s, rounds = json.loads(cell.locator(".jp-OutputArea").inner_text())
    watched_s, ratios = sum(watched for watched, _ in rounds), [watched / plain for watched, plain in rounds]
    print(
        f"Processor time, of the watched 20 ms steps: {kernel_s / watched_s:.2%} in the kernel (target: under 1%), "
        f"and {page_s / watched_s:.1%} in the browser and the server, all that they did meanwhile included"
    )
    print(
        f"A round with plots over one without, the browser's work included: {median(ratios):.2f}× "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    parts = {"step": step_part, "memory": memory_part, "plots": plots_part}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts)
    chosen = parser.parse_args().part
    for part in [parts[chosen]] if chosen else parts.values():
        part()
