"""`ce.measure`: one plan against eager."""

import warnings

from compile_explorer.errors import ExplorerWarning
from compile_explorer.plans.plan import Plan
from compile_explorer.results.events import Event, Notice
from compile_explorer.results.result import Result
from compile_explorer.sessions.session import TIME_LIMIT_S, Session
from compile_explorer.worker.jobs.measure_job import SAMPLING_S, MeasureJob
from compile_explorer.workloads.workload import Workload


def measure(
    workload: Workload,
    plan: Plan,
    *,
    sampling_s: float = SAMPLING_S,
    warm_compile: bool = True,
    in_process: bool = False,
    time_limit_s: float = TIME_LIMIT_S,
) -> Result:
    """Compile `plan` from nothing in a worker process, and time it against eager.

    Args:
        sampling_s: The longest time to spend on timing steps. Ten pairs are always taken.
        warm_compile: Also compile a second time, to see what the disk cache saves.
        in_process: Use no worker. The model is left as it was, but must not be used meanwhile.
        time_limit_s: How long one compile or one step may take before the worker counts as hung.
    """
    events: list[Event] = []
    with Session(workload, in_process, warm=False, time_limit_s=time_limit_s) as session:
        result = session.start(MeasureJob(plan, sampling_s, warm_compile), events.append).wait()
    for event in events:
        if isinstance(event, Notice):
            warnings.warn(event.text, ExplorerWarning, stacklevel=2)
    return result
