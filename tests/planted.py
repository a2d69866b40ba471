"""Models and backends whose costs are known, so that the right ranking is too. Workers import this."""

import os
import random
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import compile_explorer as ce

SAMPLE = Path(__file__).parent / "results" / "samples" / "comparison_1.json"
HOSTILE = "<img src=x onerror=alert(1)> a'\"b\\ $\\frac$ \x1b[2J"

clock = None
"""Set by the `planted_clock` fixture. A worker has none: patching `spend` would keep trials out of it."""


def spend(seconds):
    """What a step costs. Under the `planted_clock` fixture, no real time passes."""
    (clock.spend if clock else time.sleep)(seconds)


class Clock:
    """It counts what steps `spend`, with a little seeded noise, so a busy machine changes no ranking."""

    def __init__(self):
        self._now, self._noise = 0.0, random.Random(0)

    def __reduce__(self):
        """A trial's steps spend on this very clock, and not on a copy."""
        return "clock"

    def spend(self, seconds):
        self._now += seconds

    def perf_counter(self):
        self._now += self._noise.uniform(1e-5, 2e-5)
        return self._now


class Waiting(nn.Module):
    """Waits in eager only, so any backend makes it quicker by that much."""

    def __init__(self, eager_s=0.01, width=8):
        super().__init__()
        self.eager_s = eager_s
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        if not torch.compiler.is_compiling():
            spend(self.eager_s)
        return x + torch.tanh(self.linear(x))


def waiting_stack(blocks=3):
    torch.manual_seed(0)
    return nn.Sequential(*(Waiting() for _ in range(blocks)))


def waiting_workload():
    return ce.Workload(waiting_stack(), torch.ones(2, 8))


def backend(name, *, compile_s=0.0, step_s=0.0, error=0.0, scratch_floats=0):
    """It spends `step_s` and `compile_s` for each block in a graph."""

    def compile_graph(graph, example_inputs):
        blocks = sum(node.target is torch.tanh for node in graph.graph.nodes)
        time.sleep(compile_s * blocks)

        def run(*inputs):
            spend(step_s * blocks)
            torch.empty(scratch_floats)
            return [output + error for output in graph(*inputs)]

        return run

    compile_graph.__name__ = name
    return compile_graph


def refusing(graph, example_inputs):
    raise RuntimeError("no such kernel")


def crashing(graph, example_inputs):
    os._exit(7)


def result(compile_s, speedup, *, eager_ms=100.0, **changes):
    """A real result with other figures."""
    figures = {
        "verdict": "faster" if speedup > 1 else "slower",
        "compile_s": compile_s,
        "speedup": speedup,
        "speedup_interval": (speedup * 0.99, speedup * 1.01),
        "eager_step_ms": eager_ms,
        "step_ms": eager_ms / speedup,
        "break_even_steps": round(1000 * compile_s / (eager_ms - eager_ms / speedup))
        if speedup > 1
        else None,
    }
    return replace(ce.Comparison.load(SAMPLE)["regional"], **figures | changes)
