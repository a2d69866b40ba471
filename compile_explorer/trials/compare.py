"""Several plans, each measured against eager. `ui.comparison` shows them."""

from collections.abc import Mapping

from compile_explorer.errors import Cancelled, ExplorerError, PlanError
from compile_explorer.plans.plan import Plan
from compile_explorer.results.result import Result
from compile_explorer.results.text import headline, one_line
from compile_explorer.sessions.pool import Advance, Pool
from compile_explorer.sessions.session import plan_checker
from compile_explorer.worker.jobs.measure_job import MeasureJob
from compile_explorer.workloads.workload import Workload

CANCELLED = "The comparison was cancelled before this trial ended."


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
    return {name: MeasureJob(plan, sampling_s, warm_compile) for name, plan in plans.items()}


def measure_each(jobs: Mapping[str, MeasureJob], pool: Pool) -> tuple[dict[str, Result], dict[str, str]]:
    """The results, and why the other plans have none. Both are in the order of `jobs`."""
    results, failures = {}, {}
    for done, (name, outcome) in enumerate(pool.run(jobs.items()), 1):
        if isinstance(outcome, Result):
            results[name] = outcome
            pool.emit(Advance(done, len(jobs), f"{name}: {headline(outcome)}", name, outcome))
        elif not isinstance(outcome, Cancelled):
            failures[name] = "\n".join([str(outcome), *getattr(outcome, "__notes__", ())])
            pool.emit(Advance(done, len(jobs), f"{name}: {one_line(outcome)}", name))
    return (
        {name: results[name] for name in jobs if name in results},
        {name: failures.get(name, CANCELLED) for name in jobs if name not in results},
    )
