"""The explorer as one picture, for a notebook that is opened without a kernel."""

from compile_explorer.present.document import Document
from compile_explorer.ui.model import hot_spots
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import figures, summary
from compile_explorer.ui.plots.text_tree import tree_document

_ROWS = 24


def still_document(outline: Outline, state: State) -> Document:
    document, activity = tree_document(outline, state, _ROWS), state.activity
    if state.plan.rules or state.plan.function_settings:
        document.append(f"Plan: {summary.short_plan(state.plan)}")
    if activity and activity.profile:
        document += [_heading("Profiled", activity, state), hot_spots.table(outline, activity.profile)]
    if not (activity and activity.has_plots) and state.results:
        of_this_plan = [result for result in state.results if result.plan == state.plan]
        activity = Activity.of_result((of_this_plan or state.results)[-1], outline.tree)
    if activity and activity.has_plots:
        document.append(_heading("Measured" if activity.result else "No verdict", activity, state))
        document += [*summary.tiles(activity), figures.compile_times(activity), figures.latencies(activity)]
    return document


def _heading(what: str, activity: Activity, state: State) -> str:
    if activity.plan == state.plan:
        return f"{what}, with this plan:"
    return f"{what}, with another plan: {summary.short_plan(activity.plan)}"
