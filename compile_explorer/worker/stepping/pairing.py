"""Timing a step under a plan and an eager step back to back, in random order. The two are a pair."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from compile_explorer.errors import TrialError
from compile_explorer.plans.plan import Plan, settings_of
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.protocol.context import Context
from compile_explorer.results.events import RegionUpdate, Sample
from compile_explorer.results.statistics import FEWEST_PAIRS, StoppingRule
from compile_explorer.runtime.apply import apply_with_tree, forget_graphs, keep_fallbacks
from compile_explorer.runtime.backends import choose_backend, uses_cuda_graphs
from compile_explorer.runtime.functions import compile_function
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.structure.arguments import signature_of
from compile_explorer.torch_private.measuring import trials as private
from compile_explorer.worker.stepping.steps import Steps, Timing

MOST_RECOMPILES = 100
# CUDA graphs warm up in the first pass and record in the second.
_WARM_UP_PASSES = 3


@dataclass(frozen=True)
class Pair:
    sample: Sample
    eager: Timing
    planned: Timing


class Pairing(AbstractContextManager["Pairing"]):
    """Puts plans on the model of `steps`, one after another. Use it as a context manager."""

    def __init__(self, steps: Steps, report: bool = True) -> None:
        self.steps, self.report = steps, report
        self.applied = apply_with_tree(steps.model, steps.tree, Plan())
        self._losses: dict[Settings, Any] = {}
        self._loss: Any = None
        self._order = random.Random()
        self._is_switching = False

    def __exit__(self, *_: object) -> None:
        self.applied.undo()
        self.steps.loss, self.steps.around_step = self.steps.workload.loss, nullcontext
        forget_graphs(self.steps.model)

    def use(self, plan: Plan) -> None:
        """Graphs that were built for an earlier plan are kept, and so are its fallbacks."""
        steps = self.steps
        earlier, self.applied = self.applied, apply_with_tree(steps.model, steps.tree, plan)
        if self.applied is not earlier:
            keep_fallbacks(earlier, self.applied)
            if self.report:
                self.applied.watch(self._emit_status)
        self._loss = None
        if plan.function_settings and steps.workload.loss is None:
            steps.context.notice(
                "The plan compiles functions, but the workload has no loss= to apply that to."
            )
        elif plan.function_settings and steps.workload.loss is not None:
            if plan.function_settings not in self._losses:
                self._losses[plan.function_settings] = compile_function(
                    _as_new_function(steps.workload.loss), plan
                )
            self._loss = self._losses[plan.function_settings]
        steps.loss = self._loss or steps.workload.loss
        # `applied.step()` costs microseconds that eager does not pay, so only NVTX and CUDA graphs get it.
        steps.around_step = (
            self.applied.step if _needs_step_boundaries(plan, steps.subject.device) else nullcontext
        )

    @contextmanager
    def eager(self) -> Iterator[None]:
        steps = self.steps
        planned = steps.loss, steps.around_step
        steps.loss, steps.around_step = steps.workload.loss, nullcontext
        try:
            with self.applied.paused():
                yield
        finally:
            steps.loss, steps.around_step = planned

    def loss_status(self) -> RegionStatus | None:
        return self._loss.status() if self._loss else None

    def statuses(self) -> list[RegionStatus]:
        """The status of each region, and of the loss if the plan compiles it."""
        return [*self.applied.status().values(), *([self._loss.status()] if self._loss else ())]

    def compile_s(self) -> float:
        return sum(status.compile_s for status in self.statuses())

    def warm_up(self) -> float:
        """Run until steps are steady. Gives the seconds that compiling added to them."""
        before = self.compilations()
        first = self.steps.timed_pass()
        return 0.0 if self._is_steady(before) else self._finish_warm_up(first, before)

    def switch(self, plan: Plan, index: int) -> tuple[float, Sample | None]:
        """`use` and `warm_up`. Where the plan's graphs exist, its first steps already give a sample."""
        self.use(plan)
        before, spent_s, self._is_switching = self.compilations(), self.compile_s(), True
        try:
            first = self.pair(index)
        finally:
            self._is_switching = False
        if self._is_steady(before):
            return 0.0, first.sample
        # If every step compiles, step times do not show the cost, so the regions' `compile_s` counts too.
        return max(self._finish_warm_up(first.planned, before), self.compile_s() - spent_s), None

    def pair(self, index: int, before_each: Callable[[], None] = lambda: None) -> Pair:
        before = self.compilations()
        timings = {}
        for is_eager in self._order.sample([True, False], 2):
            before_each()
            with self.eager() if is_eager else nullcontext():
                timings[is_eager] = self.steps.timed_pass()
        eager, planned = timings[True], timings[False]
        return Pair(
            Sample(index, eager.step_ms, planned.step_ms, self.compilations() != before), eager, planned
        )

    def sample(self, rule: StoppingRule) -> list[Pair]:
        pairs: list[Pair] = []
        steady: list[Sample] = []
        begin, context = time.monotonic(), self.steps.context
        while True:
            pairs.append(self.pair(len(pairs)))
            context.emit(sample := pairs[-1].sample)
            if not sample.recompiled:
                steady.append(sample)
                was_extended = rule.is_extended
                if rule.is_over(steady, time.monotonic() - begin):
                    return pairs
                if rule.is_extended and not was_extended:
                    context.progress(f"No verdict yet, so timing for up to {rule.limit_s:g} s")
            elif len(pairs) - len(steady) > MOST_RECOMPILES and len(steady) < FEWEST_PAIRS:
                raise TrialError(
                    f"Something compiled again in more than {MOST_RECOMPILES} steps, so there is no steady step "
                    "to time. Lower recompile_limit: the region then falls back, and its status names the guard."
                )
            elif len(steady) >= FEWEST_PAIRS and time.monotonic() - begin >= rule.limit_s:
                return pairs

    def compilations(self) -> int:
        return self.applied.compilations + (int(self._loss.compilations) if self._loss else 0)

    def _is_steady(self, compilations_before: int) -> bool:
        return self.compilations() == compilations_before and self.steps.subject.device.type != "cuda"

    def _finish_warm_up(self, first: Timing, compilations_before: int) -> float:
        times_ms = [first.step_ms, *(self.steps.timed_pass().step_ms for _ in range(_WARM_UP_PASSES - 1))]
        if self.compilations() == compilations_before:
            return 0.0
        return (sum(times_ms) - len(times_ms) * min(times_ms)) * len(self.steps.batches) / 1000

    def _emit_status(self, status: RegionStatus, compiling: bool) -> None:
        # A message from each region that only reuses a graph would slow the step that is being timed.
        if compiling or status.compile_s or not self._is_switching:
            self.steps.context.emit(RegionUpdate(status, compiling))


def _needs_step_boundaries(plan: Plan, device: torch.device) -> bool:
    return any(s.nvtx or uses_cuda_graphs(s, choose_backend(s, device)[0]) for s in settings_of(plan))


def _as_new_function(own: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the loss, which may be a module, in a new function, so that no earlier trial's graph is reused."""

    def loss(*arguments: Any) -> Any:
        return own(*arguments)

    loss.__qualname__ = "loss"
    vars(loss)["__signature__"] = signature_of(getattr(own, "forward", own))  # For dynamic={...}.
    return loss


def settings_in(steps: Steps, plan: Plan) -> set[Settings]:
    """The settings that `plan` compiles anything of this workload with."""
    found = {region.settings for region in resolve(steps.tree, plan).values()}
    if plan.function_settings and steps.workload.loss is not None:
        found.add(plan.function_settings)
    return found


def forget_compiled(context: Context) -> None:
    """Make the next compile start over, but for the disk cache. The user's own graphs are never dropped."""
    forget_graphs(context.subject.model)
    private.forget_loaded_code()
    if not context.worker.in_process:
        private.reset_compiler()
