"""`ce.tune`: the best plan for a job of a given length."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic

from compile_explorer.errors import ExplorerWarning, TrialError
from compile_explorer.plans.plan import Plan, named_plan
from compile_explorer.protocol.limits import require_seconds
from compile_explorer.results.ranking import require_steps
from compile_explorer.results.result import Result
from compile_explorer.results.tuning import Tuning
from compile_explorer.sessions.executors import Executor, run_on_pool
from compile_explorer.sessions.pool import Listener, start_on
from compile_explorer.sessions.run import Run
from compile_explorer.sessions.session import TIME_LIMIT_S, Session, plan_checker, require_workload
from compile_explorer.trials.tuner.candidates import given_candidates
from compile_explorer.trials.tuner.search import Goal, Search
from compile_explorer.workloads.workload import Workload

TUNE_STEPS, TUNE_BUDGET_S = 10_000, 300
Candidates = Iterable[Mapping[str, Any]]


def tune(
    workload: Workload,
    steps: int = TUNE_STEPS,
    budget_s: float = TUNE_BUDGET_S,
    max_memory: int | str | None = None,
    *,
    candidates: Candidates | None = None,
    executor: Executor = "local",
    progress: bool = True,
    in_process: bool = False,
    time_limit_s: float = TIME_LIMIT_S,
) -> Tuning:
    """Find the plan that finishes `steps` steps first, compiling included. An interrupt gives the best so far.

    What is compiled in the model already is tried first, and is what comes back if nothing could be confirmed.

    Args:
        budget_s: The longest that the search may take.
        max_memory: The most that a step may need, in bytes or as in `"24GiB"`.
        candidates: The settings to try, each a mapping of `Plan.compile`'s keywords. The default is
            Inductor's modes for the device, frozen weights and ONNX Runtime where a profile says that they
            can pay, and Thunder where it has nvFuser.
        executor: `"ray"` runs one trial on each device of the Ray cluster that this process is connected to.
        progress: Print a line for each trial.
        in_process: As for `measure`. The budget then has to wait for a running compile.
        time_limit_s: As for `measure`.
    """
    model = require_workload(workload).model
    own_plan = Plan() if isinstance(model, str) else Plan.from_model(model)
    goal = _goal(workload, steps, budget_s, max_memory, candidates, own_plan, {})
    tuning = run_on_pool(
        lambda pool: Search(goal, pool).run(), workload, executor, progress, in_process, time_limit_s
    )
    if not (tuning.within_memory and tuning.confirmed):
        warnings.warn(tuning.reason, ExplorerWarning, stacklevel=2)
    return tuning


def start_tune(
    session: Session,
    on_event: Listener | None = None,
    steps: int = TUNE_STEPS,
    budget_s: float = TUNE_BUDGET_S,
    max_memory: int | str | None = None,
    candidates: Candidates | None = None,
    *,
    own_plan: Plan | None = None,
    earlier: Mapping[str, Result] | None = None,
) -> Run[Tuning]:
    """`tune` in the background. After `cancel()`, `wait()` gives the best so far."""
    goal = _goal(session.workload, steps, budget_s, max_memory, candidates, own_plan or Plan(), earlier or {})
    return start_on([session], lambda pool: Search(goal, pool).run(), on_event)


def _goal(
    workload: Workload,
    steps: int,
    budget_s: float,
    max_memory: int | str | None,
    candidates: Candidates | None,
    own_plan: Plan,
    earlier: Mapping[str, Result],
) -> Goal:
    check = plan_checker(require_workload(workload))
    given = None if candidates is None else given_candidates(candidates)
    for settings in given or ():
        check(named_plan("full", settings))
    limit = None if max_memory is None else as_bytes(max_memory)
    return Goal(require_steps(steps), require_seconds("budget_s", budget_s), limit, given, own_plan, earlier)


def as_bytes(size: int | str) -> int:
    refusal = TrialError(f'max_memory is a number of bytes or a size such as "24GiB", not {size!r:.40}.')
    try:
        parsed = pydantic.TypeAdapter(pydantic.ByteSize).validate_python(
            size.strip() if isinstance(size, str) else int(size)
        )
    except (ValueError, TypeError, OverflowError):
        raise refusal from None
    # pydantic stops reading at the first sign that it does not expect: "1,5GiB" would be one byte.
    is_plain = not isinstance(size, str) or re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", size)
    if isinstance(size, bool) or not is_plain or parsed <= 0:
        raise refusal
    return int(parsed)
