"""`ce.profile`: where a step's time goes, eager and under a plan."""

from compile_explorer.file_kinds import Kind, require_writable
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.results.module_times import Profile
from compile_explorer.sessions.executors import run_job
from compile_explorer.sessions.session import TIME_LIMIT_S
from compile_explorer.worker.jobs.profile_job import REPEATS, ProfileJob
from compile_explorer.workloads.workload import Workload


def profile(
    workload: Workload,
    plan: Plan | None = None,
    *,
    trace: FilePath | None = None,
    overwrite: bool = False,
    repeats: int = REPEATS,
    progress: bool = True,
    in_process: bool = False,
    time_limit_s: float = TIME_LIMIT_S,
) -> Profile:
    """Split the eager step by module and kind of work, and say what to try. With a `plan`, split its step too.

    Args:
        trace: Where to write the trace for Perfetto. `save_trace` on the result does that later.
        overwrite: Whether `trace` may replace a file that is no trace.
        repeats: How many steps to record on each batch. In `generate`, each new token counts as one.
    """
    job = ProfileJob(Plan() if plan is None else plan, repeats)
    if trace is not None:
        require_writable(trace, Kind.TRACE, overwrite)
    found = run_job(job, workload, progress, in_process, time_limit_s)
    if trace is not None:
        found.save_trace(trace, overwrite=overwrite)
    return found
