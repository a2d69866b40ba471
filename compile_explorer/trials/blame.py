"""`ce.blame`: which layer gives the wrong numbers?"""

from compile_explorer.plans.plan import Plan
from compile_explorer.results.diagnoses.blame_report import Blame
from compile_explorer.sessions.executors import run_job
from compile_explorer.sessions.session import TIME_LIMIT_S
from compile_explorer.worker.jobs.blame_job import BlameJob
from compile_explorer.workloads.workload import Workload


def blame(
    workload: Workload,
    plan: Plan,
    *,
    rtol: float | None = None,
    progress: bool = True,
    in_process: bool = False,
    time_limit_s: float = TIME_LIMIT_S,
) -> Blame:
    """Give each region of `plan` eager's own inputs, and name those whose outputs or gradients are wrong.

    Args:
        rtol: As for `ce.measure`.
    """
    return run_job(BlameJob(plan, rtol), workload, progress, in_process, time_limit_s)
