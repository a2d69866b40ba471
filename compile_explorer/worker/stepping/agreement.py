"""Whether a whole step under a plan computes and writes what it does in eager."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from compile_explorer.plans.plan import Plan
from compile_explorer.torch_private.measuring.trials import eager_random_numbers
from compile_explorer.worker.stepping.comparing import Incomparable
from compile_explorer.worker.stepping.intercept import intercepting
from compile_explorer.worker.stepping.observing import Observer
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.worker.stepping.same_draws import OtherDraws, compare_runs
from compile_explorer.worker.stepping.steps import Steps
from compile_explorer.workloads.inputs import Call
from compile_explorer.workloads.randomness import generator_states

BUILT_AGAIN = "Compiled code draws random numbers, so it was compared in graphs that draw eager's."
_WEIGHT_CHANGE = 0.75
"""One update moves a weight by less than passes for rounding."""
_SEEDS = (0, 1)
"""The second is for a step that draws random numbers, since one draw may skip a layer."""


@dataclass(frozen=True)
class Agreement:
    matches: bool | None
    largest_difference: float | None
    note: str = ""
    has_own_draws: bool = False
    """Compiled code draws random numbers and differs, so `compare_with_eagers_draws` decides."""


def compare_with_eager(
    pairing: Pairing, rtol: float | None = None, draws_as_eager: bool = False
) -> Agreement:
    """`draws_as_eager`: the graphs are built under `eager_random_numbers`."""
    steps, largest = pairing.steps, 0.0
    for index in range(len(steps.batches)):
        observer = Observer(steps, index)
        has_own_draws = None if draws_as_eager else partial(_draws_in_compiled_code, pairing, index)
        for seed in _SEEDS:
            try:
                found, has_drawn = compare_runs(
                    pairing, partial(observer.observe, seed), seed, rtol, has_own_draws
                )
            except Incomparable as obstacle:
                note = f"Outputs were not compared. {obstacle}"
                return Agreement(None, None, note, isinstance(obstacle, OtherDraws))
            largest = max(largest, found.largest_difference)
            if found.wrong:
                more = f" In all, {len(found.wrong):,} tensors differ." * (len(found.wrong) > 1)
                return Agreement(
                    False, largest, f"Differs from eager in {found.wrong[0]}: {found.detail}.{more}"
                )
            if not has_drawn:
                break
        if not observer.has_seen_the_model:
            return Agreement(
                None, None, "Outputs were not compared. No module that the step calls returns a tensor."
            )
    return Agreement(True, largest)


def compare_with_eagers_draws(steps: Steps, plan: Plan, compiled: set[str], rtol: float | None) -> Agreement:
    """Compiles the plan again. `compiled` are the regions that ran compiled the first time."""
    with eager_random_numbers(), Pairing(steps, report=False) as pairing:
        pairing.use(plan)
        meet_other_weights(pairing)
        found = compare_with_eager(pairing, rtol, draws_as_eager=True)
        lost = [s for s in pairing.statuses() if s.path in compiled and not s.graphs and s.calls]
    if lost and found.matches:
        why = f"{lost[0].path or 'The model'} does not compile with eager's random numbers. {lost[0].reason}"
        return Agreement(None, None, f"Outputs were not compared. {why}")
    return replace(found, note=found.note or BUILT_AGAIN)


def may_change_weights(steps: Steps) -> bool:
    return steps.workload.kind == "train" or bool(steps.workload.step)


def meet_other_weights(pairing: Pairing) -> None:
    """As when it is timed, a plan first runs on other weights than it is compared on: a backend may keep them."""
    if not may_change_weights(steps := pairing.steps):
        return
    with pairing.eager():
        steps.run(0)
    trained = [w for w in steps.model.parameters() if w.requires_grad and steps.state.is_written(w)]
    try:
        for weight in trained:
            weight.detach().mul_(_WEIGHT_CHANGE)
        steps.step(
            *steps.arguments(0), update=False
        )  # A wrong gradient must not reach the optimizer's state.
    finally:
        steps.state.rewind()
        for weight in trained:  # As an optimizer's write does, for a backend that follows it.
            torch.autograd.graph.increment_version(weight)


def _draws_in_compiled_code(pairing: Pairing, index: int) -> bool:
    """Noise that a step starts from, say, is drawn by the same code on both sides."""
    steps, draws = pairing.steps, list[bool]()
    device, paths = steps.subject.device, pairing.applied.status().keys()
    tops = (
        steps.tree.components if pairing.applied.plan.is_linked else map(steps.tree.nodes.__getitem__, paths)
    )

    @contextmanager
    def watch(path: str, call: Call) -> Iterator[None]:
        before = generator_states(device)
        yield
        draws.append(before != generator_states(device))

    modules = {
        node.path: node.module for top in tops for node in (top, *top.children.values()) if node.has_forward
    }
    with pairing.eager(), intercepting(modules, watch):
        steps.run(index)
    return any(draws) or pairing.loss_status() is not None
