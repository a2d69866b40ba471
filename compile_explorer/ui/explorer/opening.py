"""`ce.explore`. It imports the explorer late, so that a worker can start on its own imports first."""

from typing import TYPE_CHECKING, Any

from compile_explorer.errors import WorkloadError
from compile_explorer.plans.plan import Plan
from compile_explorer.sessions.spare_worker import start_spare
from compile_explorer.structure.pipelines import Model
from compile_explorer.workloads.demo import demo_workload
from compile_explorer.workloads.workload import Workload

if TYPE_CHECKING:
    from compile_explorer.ui.explorer.explorer import Explorer


def explore(
    model: Model | Workload | str | None = None,
    inputs: Any = None,
    *,
    plan: Plan | None = None,
    in_process: bool = False,
    **workload: Any,
) -> "Explorer":
    """Open an explorer. The model is never changed.

    Args:
        model: A module, a pipeline, a `ce.Workload`, or the name or folder of a Hugging Face model or pipeline.
            Left out, a small Llama that needs no download.
        inputs: As for `ce.Workload`, which also takes the other keywords: `kind`, `dtype`, `device` and so on.
        plan: The plan to start from; by default, what is compiled in the model already.
        in_process: Measure in this process, not in a worker.
    """
    if (model is None or isinstance(model, str)) and not in_process:
        start_spare()
    if not isinstance(model, Workload):
        model = Workload(demo_workload().model if model is None else model, inputs, **workload)
    elif inputs is not None or workload:
        raise WorkloadError("A Workload has its inputs and settings already. Give them to ce.Workload.")
    from compile_explorer.ui.explorer.explorer import Explorer

    return Explorer(model, plan, in_process)
