"""Judging every call of a plan's regions, and looking into those that are wrong."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from compile_explorer.errors import ExplorerError
from compile_explorer.plans.plan import Plan, Rule
from compile_explorer.plans.regions import Region, resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.protocol.failures import ran_out_of_memory, summary
from compile_explorer.results.diagnoses.blame_report import Cause, Fault
from compile_explorer.runtime.attaching.directly_called import directly_called
from compile_explorer.structure.entry_methods import entered_parts
from compile_explorer.structure.tree import Node
from compile_explorer.worker.diagnosing.eager_calls import eager_calls
from compile_explorer.worker.diagnosing.judging import judge
from compile_explorer.worker.stepping.agreement import meet_other_weights
from compile_explorer.worker.stepping.comparing import Incomparable
from compile_explorer.worker.stepping.pairing import Pairing


@dataclass
class Findings:
    """By region. Each is in `errors` or in `not_compared`."""

    errors: dict[str, float] = field(default_factory=dict)
    faults: dict[str, Fault] = field(default_factory=dict)
    not_compared: dict[str, str] = field(default_factory=dict)


@contextmanager
def noting_errors(pairing: Pairing) -> Iterator[None]:
    """Around a whole step under a plan. Its error is a finding, and does not end the job."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ExplorerError) or ran_out_of_memory(error):
            raise
        pairing.steps.context.notice(f"The whole step raises {summary(error)}, which it does not in eager.")


def examine(pairing: Pairing, plan: Plan, rtol: float | None) -> Findings:
    steps, found = pairing.steps, Findings()
    regions = resolve(steps.tree, plan)
    called = {
        node.path: (path, node.module)
        for path, region in regions.items()
        for node in (region.node, *(directly_called(region.node) or entered_parts(steps.tree, region.node)))
    }
    pairing.use(plan)
    with noting_errors(pairing):
        meet_other_weights(pairing)
    for recorded in eager_calls(pairing, {name: module for name, (_, module) in called.items()}):
        steps.context.check_cancelled()
        path, module = called[recorded.path]
        if path in found.faults or path in found.not_compared:
            continue
        try:
            error, fault = judge(pairing, module, recorded, rtol)
        except Incomparable as obstacle:
            found.not_compared[path] = str(obstacle)
            continue
        found.errors[path] = max(found.errors.get(path, 0.0), error)
        if fault:
            found.faults[path] = fault
    for path, status in pairing.applied.status().items():
        if not status.graphs and path not in found.faults:
            why = f"It ran eager. {status.reason}" if status.calls else "The step never calls it."
            found.not_compared.setdefault(path, why)
    return Findings(
        {path: found.errors[path] for path in regions if path not in found.not_compared},
        {path: found.faults[path] for path in regions if path in found.faults},
        {path: found.not_compared[path] for path in regions if path in found.not_compared},
    )


def narrowed(
    pairing: Pairing, regions: Mapping[str, Region], faults: Mapping[str, Fault], rtol: float | None
) -> dict[str, Fault]:
    """Each culprit's parts are compiled alone, and then those of the first that is wrong, level by level."""
    found = {path: replace(fault, submodule=path) for path, fault in faults.items()}
    suspects = {path: regions[path].node for path in faults}
    while parts := {path: below for path, node in suspects.items() if (below := list(parts_of(node)))}:
        pairing.steps.context.progress("Looking for the smallest submodule that is wrong")
        rules = (
            Rule(tuple(node.path for node in nodes), on_its_own(regions[path].settings))
            for path, nodes in parts.items()
        )
        wrong, suspects = examine(pairing, Plan(tuple(rules)), rtol).faults, {}
        for path, nodes in parts.items():
            if faulty := [node for node in nodes if node.path in wrong]:
                suspects[path], others = faulty[0], (node.path for node in faulty[1:])
                found[path] = replace(
                    found[path], submodule=faulty[0].path, also_in=(*found[path].also_in, *others)
                )
    return found


def with_causes(
    pairing: Pairing, regions: Mapping[str, Region], faults: Mapping[str, Fault], rtol: float | None
) -> dict[str, Fault]:
    """`aot_eager` traces as Inductor does, forward and backward, and runs eager's own kernels."""

    def under(backend: str, paths: list[str]) -> Findings:
        pairing.steps.context.progress(f"Trying the {backend} backend on what is wrong")
        changes = {"backend": backend, "mode": None, "options": None}
        rules = (
            Rule((faults[path].submodule,), on_its_own(regions[path].settings).model_copy(update=changes))
            for path in paths
        )
        found = examine(pairing, Plan(tuple(rules)), rtol)
        for path, status in pairing.applied.status().items():
            # The wrong call may have run eager.
            if status.state in ("fell_back", "partial") and not status.breaks:
                found.not_compared[path] = status.reason
        return found

    with_autograd = under("aot_eager", list(faults))
    still_wrong = [path for path, fault in faults.items() if fault.submodule in with_autograd.faults]
    dynamo_alone = under("eager", still_wrong) if still_wrong else Findings()

    def cause(path: str) -> tuple[Cause, str]:
        if path in dynamo_alone.faults:
            return (
                "tracing",
                "The eager backend is wrong too, so Dynamo's graph is, and no backend would help.",
            )
        if path in with_autograd.faults:
            return (
                "tracing",
                "aot_eager is wrong too and the eager backend is not, which points to AOTAutograd.",
            )
        if path in with_autograd.not_compared:
            return "unknown", f"aot_eager could not be compared. {with_autograd.not_compared[path]}"
        return "backend", "aot_eager gets it right from the same trace."

    causes = {path: cause(fault.submodule) for path, fault in faults.items()}
    return {path: replace(faults[path], cause=kind, evidence=why) for path, (kind, why) in causes.items()}


def parts_of(node: Node) -> Iterator[Node]:
    """The nearest modules below it that have code of their own."""
    for child in dict.fromkeys(node.children.values()):
        yield from [child] if child.has_forward and not child.wraps else parts_of(child)


def on_its_own(settings: Settings) -> Settings:
    """Away from its rule, a module may lack the arguments, so sizes that are dynamic by name are left to Dynamo."""
    dynamic = settings.dynamic if isinstance(settings.dynamic, bool) else None
    return settings.model_copy(update={"dynamic": dynamic, "on_error": "fallback"})
