"""All that follows this docstring is copied into each `repro.py`, so it may use nothing of this package."""

import math
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass
class Case:
    graph: Callable[[], torch.nn.Module]
    settings: dict[str, Any]
    """The keywords of torch.compile."""
    inputs: Path
    modes: Callable[[], list[Any]]
    varying: dict[int, list[int]] | None
    """For a graph with dynamic sizes: by input, the dimensions that are."""
    weights_change: bool
    """Whether the graph first runs on other weights, as in training, where a backend may not keep them."""
    tolerance: float | None
    """None where the fault is an error, and no number is compared."""
    seed: Callable[[int], object] = torch.manual_seed


def run(case: Case, function: Callable[..., Any], weights: dict[int, Any]) -> dict[str, torch.Tensor]:
    """Its outputs, its inputs after the call, and their gradients."""
    leaves = [weights.get(at, value) for at, value in enumerate(torch.load(case.inputs, weights_only=True))]
    given = list(leaves)
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            leaf.grad = None
            # The graph may write to an input, which autograd forbids for a leaf.
            if leaf.requires_grad and at not in weights and leaf.clone().stride() == leaf.stride():
                given[at] = leaf.clone()
            for dimension in range(leaf.ndim) if case.varying is not None else ():
                if dimension not in (case.varying or {}).get(at, ()):
                    torch._dynamo.mark_static(given[at], dimension)
    case.seed(0)
    with ExitStack() as stack:
        for mode in case.modes():
            stack.enter_context(mode)
        outputs = function(*given)
    seen = {f"output {at}": value for at, value in enumerate(outputs)}
    seen |= {f"input {at}": value for at, value in enumerate(given) if at not in weights}
    seen = {name: value.detach().clone() for name, value in seen.items() if isinstance(value, torch.Tensor)}
    if ends := [value for value in outputs if getattr(value, "grad_fn", None)]:
        generator = torch.Generator().manual_seed(0)
        torch.autograd.backward(ends, [torch.randn(end.shape, generator=generator).to(end) for end in ends])
    gradients = ((at, getattr(leaf, "grad", None)) for at, leaf in enumerate(leaves))
    return seen | {f"gradient of input {at}": value for at, value in gradients if value is not None}


def results(case: Case, **settings: Any) -> dict[str, torch.Tensor]:
    """Uncompiled, without settings."""
    function: Callable[..., Any] = case.graph()
    if settings:
        function = torch.compile(function, fullgraph=True, dynamic=case.varying is not None, **settings)
    loaded = enumerate(torch.load(case.inputs, weights_only=True))
    weights = {at: value for at, value in loaded if isinstance(value, torch.nn.Parameter)}
    if case.weights_change:
        trained = [weight for weight in weights.values() if weight.requires_grad]
        for weight in trained:
            weight.detach().mul_(2)
        run(case, function, weights)
        for weight in trained:
            weight.detach().div_(2)
    return run(case, function, weights)


def worst_error(expected: dict[str, torch.Tensor], actual: dict[str, torch.Tensor]) -> tuple[float, str]:
    """Relative to the uncompiled tensor. A gradient that is next to zero is held against the largest one."""
    gradients = [value for name, value in expected.items() if name.startswith("gradient")]
    least = max((_finite(value).norm().item() for value in gradients), default=0.0) / 10
    errors = [(0.0, "nothing")]
    for name, value in expected.items():
        ours = actual.get(name, torch.zeros_like(value) if name.startswith("gradient") else None)
        errors.append((_error(value, ours, least if name.startswith("gradient") else None), name))
    return max(errors, key=lambda found: found[0])


def _error(theirs: torch.Tensor, ours: torch.Tensor | None, least_norm: float | None) -> float:
    if ours is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return math.inf
    if not torch.equal(ours.to_dense().isfinite(), theirs.to_dense().isfinite()):
        return math.inf
    whole, apart = _finite(theirs), (_finite(ours) - _finite(theirs)).abs()
    if not apart.any():
        return 0.0
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return math.inf
    error = apart.norm() / whole.norm().clamp(min=least_norm or 0.0)
    # In an output, a few wrong elements would hide in the norm.
    return float(error if least_norm is not None else max(error, apart.max() / whole.abs().max() / 10))


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.to_dense().cpu().to(wide).nan_to_num(0.0, 0.0, 0.0)


def main(case: Case) -> int:
    try:
        expected = results(case)
        results(case, backend="eager")
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        print("The graph fails here without the backend, so nothing is known of the fault.", file=sys.stderr)
        return 2
    try:
        actual = results(case, **case.settings)
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        print(f"The fault is there on torch {torch.__version__}: only the compiled graph raises an error.")
        return 1
    error, name = worst_error(expected, actual)
    if case.tolerance is not None and error > case.tolerance:
        print(f"The fault is there on torch {torch.__version__}: {name} is off by {error:.1e} of its size.")
        return 1
    print(f"The fault is gone on torch {torch.__version__}. The largest relative error is {error:.1e}.")
    return 0
