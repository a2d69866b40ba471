"""Live mode: steps run on while the plan changes under them."""

import time
from contextlib import ExitStack, suppress
from typing import NoReturn

from compile_explorer.plans.plan import Plan
from compile_explorer.protocol.context import Context, PlanJob
from compile_explorer.results.events import LIVE, PlanChange, Sample
from compile_explorer.torch_private.measuring.trials import empty_compile_caches
from compile_explorer.worker.stepping.pairing import Pairing, forget_compiled, settings_in
from compile_explorer.worker.stepping.steps import prepared_steps
from compile_explorer.worker.stepping.toolchain import start_toolchains

_REPORT_EVERY_S = 0.02


class _Superseded(Exception):
    """A new plan is waiting, so the pair under way is dropped."""


class LiveJob(PlanJob):
    """Sends `Sample`s until it is cancelled, and a `PlanChange` for `plan` and after each `Run.switch`."""

    takes_plans = True

    def run(self, context: Context) -> NoReturn:
        with ExitStack() as stack:
            with context.exclusive():
                steps = stack.enter_context(prepared_steps(context))
                stack.enter_context(empty_compile_caches())
                forget_compiled(context)
                pairing = stack.enter_context(Pairing(steps))
            plan: Plan | None = self.plan
            index = 0
            while True:
                # The device is taken anew for each sample, so that another trial can have its turn.
                with context.exclusive():
                    while not context.mailbox.plans.empty():
                        plan = context.mailbox.plans.get()
                    first = None if plan is None else _switch(pairing, plan, index)
                    plan = None
                    with suppress(_Superseded):
                        context.emit(first or _next_sample(pairing, index))
                        index += 1


def _switch(pairing: Pairing, plan: Plan, index: int) -> Sample | None:
    context = pairing.steps.context
    start_toolchains(context, settings_in(pairing.steps, plan))
    context.progress("Applying the plan")
    compile_s, first = pairing.switch(plan, index)
    context.emit(PlanChange(plan, index, compile_s, pairing.applied.status()))
    context.progress(LIVE)
    return first


def _next_sample(pairing: Pairing, index: int) -> Sample:
    """Very quick steps would flood the kernel, so only some of them are reported."""

    def give_way() -> None:
        if not pairing.steps.context.mailbox.plans.empty():
            raise _Superseded

    due = time.monotonic() + _REPORT_EVERY_S
    while True:
        sample = pairing.pair(index, give_way).sample
        if sample.recompiled or time.monotonic() >= due:
            return sample
