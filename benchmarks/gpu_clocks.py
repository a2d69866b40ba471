"""The parts of the GPU check that set what the monitor and live mode plot beside CUDA events of their own."""

import queue
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

import compile_explorer as ce
from compile_explorer.monitoring.digest import digest
from compile_explorer.present.figure import Figure
from compile_explorer.results.events import Event, Finished, Sample
from compile_explorer.sessions.session import Session
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.monitor.step_plot import steps_figure
from compile_explorer.ui.plots.figures import latencies
from compile_explorer.worker.jobs.live_job import LiveJob

HAS_CARD = torch.cuda.is_available()
STEPS, WARM_UP = 40, 4
ALLOWED = 1.1
"""How far two medians of the same step may be apart on a card. A CPU's pace wanders too much to judge."""
PLAN = ce.Plan.regional(backend="inductor", mode="reduce-overhead")


def monitor() -> dict[str, Any]:
    """A loop that queues its launches and never waits, with a change of plan in the middle."""
    model, x = _busy_model()
    marks = []
    with ce.monitor(model) as watching, torch.no_grad():
        for index in range(2 * STEPS):
            if index == STEPS:
                watching.plan = PLAN
            marks.append(_mark())
            model(x)
    own = _between(marks)
    pairs, host_ms = {}, median(step.host_ms for step in watching.steps[:STEPS])
    # A plot of the host's time alone has another name, and so fails on a card.
    plotted = _dots(steps_figure(digest(watching._recorder)), "eval (GPU)" if HAS_CARD else "eval")
    for name, start in (("eager", WARM_UP), ("plan", STEPS + WARM_UP)):
        span = range(start, start + STEPS - WARM_UP - 1)
        pairs[name] = median(ms for step, ms in plotted if step in span), median(own[at] for at in span)
    return _found(pairs, f"; the host took {host_ms:.2f} ms an eager step")


def live() -> dict[str, Any]:
    """The dots of the explorer's live plot."""
    model, x = _busy_model()
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    samples = []
    with Session(ce.Workload(model, x), warm=False) as session:
        run = session.start(LiveJob(PLAN), events.put)
        while len(samples) < STEPS:
            if isinstance(event := events.get(), Finished):
                run.wait()
            samples += [event] * isinstance(event, Sample)
    figure = latencies(Activity("live", PLAN, {}, samples=tuple(samples)))
    plotted = {name: median(ms for _, ms in _dots(figure, name)) for name in ("eager", "plan")}
    pairs = {"eager": (plotted["eager"], _own_ms(lambda: model(x)))}
    with ce.apply(model, PLAN):
        pairs["plan"] = plotted["plan"], _own_ms(lambda: model(x))
    return _found(pairs)


def _dots(figure: Figure, name: str) -> list[tuple[float, float]]:
    return [point for series in figure.series if series.tip == name for point in series.points]


def _busy_model() -> tuple[nn.Module, Tensor]:
    """Its time is the card's and not Python's, so two processes can agree on it."""
    width = 8192 if HAS_CARD else 64
    with torch.device("cuda" if HAS_CARD else "cpu"):
        blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(8))
        return nn.Sequential(*blocks).bfloat16(), torch.randn(width, width).bfloat16()


@torch.no_grad()
def _own_ms(step: Callable[[], Any]) -> float:
    times = []
    for _ in range(STEPS):
        start = _mark()
        step()
        times += _between([start, _mark()])
    return median(times[WARM_UP:])


def _mark() -> Any:
    if not HAS_CARD:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _between(marks: list[Any]) -> list[float]:
    if not HAS_CARD:
        return [1000 * (end - start) for start, end in pairwise(marks)]
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(marks)]


def _found(pairs: dict[str, tuple[float, float]], remark: str = "") -> dict[str, Any]:
    agree = all(1 / ALLOWED <= shown / own <= ALLOWED for shown, own in pairs.values())
    figures = (f"{name} {shown:.2f} ms for {own:.2f} of our own" for name, (shown, own) in pairs.items())
    return {"passed": agree or not HAS_CARD, "summary": ", ".join(figures) + remark}
