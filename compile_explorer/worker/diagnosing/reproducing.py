"""A culprit's reproducer: the graph of its wrong call, kept only if the script's own test finds it wrong too."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from compile_explorer.errors import ExplorerError
from compile_explorer.plans.plan import Plan, Rule
from compile_explorer.plans.regions import Region
from compile_explorer.plans.settings import Settings
from compile_explorer.present.wording import memory
from compile_explorer.protocol.failures import ran_out_of_memory, summary
from compile_explorer.results.diagnoses.blame_report import Fault
from compile_explorer.runtime.backends import choose_backend
from compile_explorer.runtime.reproducer import CapturedCall, Reproducer
from compile_explorer.torch_private.graph_source import GraphSource
from compile_explorer.worker.diagnosing.eager_calls import MOST_BYTES, eager_calls
from compile_explorer.worker.diagnosing.examining import examine, on_its_own
from compile_explorer.worker.diagnosing.judging import replay
from compile_explorer.worker.stepping.agreement import may_change_weights
from compile_explorer.worker.stepping.comparing import RTOL
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.workloads.randomness import seed_step

_ROUNDING = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
_MOST_TRIED = 3
"""Of the culprits, until one gives a reproducer."""


def reproducer_of(
    pairing: Pairing, regions: Mapping[str, Region], faults: Mapping[str, Fault], rtol: float | None
) -> Reproducer:
    """Of the smallest wrong module of the first culprit that has one."""
    first = Reproducer(why_not="no region is wrong by itself")
    for number, (path, fault) in enumerate(list(faults.items())[:_MOST_TRIED]):
        pairing.steps.context.progress("Making a reproducer")
        found = _of_module(pairing, fault, on_its_own(regions[path].settings), rtol)
        if not found.why_not:
            return found
        first = first if number else found
    return first


def _of_module(pairing: Pairing, fault: Fault, settings: Settings, rtol: float | None) -> Reproducer:
    steps, path, name = pairing.steps, fault.submodule, repr(fault.submodule or "@root")
    if not (own := examine(pairing, Plan((Rule((path,), settings),)), rtol).faults.get(path)):
        return Reproducer(why_not=f"{name} is not wrong when it is compiled again, by itself")
    backend, _ = choose_backend(settings, steps.subject.device)
    about = f"Compiled with {backend}, {name} is wrong in the {own.where}. {own.tensor}: {own.detail}."
    why_not = f"Dynamo captured no graph in the wrong call of {name}"
    for call in _graph_calls(pairing, path, settings, own.call):
        if call.weight_bytes > MOST_BYTES:
            why_not = f"the weights of {name} take more than the {memory(MOST_BYTES)} that are kept"
            continue
        trains = may_change_weights(steps)
        rounding = max(_ROUNDING.get(dtype, RTOL) for dtype in call.dtypes) if rtol is None else rtol
        if (draft := call.reproducer(settings, backend, about, rounding, trains)).why_not:
            why_not = draft.why_not
            continue
        error, why_not = _error_of(draft, name, fault, steps.subject.device)
        if error > rounding:
            # Half way from rounding to the fault, so that neither passes for the other on another machine.
            tolerance = math.sqrt(rounding * max(rounding, min(error, 1.0)))
            return call.reproducer(settings, backend, about, tolerance, trains)
    return Reproducer(why_not=why_not)


def _graph_calls(pairing: Pairing, path: str, settings: Settings, number: int) -> list[CapturedCall]:
    """Those in the module's call of that number. The earlier calls run too, since they make sizes dynamic."""
    captured: dict[int, CapturedCall] = {}
    is_wanted = False

    def capturing(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        source = GraphSource.of(graph)

        def run(*given: Any) -> Any:
            if is_wanted and id(source) not in captured:
                captured[id(source)] = CapturedCall(source, given)
            return graph.forward(*given)

        return run

    changes = {"backend": capturing, "mode": None, "options": None}
    pairing.use(Plan((Rule((path,), settings.model_copy(update=changes)),)))
    module = pairing.steps.tree.nodes[path].module
    for recorded in eager_calls(pairing, {path: module}):
        is_wanted = recorded.number == number
        try:
            replay(module, recorded, pairing.steps, None)
        except Exception as error:
            # Where tracing is at fault it raises under any backend, and the script's test then says so.
            if isinstance(error, ExplorerError) or ran_out_of_memory(error):
                raise
        if is_wanted:
            break
    return list(captured.values())


def _error_of(draft: Reproducer, name: str, fault: Fault, device: torch.device) -> tuple[float, str]:
    """By the script's own code, and why there is no reproducer if that error is only rounding."""
    with tempfile.TemporaryDirectory() as folder:
        script = draft.save(folder)
        scope: dict[str, Any] = {"__name__": __name__, "__file__": str(script)}
        try:
            exec(compile(script.read_bytes(), script, "exec"), scope)
            case, results = scope["CASE"], scope["results"]
            case.seed = partial(
                seed_step, device=device
            )  # It leaves the generators of a user's process alone.
            expected = results(case)
            results(case, backend="eager")
        except Exception as error:  # noqa: BLE001 - it becomes the reason
            return 0.0, f"the graph of {name} does not run by itself ({summary(error)})"
        try:
            error_found, _ = scope["worst_error"](expected, results(case, **case.settings))
        except Exception as error:  # noqa: BLE001 - this is the fault
            return (0.0, "it ran out of memory") if ran_out_of_memory(error) else (math.inf, "")
    return (
        error_found,
        f"the graph of {name} gives the same compiled and uncompiled, but for rounding. {fault.evidence}",
    )
