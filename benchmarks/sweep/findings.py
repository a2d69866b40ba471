"""Runs one step of a model eager and under `Plan.regional()`, and records what happened."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import compile_explorer as ce
from benchmarks.outputs import is_close
from compile_explorer.torch_private.trees import leaves
from tests.models import CountingBackend

TOLERANCE = 1e-4

Step = Callable[[], Any]


class EagerError(Exception):
    """The step fails with no plan applied, so it says nothing about the package."""


@dataclass(frozen=True)
class Finding:
    states: dict[str, int]
    graphs: int
    shared_graphs: int
    """Those that more than one region ran."""
    is_equal: bool
    silently_eager: list[str]
    reasons: list[str]
    """Why regions are in any state but compiled or reused."""
    recompiles: dict[str, str]
    """Why regions needed another graph, each cause with the guard that failed."""


def generation(model: Any, input_ids: torch.Tensor, tokens: int) -> Step:
    return partial(
        model.generate,
        input_ids,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )


@torch.no_grad()
def observe(model: nn.Module, step: Step, backend: CountingBackend) -> Finding:
    """A backend that has served the model before keeps its graphs, and only new ones are counted."""
    try:
        expected = _outputs(step)
    except Exception as error:
        raise EagerError(describe(error)) from error
    graphs_before = len(backend.graphs)
    calls_before: dict[str, int] = {}
    ran_eager: set[str] = set()

    def before(path: str, *_: Any) -> None:
        calls_before[path] = backend.calls

    def after(path: str, *_: Any) -> None:
        if backend.calls == calls_before[path]:
            ran_eager.add(path)

    with ce.apply(model, ce.Plan.regional(backend=backend)) as applied:
        hooks = []
        for path in applied.status():
            hooks.append(model.get_submodule(path).register_forward_pre_hook(partial(before, path)))
            hooks.append(model.get_submodule(path).register_forward_hook(partial(after, path)))
        actual = _outputs(step)
        for hook in hooks:
            hook.remove()
    statuses = applied.status()
    users = Counter(graph for status in statuses.values() for graph in status.graphs)
    unusual = [status for status in statuses.values() if status.state not in ("compiled", "reused")]
    return Finding(
        states=dict(Counter(status.state for status in statuses.values())),
        graphs=len(backend.graphs) - graphs_before,
        shared_graphs=sum(count > 1 for count in users.values()),
        is_equal=len(actual) == len(expected) > 0
        and all(map(partial(is_close, tolerance=TOLERANCE), actual, expected)),
        silently_eager=sorted(
            path for path in ran_eager if statuses[path].ran_compiled or not statuses[path].reason
        ),
        reasons=sorted({f"{status.state}: {_cause(status)}" for status in unusual}),
        recompiles={each.cause: each.guard for status in statuses.values() for each in status.recompiles},
    )


def describe(error: Exception) -> str:
    """Its first sentence, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split()).partition('. ')[0].rstrip('.')}"


def _cause(status: Any) -> str:
    if status.breaks:
        first = status.breaks[0]
        return f"`{first.source}` in {Path(first.file).name} ({first.cause.partition(':')[0]})"
    return status.reason or "the step never calls it"


def _outputs(step: Step) -> list[torch.Tensor]:
    torch.manual_seed(0)  # A few models draw random numbers even in evaluation.
    return [value for value in leaves(step()) if isinstance(value, torch.Tensor)]
