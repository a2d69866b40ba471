"""In the Results tab: what a check or a blame found, and the click that follows from wrong outputs."""

from compile_explorer.reports.markup import note, tag
from compile_explorer.results.diagnoses import blame_report, check_report
from compile_explorer.ui.editing import editor
from compile_explorer.ui.explorer import jobs
from compile_explorer.ui.explorer.explorer_store import ExplorerStore
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.panels.module_tab import diagnosis_rows

_FIND = "Find the wrong layer"


class DiagnosisPanel:
    def __init__(self, kit: Kit, store: ExplorerStore) -> None:
        self.kit = kit
        self.find = kit.button(
            _FIND,
            "Give each region eager's own inputs, and compare",
            lambda: jobs.blame(store, store.state.rtol),
            "ce-primary",
        )
        self.accept = kit.button(
            "Leave the culprits eager", "Take the proposed plan", self._accept, "ce-primary"
        )
        self.offers = kit.line(self.find, self.accept)

    def draw(self, state: State) -> None:
        activity = state.activity if state.activity and state.activity.plan == state.plan else None
        result = activity.result if activity and state.regions else None
        is_wrong = result is not None and not result.matches_eager
        # A step that cannot be compared as a whole often can be in its regions.
        self.find.description = "Compare layer by layer" if result and result.matches_eager is None else _FIND
        has_proposal = bool(activity and state.blame and state.blame.plan != state.plan)
        set_visible(self.find, is_wrong)
        set_visible(self.accept, has_proposal)
        set_visible(self.offers, is_wrong or has_proposal)

    def _accept(self) -> None:
        if found := self.kit.store.state.blame:
            editor.set_plan(self.kit.store, found.plan)


def diagnosis_text(found: check_report.Check | blame_report.Blame) -> str:
    if isinstance(found, check_report.Check):
        title, (_, verdict), *rows = "Check", *check_report.rows_of(found)
        is_fine = found.ok
    else:
        title, (_, verdict), *rows = "Blame", *blame_report.rows_of(found)
        is_fine = found.ok
    headline = note(f"{'✓' if is_fine else '✕'} {title}: {verdict}", "plain" if is_fine else "error")
    return headline + diagnosis_rows(rows) + tag("p", found.workload, "ce-soft ce-facts")
