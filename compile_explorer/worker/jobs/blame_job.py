"""Finding the regions that are wrong by themselves, and the plan without them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import resolve
from compile_explorer.protocol.context import Context, PlanJob
from compile_explorer.protocol.limits import require_tolerance
from compile_explorer.results.diagnoses.blame_report import Blame, Fault
from compile_explorer.structure.repeats import repeated_nodes
from compile_explorer.structure.selector_syntax import Selector, is_plain
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.torch_private.measuring.trials import eager_random_numbers, empty_compile_caches
from compile_explorer.worker.diagnosing.examining import (
    examine,
    narrowed,
    noting_errors,
    parts_of,
    with_causes,
)
from compile_explorer.worker.diagnosing.reproducing import reproducer_of
from compile_explorer.worker.stepping.agreement import compare_with_eager, meet_other_weights
from compile_explorer.worker.stepping.pairing import Pairing, forget_compiled
from compile_explorer.worker.stepping.steps import Steps, prepared_steps

_THE_LOSS = "The whole step matches eager once the loss runs eager, so the proposal compiles no functions."
_UNLINKED = "Each block was judged by itself, as under Plan.regional(). The whole step was compared linked."
_THE_LINK = (
    "The whole step matches eager once it is not linked, so the fault lies in the code around the blocks."
)
_ONLY_PARTS = "The proposal compiles the sound parts of the culprits, each as a region of its own."
_NOTHING_LEFT = "The proposal compiles nothing, since no part of the culprits gave a step that matches eager."
_BETWEEN_REGIONS = (
    "The whole step differs although no region left is wrong by itself. Small errors may add up, or what one "
    "region returns may be overwritten later. Try a smaller rtol, and look at the largest errors."
)


@dataclass(frozen=True)
class BlameJob(PlanJob):
    """See `ce.blame`."""

    rtol: float | None = None

    def __post_init__(self) -> None:
        require_tolerance(self.rtol)

    def run(self, context: Context) -> Blame:
        with context.exclusive(), prepared_steps(context) as steps, empty_compile_caches():
            forget_compiled(context)
            with eager_random_numbers():  # Nothing is timed.
                return self._blame(steps)

    def _blame(self, steps: Steps) -> Blame:
        context, regions = steps.context, resolve(steps.tree, self.plan)
        context.progress("Giving each region eager's inputs")
        with Pairing(steps) as pairing:
            found = examine(pairing, replace(self.plan, is_linked=False), self.rtol)
            statuses = pairing.applied.status()
            pairing.report = False
            context.progress("Comparing the whole step")
            matches = mended = self._matches(pairing, self.plan)
            proposal, notes = _with_eager(self.plan, list(found.faults)), [_UNLINKED] * self.plan.is_linked
            faults = found.faults and narrowed(pairing, regions, found.faults, self.rtol)
            if faults:
                context.progress("Comparing the whole step without the culprits")
                smaller = _around_the_wrong_parts(steps.tree, self.plan, faults)
                if smaller and self._matches(pairing, smaller):
                    proposal, mended, notes = smaller, True, [*notes, _ONLY_PARTS]
                else:
                    mended = self._matches(pairing, proposal)
            if mended is False and proposal.is_linked:
                unlinked = replace(proposal, is_linked=False)
                if self._matches(pairing, unlinked):
                    proposal, mended, notes = unlinked, True, [_THE_LINK]
            if mended is False and proposal.function_settings:
                without = replace(proposal, function_settings=None)
                if self._matches(pairing, without):
                    proposal, mended, notes = without, True, [_THE_LOSS]
            faults = faults and with_causes(pairing, regions, faults, self.rtol)
            reproducer = reproducer_of(pairing, regions, faults, self.rtol)
        notes += [_BETWEEN_REGIONS] * (mended is False)
        notes += [_NOTHING_LEFT] * bool(faults and not resolve(steps.tree, proposal))
        notes += [note for status in statuses.values() for note in status.notes]
        return Blame(
            workload=steps.subject.describe(),
            faults=faults,
            errors=found.errors,
            not_compared=found.not_compared,
            regions=statuses,
            matches_eager=matches,
            plan=proposal,
            plan_matches_eager=mended,
            notes=tuple(dict.fromkeys((*context.notes, *notes))),
            _reproducer=reproducer,
        )

    def _matches(self, pairing: Pairing, plan: Plan) -> bool | None:
        pairing.use(plan)
        with noting_errors(pairing):
            meet_other_weights(pairing)
            found = compare_with_eager(pairing, self.rtol, draws_as_eager=True)
            if found.note and plan is self.plan:
                pairing.steps.context.notes.append(f"The whole step: {found.note}")
            return found.matches
        return False


def _with_eager(plan: Plan, paths: list[str]) -> Plan:
    if not paths:
        return plan
    return replace(plan, is_linked=False).eager(_selector(paths))  # One graph cannot leave a part eager.


def _around_the_wrong_parts(tree: ModuleTree, plan: Plan, faults: Mapping[str, Fault]) -> Plan | None:
    """For culprits that are too much to leave eager: all that is compiled, or a model with its blocks."""
    regions, blocks = resolve(tree, plan), repeated_nodes(tree)
    large = [
        path
        for path in faults
        if not blocks.isdisjoint(set(regions[path].node.walk()) - {regions[path].node})
    ]
    if not (large := list(faults) if faults.keys() == regions.keys() else large):
        return None
    wrong = [
        part
        for path, fault in faults.items()
        for part in ((fault.submodule, *fault.also_in) if path in large else (path,))
    ]
    plan = _with_eager(plan, wrong)
    for path in large:
        # Only its own code is wrong, or its parts in one graph.
        if faults[path].submodule == path and (parts := [part.path for part in parts_of(regions[path].node)]):
            settings = regions[path].settings
            unnamed = {"dynamic": None} if settings.dimensions else {}  # Its parts have other arguments.
            plan = plan.compile(_selector(parts), **settings.changed() | unnamed)
    return plan if resolve(tree, plan) else None


def _selector(paths: list[str]) -> Selector:
    return ", ".join(path or "@root" for path in paths) if all(map(is_plain, paths)) else paths
