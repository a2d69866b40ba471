"""The explorer's widget: its toolbar and tabs, and when it is drawn during a job."""

import time
from typing import Any

from compile_explorer.ui.editing.store import Urgency
from compile_explorer.ui.explorer import trial_files
from compile_explorer.ui.explorer.explorer_store import POLL_S, ExplorerStore
from compile_explorer.ui.explorer.history_tab import HistoryPanel
from compile_explorer.ui.explorer.job_toolbar import JobToolbar
from compile_explorer.ui.explorer.results_tab import ResultsPanel
from compile_explorer.ui.explorer.shapes_tab import ShapesPanel
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit, Tab
from compile_explorer.ui.widgets.panels.file_tabs import ExportPanel, File, ImportPanel
from compile_explorer.ui.widgets.panels.module_tab import DetailPanel
from compile_explorer.ui.widgets.view import View

_LONGEST_WAIT_S = 0.25
_FILES = {
    "Compiled": File(
        "model.compiled", "the code of the trial in Results", trial_files.start_saving_compiled, "results"
    ),
    "Report": File("report.html", "the trials ticked in History", trial_files.save_report, "results"),
    "Trace": File("trace.json", "the last profile, for Perfetto", trial_files.save_trace, "profile"),
    "Baseline": File("ok.json", "the last check, to check against", trial_files.save_baseline, "check"),
    "Reproducer": File("repro", "the last wrong layer, as a script", trial_files.save_reproducer, "blame"),
    "nsys folder": File(
        "nsys-run", "saves the workload there", trial_files.nsys_command, verb="Show nsys line"
    ),
}


class ExplorerView(View):
    def __init__(self, store: ExplorerStore) -> None:
        self._store, kit = store, Kit(store)
        tabs: dict[str, Tab] = {
            "results": ResultsPanel(kit, store),
            "module": DetailPanel(kit),
            "shapes": ShapesPanel(kit),
            "history": HistoryPanel(kit, store),
            "export": ExportPanel(kit, _FILES),
            "import": ImportPanel(kit),
        }
        super().__init__(kit, JobToolbar(kit, store), tabs)

    def draw(self, urgency: Urgency) -> None:
        # In live mode, wait briefly for a new plan's first sample: the browser's redraw would slow that step.
        state = self._store.state
        is_quick = state.activity is not None and state.activity.quickest_pair_s < _LONGEST_WAIT_S / 2
        if self.kit.changed("live plan", state.plan) and is_quick:
            deadline = time.monotonic() + _LONGEST_WAIT_S
            while self._store.state.awaits_sample and time.monotonic() < deadline:
                time.sleep(POLL_S / 4)
        super().draw(urgency)

    def pause_s(self, state: State) -> float:
        """Short until a click has its first sample; long while steps are timed, which drawing disturbs."""
        if state.awaits_sample:
            return 0.1
        return 0.5 if state.activity and state.activity.is_stepping else 0.2

    def on_page(self, message: dict[str, Any]) -> None:
        store = self._store
        if message["action"] == "shown":
            store.warm_up()
        elif message["action"] == "removed":
            # Running a cell again would otherwise leave one more worker behind each time.
            store.end_worker(unless_running=store.run is not store.ends_with_page)
            store.redraw()
        else:
            super().on_page(message)
