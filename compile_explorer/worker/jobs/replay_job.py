"""The steps that Nsight Systems records."""

from contextlib import nullcontext

import torch

from compile_explorer.protocol.context import Context, PlanJob
from compile_explorer.runtime import nvtx_ranges
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.worker.stepping.steps import prepared_steps
from compile_explorer.workloads.clocks import synchronize

REPEATS = 5


class ReplayJob(PlanJob):
    def run(self, context: Context) -> dict[str, RegionStatus]:
        device = context.subject.device
        with context.exclusive(), prepared_steps(context) as steps, Pairing(steps) as pairing:
            context.progress("Compiling")
            pairing.use(self.plan)
            pairing.warm_up()
            # A plan with NVTX makes the step's range itself.
            has_ranges = pairing.applied.status() and any(
                rule.settings and rule.settings.nvtx for rule in self.plan.rules
            )
            context.progress("Running the recorded steps")
            capture = torch.cuda.profiler.profile() if device.type == "cuda" else nullcontext()
            with capture, nvtx_ranges.named_range("steady steps"):
                for index in [*range(len(steps.batches))] * REPEATS:
                    with nullcontext() if has_ranges else nvtx_ranges.named_range(nvtx_ranges.STEP):
                        steps.run(index)
                synchronize(*steps.subject.devices)
            return pairing.applied.status()
