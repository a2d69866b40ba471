"""What a region's state means, and what to try next, in plain words."""

from dataclasses import replace

from compile_explorer.plans.plan import Plan, with_dynamo_switches
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.present.wording import count
from compile_explorer.results.result import Result
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.ui.model import plan_edits
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import State

_MEANINGS = {
    "compiling": "It is compiling now.",
    "pending": "The step has not reached it yet.",
    "stopped": "The job ended before a call of it had finished.",
    "never_called": "A whole step ran without calling it.",
    "compiled": "It built a graph, and runs it.",
    "reused": "It runs a graph that another region built.",
    "partial": "It runs compiled in pieces, with Python between them.",
    "no_graph": "It was called, and no graph ran.",
    "fell_back": "It runs eager.",
}
_REMOVE_THE_CAUSE = "Remove the cause above from the step, or switch it off."


def meaning(status: RegionStatus, state: str) -> str:
    if state == "pending" and status.reason:
        return "Calls do not reach it."
    if state == "fell_back" and status.cause == "recompile_limit":
        return "It compiles no more. Its graphs go on serving, and calls that fit none of them run eager."
    if state == "partial" and _is_mostly_eager(status):
        return "It has a graph, but most of its calls ran eager."
    return _MEANINGS[state]


def next_step(status: RegionStatus, state: str) -> str:
    match state:
        case "compiling":
            return ""
        case "stopped":
            return "Press Run, and let it finish."
        case "pending" if status.cause == "enclosing_compile":
            return "Remove the torch.compile around it, or switch it off."
        case "pending":
            return status.reason and "Make that change to the model before you explore it, or switch it off."
        case "never_called":
            return "Switch it off, or measure a step that uses it. If its parent reads its weights, compile the parent."
        case "fell_back":
            return _after_falling_back(status)
        case "no_graph" | "partial":
            return _after_running_eager(status, state)
    if status.recompiles:
        return (
            "It compiled more than once. If the guard names a size, set dynamic to True, or take the narrower setting "
            "that the Shapes tab offers."
        )
    if status.backend in ("eager", "aot_eager"):
        return f"{status.backend} checks that it traces, and generates no faster code. Choose inductor for speed."
    return "Nothing to mend here. Results says whether the plan pays."


def mended_plan(outline: Outline, state: State) -> tuple[Plan, str]:
    """The plan as it is now, with the traced remedies for the inspected row, and what they do: empty without any."""
    plan, switches, places = state.plan, dict[Settings, set[str]](), set()
    if state.inspected is None or state.activity is None:
        return plan, ""
    ran = state.what_ran()
    for region in plan_edits.regions_at(state.regions, outline.rows[state.inspected].nodes, outline):
        for found in state.activity.status(ran[region.node]).breaks if region.node in ran else ():
            if found.remedy.plan:
                switches.setdefault(region.settings, set()).update(found.remedy.settings)
                places.add(found.place)
    for settings, names in switches.items():
        plan = with_dynamo_switches(plan, settings, names)
    named = " and ".join(sorted(set().union(*switches.values())))
    return (
        plan,
        named and f"Dynamo's {named} mends {count(len(places), 'graph break')} here, as a trace has shown.",
    )


def with_suggested_sizes(outline: Outline, state: State, result: Result) -> Plan | None:
    """The plan as it is now, with the `dynamic=` that a trial suggests. None if it compiles none of those regions."""
    if result.suggested_plan is None or result.plan == state.plan:
        return result.suggested_plan
    measured, wanted = resolve(outline.tree, result.plan), dict[Settings, Settings]()
    for path, suggested in resolve(outline.tree, result.suggested_plan).items():
        if path in state.regions and suggested.settings != measured[path].settings:
            own = state.regions[path].settings
            wanted[own] = _also_dynamic(wanted.get(own, own), suggested.settings, state.plan.is_linked)
    rules = (replace(r, settings=r.settings and wanted.get(r.settings, r.settings)) for r in state.plan.rules)
    return replace(state.plan, rules=tuple(rules)) if wanted else None


def _also_dynamic(own: Settings, suggested: Settings, is_linked: bool) -> Settings:
    """Names of the blocks' arguments would keep a plan from being linked."""
    if is_linked or True in (own.dynamic, suggested.dynamic):
        return Settings.of(**own.changed() | {"dynamic": True})
    both = {name: [*own.dimensions.get(name, ()), *found] for name, found in suggested.dimensions.items()}
    return Settings.of(**own.changed() | {"dynamic": {**own.dimensions, **both}})


def _after_running_eager(status: RegionStatus, state: str) -> str:
    if status.breaks:
        first = status.breaks[0]
        line = f"{first.file}:{first.line}" + (f" ({first.source})" if first.source else "")
        step = f"Mend the line at {line} as its remedy below says, or compile this module's children instead."
        if any(found.remedy.plan for found in status.breaks):
            step = "Press Use the remedy, and measure again."
        whole = " Inside a loop, try or with block, a break can leave the whole forward eager."
        return step + whole * (state == "no_graph")
    if status.cause == "no_operations":
        return "Switch it off, or compile its parent, so that there is tensor work to compile."
    if state == "no_graph" or _is_mostly_eager(status):
        return _REMOVE_THE_CAUSE
    return "Compile this module's children instead, or set fullgraph to see what splits it."


def _after_falling_back(status: RegionStatus) -> str:
    if status.cause == "recompile_limit":
        return (
            "Something that it depends on keeps changing. For a size, set dynamic to True; for a Python "
            "number, pass a tensor; for a few fixed values, raise recompile_limit."
        )
    if status.cause == "graph_break":
        return "Move the line named above out of forward, or turn fullgraph off to compile around it."
    if status.cause in ("tracing_error", "own_fault") or status.backend == "eager":
        return "No other backend would help. Compile this module's children instead, or switch it off."
    if status.backend == "aot_eager":
        return "Try the eager backend here: if that compiles, AOTAutograd is the cause, and otherwise tracing is."
    return "Try aot_eager here: if that compiles, the backend is the cause, and otherwise the module's code."


def _is_mostly_eager(status: RegionStatus) -> bool:
    return not status.breaks and status.eager_calls > status.calls / 2
