"""`ce.measure`: one plan against eager."""

from compile_explorer.plans.plan import Plan
from compile_explorer.results.result import Result
from compile_explorer.sessions.executors import run_job
from compile_explorer.sessions.session import TIME_LIMIT_S
from compile_explorer.worker.jobs.measure_job import SAMPLING_S, MeasureJob
from compile_explorer.workloads.workload import Workload


def measure(
    workload: Workload,
    plan: Plan,
    *,
    sampling_s: float = SAMPLING_S,
    warm_compile: bool = True,
    rtol: float | None = None,
    in_process: bool = False,
    time_limit_s: float = TIME_LIMIT_S,
) -> Result:
    """Compile `plan` from nothing in a worker process, and time it against eager.

    Args:
        sampling_s: The time for timing steps. A clear verdict ends that sooner. Ten pairs are always taken,
            and a slow model without a verdict goes on for up to six times as long.
        warm_compile: Also compile a second time, to see what the disk cache saves.
        rtol: The relative difference from eager that always passes; by default 1e-4, and 1e-9 in float64.
            A larger one passes only where eager's own rounding explains it.
        in_process: Use no worker, but a copy of the workload in this process.
        time_limit_s: How long one compile or one step may take before the worker counts as hung.
    """
    job = MeasureJob(plan, sampling_s, warm_compile, rtol=rtol, is_last=True)
    return run_job(job, workload, False, in_process, time_limit_s)
