"""Small models, backends and jobs. The worker imports this module too, so it stays light."""

import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn

import compile_explorer as ce

TRACED = ce.Plan.regional(backend="aot_eager")


class Block(nn.Module):
    def __init__(self, width=16, dropout=0.0):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(torch.tanh(self.linear(x)))


SHIFT = 0.0


def shifted(x):
    return x + SHIFT


class Scaled(nn.Module):
    """What it computes depends on its class and this module, and on nothing that it holds."""

    scale = 1.0

    def activate(self, x):
        return nn.functional.gelu(x)

    def forward(self, x):
        return shifted(self.activate(x) * self.scale)


def stack(width=16, dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width, dropout) for _ in range(3)))


def rows(count=4, width=16):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count))


def stack_workload(**keywords):
    return ce.Workload(stack(), rows(), **keywords)


def states(result):
    return [status.state for status in result.regions.values()]


def changing_outputs(change):
    """A backend whose graphs give `change(output)`."""

    def backend(graph, example_inputs):
        return lambda *inputs: [change(output) for output in graph(*inputs)]

    return backend


class Log(list):
    """A trial in this process writes to this very list, and not to a copy."""

    def __reduce__(self):
        return "log"


def sleeping(seconds):
    def delay(output):
        time.sleep(seconds)
        return output

    return changing_outputs(delay)


def endless_compiler(note):
    """A backend that waits for a child process, as Inductor waits for g++. `note` gets the child's id."""

    def backend(graph, example_inputs):
        with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]) as child:
            note.write_text(str(child.pid))

    return backend


@dataclass(frozen=True)
class CallJob:
    """Gives `function(context)` from the worker."""

    function: Any
    plans = ()

    def run(self, context):
        return self.function(context)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
