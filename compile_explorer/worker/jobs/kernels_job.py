"""Compiling a plan only to see its kernels."""

from dataclasses import dataclass

from compile_explorer.protocol.context import Context, PlanJob
from compile_explorer.runtime.apply import kernels_by_region
from compile_explorer.runtime.kernels.listing import Kernels
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.worker.stepping.steps import prepared_steps


@dataclass(frozen=True)
class KernelsJob(PlanJob):
    def run(self, context: Context) -> dict[str, Kernels]:
        with context.exclusive(), prepared_steps(context) as steps, Pairing(steps) as pairing:
            context.progress("Compiling")
            pairing.use(self.plan)
            pairing.warm_up()
            return kernels_by_region(pairing.applied)
