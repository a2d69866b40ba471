"""One call of one module, compiled and eager on the same inputs."""

import math
from dataclasses import dataclass

from torch import nn

from compile_explorer.errors import ExplorerError
from compile_explorer.protocol.failures import ran_out_of_memory, summary
from compile_explorer.results.diagnoses.blame_report import Fault
from compile_explorer.torch_private.measuring.precision import Precision
from compile_explorer.worker.diagnosing.eager_calls import Recorded
from compile_explorer.worker.diagnosing.replaying import replay
from compile_explorer.worker.stepping.comparing import GRADIENT, Incomparable, Seen
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.worker.stepping.same_draws import compare_runs
from compile_explorer.workloads.inputs import describe_inputs


@dataclass(frozen=True)
class Judgement:
    error: float
    fault: Fault | None = None


class _PlanRaised(Exception):
    pass


def judge(pairing: Pairing, module: nn.Module, recorded: Recorded, rtol: float | None) -> Judgement:
    """Raises `Incomparable` where there is nothing to say."""
    steps = pairing.steps

    def run(precision: Precision | None, failure: type[Exception] = Incomparable) -> Seen:
        try:
            with steps.around_step():
                return replay(module, recorded, steps, precision)
        except Exception as error:
            if precision or isinstance(error, ExplorerError) or ran_out_of_memory(error):
                raise
            why = "It cannot be called outside its model: " * (failure is Incomparable)
            raise failure(why + summary(error)) from error

    try:
        found, _ = compare_runs(pairing, run, 0, rtol, run_plan=lambda: run(None, _PlanRaised))
    except _PlanRaised as error:
        return Judgement(
            math.inf, _fault(recorded, "the call", math.inf, f"it raises {error}, which eager does not")
        )
    if not found.wrong:
        return Judgement(found.error)
    return Judgement(found.error, _fault(recorded, found.wrong[0], found.first_error, found.detail))


def _fault(recorded: Recorded, tensor: str, error: float, detail: str) -> Fault:
    return Fault(
        where="backward" if tensor.startswith(GRADIENT) else "forward",
        tensor=tensor,
        error=error,
        call=recorded.number,
        inputs=describe_inputs(next(iter((*recorded.call.args, *recorded.call.kwargs.values())), None)),
        detail=detail,
    )
