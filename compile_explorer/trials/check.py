"""`ce.check`: will this plan compile, and does it still?"""

import torch

from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan, settings_of
from compile_explorer.plans.regions import require_plan
from compile_explorer.results.diagnoses.baseline import load_baseline
from compile_explorer.results.diagnoses.check_report import Check
from compile_explorer.runtime.backends import check_settings
from compile_explorer.sessions.executors import run_job
from compile_explorer.sessions.session import TIME_LIMIT_S, require_workload
from compile_explorer.sessions.spare_worker import start_spare
from compile_explorer.worker.diagnosing.rehearsing import card_to_rehearse
from compile_explorer.worker.jobs.check_job import CheckJob
from compile_explorer.workloads.weightless import for_rehearsal, for_tracing
from compile_explorer.workloads.workload import Workload


def check(
    workload: Workload,
    plan: Plan,
    *,
    baseline: FilePath | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
    in_process: bool = False,
    time_limit_s: float = TIME_LIMIT_S,
) -> Check:
    """Trace `plan` without generating code or timing anything. A model without weights runs on fake tensors.

    Args:
        baseline: A file that an earlier check's `save` wrote. Only what has got worse is then a problem.
        device: `"cuda"` rehearses the plan for a card, which need not be there: Inductor generates its code, and
            torch decides on CUDA graphs. That takes the CUDA build of torch.
    """
    known = None if baseline is None else load_baseline(baseline)
    for settings in settings_of(require_plan(plan)):
        check_settings(settings, None)
    card = None if device is None else card_to_rehearse(device, plan)
    if isinstance(require_workload(workload).model, str) and not in_process:
        start_spare()
    traced = for_rehearsal(workload) if card else for_tracing(workload)
    return run_job(CheckJob(plan, known, card), traced, progress, in_process, time_limit_s)
