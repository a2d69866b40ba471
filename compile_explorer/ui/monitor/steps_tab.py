"""The monitor's Steps tab: the figures, the plot and the tables of the user's own loop."""

import time

from compile_explorer.monitoring.digest import Digest, digest
from compile_explorer.reports.markup import note, table, tag
from compile_explorer.results import wording
from compile_explorer.ui.explorer.results_tab import tiles_html
from compile_explorer.ui.model.state import State
from compile_explorer.ui.monitor import words
from compile_explorer.ui.monitor.monitor_store import MonitorStore
from compile_explorer.ui.monitor.step_plot import draw_steps
from compile_explorer.ui.plots import summary
from compile_explorer.ui.plots.live_plot import LivePlot
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.texts import by_cell

SHOWN_STEPS = 2000
_SHOWN_LINES = 50
_REST_PER_PLOT = 50


class StepsPanel:
    tab = "Steps", "Your loop's steps and compiles"

    def __init__(self, kit: Kit, store: MonitorStore) -> None:
        self.kit, self._store = kit, store
        self.text, self.tables = kit.html("", "ce-results"), kit.html("", "ce-steps")
        self.plot = kit.image("steps")
        self.widget = kit.stack(self.text, self.plot, self.tables)
        self._plot = LivePlot(draw_steps, left=0.09, width=0.87)
        self._next_plot = 0.0

    def draw(self, state: State) -> None:
        kit, recorder = self.kit, self._store.recorder
        timeline = recorder.timeline
        news = (recorder.keeper.changes[-1], timeline.compile_s, kit.theme, recorder.is_stepping)
        is_due = kit.changed("news of steps", *news) or kit.must_plot or time.monotonic() >= self._next_plot
        if not (is_due and kit.changed("steps", timeline.count, *news)):
            return
        started = time.thread_time()
        found = digest(recorder, SHOWN_STEPS)
        set_visible(self.plot, bool(found.points))
        self.text.value = tiles_html(_tiles(found)) if found.step_count else note(words.NO_STEPS)
        self.tables.value = self._tables(found)
        if found.points:
            self.plot.value = self._plot.png(found, kit.theme)
        self._next_plot = time.monotonic() + _REST_PER_PLOT * (time.thread_time() - started)

    def _tables(self, found: Digest) -> str:
        parts = []
        if found.compiles:
            titles, lines = words.compiles_table(found)
            parts.append(table(titles, lines[::-1][:_SHOWN_LINES]))
        if found.paces:
            titles, lines = words.paces_table(found)
            plans = {
                str(each.number): summary.short_plan(each.plan)
                for each in self._store.recorder.keeper.changes
            }
            parts.append(
                table([*titles, "Rules"], [[*x, plans.get(x[0], "")] for x in lines[::-1][:_SHOWN_LINES]])
            )
        if functions := self._store.functions():
            names = ", ".join(status.path for status in functions)
            lines_of = "\n".join(words.region_lines(functions))
            parts.append(note(by_cell(f"Your program compiles {names}.\n{lines_of}")))
        return "".join([*parts, tag("p", words.NO_VERDICT, "ce-soft") if found.step_count else ""])


def _tiles(found: Digest) -> list[summary.Tile]:
    pace, ms = found.main_pace, wording.milliseconds
    step = summary.Tile("Step", "–", "none has ended without a compile")
    if pace:
        step = summary.Tile(f"Step, plan {pace.plan}", ms(pace.ms), f"{pace.kind}, p95 {ms(pace.p95_ms)}")
    compiling = len(words.marks(found))
    return [
        step,
        summary.Tile("Steps", f"{found.step_count:,}", wording.count(found.pauses, "pause")),
        summary.Tile(
            "Compile time", wording.seconds(found.compile_s), f"in {wording.count(compiling, 'step')}"
        ),
    ]
