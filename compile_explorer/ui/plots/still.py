"""The explorer as one picture, for a notebook that is opened without a kernel."""

from dataclasses import replace

from compile_explorer.present.document import Document
from compile_explorer.results import module_times
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import figures, summary
from compile_explorer.ui.plots.text_tree import tree_document

_ROWS = 24


def tree_and_plan(outline: Outline, state: State) -> Document:
    """A search is left out, since a reader could not tell that it hides rows."""
    document = tree_document(outline, replace(state, search=""), _ROWS)
    if state.plan.rules or state.plan.function_settings:
        document.append(f"Plan{'' if _has_run(state) else ', not run yet'}: {summary.short_plan(state.plan)}")
    return document


def still_document(outline: Outline, state: State) -> Document:
    document, activity = tree_and_plan(outline, state), state.activity
    if activity and activity.profile:
        document += [_heading("Profiled", activity, state), *module_times.overview(activity.profile)]
        best = activity.profile.advice[0]
        document += [f"{best.title}. {best.why}", *summary.details(activity)]
    if not (activity and activity.has_plots) and state.shown_result:
        activity = Activity.of_result(state.shown_result, outline.tree)
    if activity and activity.has_plots:
        document.append(_heading("Measured" if activity.result else "No verdict", activity, state))
        document += [*summary.tiles(activity), figures.compile_times(activity), figures.latencies(activity)]
        document += [activity.result.why] if activity.result else []
    return document


def _has_run(state: State) -> bool:
    """A check only traces."""
    last = state.activity
    if (
        last
        and last.kind != "check"
        and last.plan == state.plan
        and any(s.calls for s in last.statuses.values())
    ):
        return True
    return any(result.plan == state.plan for result in state.results)


def _heading(what: str, activity: Activity, state: State) -> str:
    if activity.plan == state.plan:
        return f"{what}, with this plan:"
    return f"{what}, with another plan: {summary.short_plan(activity.plan)}"
