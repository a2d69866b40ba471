"""What this torch lets us do. Private names come and go, so each user of them is loaded late, and checked."""

import os
from functools import cache
from importlib import import_module
from typing import Any

import torch

from compile_explorer.errors import BackendError, did_you_mean
from compile_explorer.torch_private.required import one_line

TESTED_TORCH = "2.11 to 2.16"
DISABLE_VARIABLE = "COMPILE_EXPLORER_DISABLE"
OPTIMISATIONS = {
    "shortcut": "optimisations.shortcuts",
    "kernel_batching": "optimisations.kernel_batches",
    "cache_view": "optimisations.cache_view",
}
"""Each one's module, by the name that switches it off."""

_COSTS = {
    "shortcut": "each call goes through Dynamo",
    "kernel_batching": "C++ kernels are built one by one",
    "cache_view": "layers with a KV cache build a graph each",
}


def why_no_frame_hook() -> str | None:
    """Why no plan can run on this torch."""
    if problem := why_unusable("dynamo.frames"):
        return (
            f"Plans need Dynamo's frame hook, and torch {torch.__version__} does not have it as we know it "
            f"({problem}). They work on torch {TESTED_TORCH}: install one of those, or a newer compile_explorer."
        )
    return None


def require_frame_hook() -> None:
    if problem := why_no_frame_hook():
        raise BackendError(problem)


def why_off(name: str, switched_off: frozenset[str]) -> str | None:
    """Why an optimisation is not used."""
    if name in switched_off:
        return f"{DISABLE_VARIABLE} names it"
    problem = why_unusable(OPTIMISATIONS[name])
    return problem and f"it does not fit torch {torch.__version__} ({problem})"


def load(name: str) -> Any:
    """The module of an optimisation for which `why_off` gave None."""
    return import_module(f"{__package__}.{OPTIMISATIONS[name]}")


def stepped_aside(name: str, why: str | BaseException) -> str:
    """The note for a region that does without an optimisation."""
    cause = why if isinstance(why, str) else f"it failed with {one_line(why)}"
    return f"compile_explorer's {name} is off, so {_COSTS[name]}: {cause}."


def switched_off() -> frozenset[str]:
    names = set(os.environ.get(DISABLE_VARIABLE, "").lower().replace("-", "_").replace(",", " ").split())
    if unknown := sorted(names - {*OPTIMISATIONS, "all"}):
        raise BackendError(
            f"{DISABLE_VARIABLE} names {unknown[0]!r}, which is no optimisation. "
            f"{did_you_mean(unknown[0], [*OPTIMISATIONS, 'all'])}"
        )
    return frozenset(OPTIMISATIONS if "all" in names else names)


@cache
def why_unusable(module: str) -> str | None:
    try:
        import_module(f"{__package__}.{module}").check()
    except Exception as error:  # noqa: BLE001 - it becomes the note, whatever a new torch raises
        return one_line(error)
    return None
