"""Whether a plan computes what eager computes, within what rounding explains."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.plans.plan import Plan
from compile_explorer.torch_private.measuring.trials import eager_random_numbers
from compile_explorer.worker.stepping.distances import distance, size
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.worker.stepping.steps import GRADIENT, Steps
from compile_explorer.workloads.environment import main_dtype, uses_tf32
from compile_explorer.workloads.pipeline_calls import PIXELS
from compile_explorer.workloads.randomness import generator_states

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
"""Of a difference's norm, relative to the norm of eager's tensor."""
ROUNDING_MARGIN = 3
_ELEMENT_MARGIN = 10
"""One element of an output may be off by this many tolerances, relative to the largest."""

Seen = dict[str, Tensor]


@dataclass(frozen=True)
class Agreement:
    matches: bool | None
    largest_difference: float | None
    note: str = ""
    is_random: bool = False
    """They differ, but so do two eager steps."""


_RANDOM = Agreement(
    None,
    None,
    "Outputs were not compared: two eager steps differ too, even with dropout off.",
    is_random=True,
)


def compare_with_eager(
    pairing: Pairing, rtol: float | None = None, draws_as_eager: bool = False
) -> Agreement:
    """`draws_as_eager`: Inductor has been told to use eager's random numbers."""
    steps, largest, compared = pairing.steps, 0.0, False
    for index in range(len(steps.batches)):
        actual = steps.observe(index, seed=0)
        drawn = generator_states(steps.subject.device)
        with pairing.eager():
            expected = steps.observe(index, seed=0)
            # Then noise, such as a pipeline starts from, is no excuse.
            has_same_draws = draws_as_eager and drawn == generator_states(steps.subject.device)
            compared |= bool(expected)
            largest = max(largest, _largest_difference(expected, actual))
            wrong = outside(steps, expected, actual, rtol)
            # Randomness that no seed controls would pass for rounding below.
            if wrong and any(map(_is_output, outside(steps, expected, steps.observe(index, seed=0), rtol))):
                return _RANDOM
            wrong = wrong and _beyond_rounding(steps, index, wrong, expected, actual)
            if wrong and not has_same_draws and outside(steps, expected, steps.observe(index, seed=1), rtol):
                return _RANDOM
        if wrong:
            more = f" and {len(wrong) - 1} more" if len(wrong) > 1 else ""
            return Agreement(
                False, largest, f"Differs from eager by more than rounding explains: {wrong[0]}{more}."
            )
        del actual, expected  # Before the next batch's are made.
    if not compared:
        return Agreement(
            None, None, "Outputs were not compared: the step returns no tensor. Return its result."
        )
    return Agreement(True, largest)


def compare_without_dropout(steps: Steps, plan: Plan, rtol: float | None = None) -> Agreement:
    """Inductor draws other random numbers than eager, so this compiles the plan again without them."""
    with dropout_off(steps.model), eager_random_numbers(), Pairing(steps, report=False) as pairing:
        pairing.use(plan)
        found = compare_with_eager(pairing, rtol, draws_as_eager=True)
    note = (
        found.note or "The step is random, so outputs were compared in eval mode, with graphs built for that."
    )
    return Agreement(found.matches, found.largest_difference, note)


@contextmanager
def dropout_off(model: nn.Module) -> Iterator[None]:
    # cuDNN's recurrent layers have no backward in eval mode, and are not compiled anyway.
    training = [m for m in model.modules() if m.training and not isinstance(m, nn.RNNBase)]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _beyond_rounding(
    steps: Steps, index: int, suspects: list[str], expected: Seen, actual: Seen
) -> list[str]:
    """A deep or ill-conditioned model magnifies rounding, so ask the model itself by how much."""
    allowed = dict.fromkeys(suspects, 0.0)
    for seed in range(3):
        with rounded_differently(steps.model, steps.subject.device, seed):
            jittered = steps.observe(index, seed=0)
        for name in suspects:
            moved = error(name, expected, jittered)
            allowed[name] = max(allowed[name], ROUNDING_MARGIN * moved if math.isfinite(moved) else 0.0)
        del jittered
    return [name for name in suspects if error(name, expected, actual) > allowed[name]]


def outside(steps: Steps, expected: Seen, actual: Seen, rtol: float | None) -> list[str]:
    """The tensors that differ by more than `rtol`, or else than their dtype's tolerance."""
    dtypes = {steps.autocast, main_dtype(steps.model)}
    if steps.subject.device.type == "cuda" and uses_tf32():
        dtypes.add(torch.float16)  # TF32 has as many digits.

    def allowed(tensor: Tensor | None) -> float:
        if tensor is None or not (tensor.is_floating_point() or tensor.is_complex()):
            return 0.0
        tolerance = max(TOLERANCES.get(dtype, 0.0) for dtype in (*dtypes, tensor.real.dtype) if dtype)
        return (tolerance if rtol is None else rtol) * size(tensor).norm

    return [name for name in expected | actual if error(name, expected, actual) > allowed(expected.get(name))]


def error(name: str, expected: Seen, actual: Seen) -> float:
    """The norm of the difference, or more if a few wrong elements would hide in a large output.

    Gradients go by the norm alone: a ReLU that rounds to the other side of zero moves a few of them far.
    """
    a, b = expected.get(name), actual.get(name)
    if name.endswith(PIXELS) and a is not None and b is not None and a.shape == b.shape:
        b = a + nn.functional.softshrink(b - a, 1)  # The least difference can tip a pixel to the next level.
    apart = distance(a, b)
    if a is None or not _is_output(name) or not 0 < apart.norm < math.inf:
        return apart.norm
    whole = size(a)
    spread = whole.norm / whole.largest if whole.largest else 0.0
    return max(apart.norm, apart.largest * spread / _ELEMENT_MARGIN)


def _is_output(name: str) -> bool:
    return not name.startswith(GRADIENT)


def _largest_difference(expected: Seen, actual: Seen) -> float:
    sizes = (distance(expected.get(name), actual.get(name)).largest for name in expected | actual)
    return max(sizes, default=0.0)


@contextmanager
def rounded_differently(model: nn.Module, device: torch.device, seed: int) -> Iterator[None]:
    """Moves the output of each innermost module by up to one unit in its last place."""
    generator = torch.Generator(device).manual_seed(seed)

    def jitter(module: nn.Module, _: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return None
        unit = torch.finfo(output.dtype).eps
        if output.is_cuda and output.dtype == torch.float32 and _rounds_to_tf32(module):
            unit = torch.finfo(torch.float16).eps
        noise = torch.rand(output.shape, generator=generator, device=device).to(output.device) * 2 - 1
        return (output + output.detach() * noise * unit).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_hook(jitter))
        yield


def _rounds_to_tf32(module: nn.Module) -> bool:
    is_convolution = hasattr(module, "kernel_size") and hasattr(module, "weight")
    cudnn: Any = torch.backends.cudnn
    return cudnn.conv.fp32_precision == "tf32" if is_convolution else uses_tf32()
