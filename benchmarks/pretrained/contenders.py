"""The ways to run a pretrained model. Each gives its step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import compile_explorer as ce
from benchmarks.pretrained import by_hand
from benchmarks.pretrained.cases import Case

Step = Callable[[], Tensor]
LONG_JOB = 10_000_000
"""So many steps that tune ranks by a step's time."""


@dataclass
class Entry:
    case: Case
    model: nn.Module
    inputs: dict[str, Any]
    pick: str = ""

    def step(self, model: nn.Module | None = None) -> Step:
        return partial(self.case.step, model or self.model, self.inputs)


def whole(entry: Entry, mode: str | None = None) -> Step:
    entry.model.compile(mode=mode)  # In place, or `generate` would call the eager model.
    return entry.step()


def whole_frozen(entry: Entry) -> Step:
    torch._inductor.config.freezing = True
    return whole(entry, "max-autotune")


def accelerate(entry: Entry) -> Step:
    from accelerate.utils import compile_regions

    return entry.step(compile_regions(entry.model))


def onnx_runtime(entry: Entry) -> Step:
    return (by_hand.generate if entry.case.generates else by_hand.forward)(entry.model, entry.inputs)


def planned(plan: ce.Plan, entry: Entry) -> Step:
    ce.apply(entry.model, plan)
    return entry.step()


def tuned(entry: Entry) -> Step:
    tuning = ce.tune(entry.case.workload(entry.model, entry.inputs), LONG_JOB, progress=False)
    print(tuning, flush=True)
    entry.pick = tuning.name
    return planned(tuning.plan, entry)


PEERS: dict[str, tuple[str, Callable[[Entry], Step]]] = {
    "eager": ("eager", Entry.step),
    "whole": ("`torch.compile`", whole),
    "frozen": ("The same, frozen and autotuned", whole_frozen),
    "accelerate": ("accelerate", accelerate),
    "by-hand": ("ONNX Runtime by hand", onnx_runtime),
}
CONTENDERS = PEERS | {
    "tune": ("`ce.tune`", tuned),
    "linked-frozen": (
        "Linked, frozen and autotuned",
        partial(planned, ce.Plan.linked(freeze_weights=True, mode="max-autotune")),
    ),
}
USUAL = list(CONTENDERS)
CONTENDERS |= {
    name: (f"`{name}`", partial(planned, plan))
    for name, plan in {
        "regional": ce.Plan.regional(),
        "linked": ce.Plan.linked(),
        "full": ce.Plan.full(),
        "linked-packed": ce.Plan.linked(freeze_weights=True),
        "regional-frozen": ce.Plan.regional(freeze_weights=True, mode="max-autotune"),
        "linked-onnxruntime": ce.Plan.linked(backend="onnxruntime"),
        "full-onnxruntime": ce.Plan.full(backend="onnxruntime"),
    }.items()
}
