"""`ce.compare`: several plans, each measured against eager."""

import warnings
from collections.abc import Mapping
from functools import partial

from compile_explorer.errors import Cancelled, ExplorerError, ExplorerWarning, PlanError
from compile_explorer.plans.plan import Plan
from compile_explorer.present.wording import one_line
from compile_explorer.results import comparison_report
from compile_explorer.results.comparison import Comparison
from compile_explorer.results.result import Result, headline
from compile_explorer.sessions.executors import Executor, run_on_pool
from compile_explorer.sessions.pool import Advance, Pool
from compile_explorer.sessions.session import TIME_LIMIT_S, plan_checker, require_workload
from compile_explorer.worker.jobs.measure_job import SAMPLING_S, MeasureJob
from compile_explorer.workloads.workload import Workload

CANCELLED = "The comparison was cancelled before this trial ended."


def compare(
    workload: Workload,
    plans: Mapping[str, Plan],
    *,
    sampling_s: float = SAMPLING_S,
    warm_compile: bool = True,
    executor: Executor = "local",
    progress: bool = True,
    in_process: bool = False,
    time_limit_s: float = TIME_LIMIT_S,
) -> Comparison:
    """Measure each plan as `ce.measure` does. A trial that fails, or an interrupt, loses no other result.

    Args:
        executor: `"ray"` runs one trial on each device of the Ray cluster that this process is connected to.
        progress: Print a line for each trial.
    """
    jobs = jobs_for(require_workload(workload), plans, sampling_s, warm_compile)
    work = partial(measure_each, jobs)
    results, failures = run_on_pool(work, workload, executor, progress, in_process, time_limit_s)
    for remark in comparison_report.remarks({}, failures):
        warnings.warn(remark, ExplorerWarning, stacklevel=2)
    return Comparison(results, failures)


def jobs_for(
    workload: Workload, plans: Mapping[str, Plan], sampling_s: float, warm_compile: bool
) -> dict[str, MeasureJob]:
    """Every plan is checked first, so that a mistake in the last one costs no compile."""
    if not isinstance(plans, Mapping) or not plans or not all(isinstance(name, str) for name in plans):
        raise PlanError(
            f'Expected one or more plans by name, as in {{"full": ce.Plan.full()}}, but got {plans!r:.80}.'
        )
    check = plan_checker(workload)
    for name, plan in plans.items():
        try:
            check(plan)
        except ExplorerError as error:
            raise type(error)(f"In the plan {name!r}: {error}") from error
    return {
        name: MeasureJob(plan, sampling_s, warm_compile, for_ranking=True) for name, plan in plans.items()
    }


def measure_each(jobs: Mapping[str, MeasureJob], pool: Pool) -> tuple[dict[str, Result], dict[str, str]]:
    """The results, and why the other plans have none. Both are in the order of `jobs`."""
    results, failures = {}, {}
    for done, (name, outcome) in enumerate(pool.run(jobs.items()), 1):
        if isinstance(outcome, Result):
            results[name] = outcome
            pool.emit(Advance(done, len(jobs), f"{name}: {headline(outcome)}"))
        elif not isinstance(outcome, Cancelled):
            failures[name] = "\n".join([str(outcome), *getattr(outcome, "__notes__", ())])
            pool.emit(Advance(done, len(jobs), f"{name}: {one_line(outcome)}"))
    return (
        {name: results[name] for name in jobs if name in results},
        {name: failures.get(name, CANCELLED) for name in jobs if name not in results},
    )
