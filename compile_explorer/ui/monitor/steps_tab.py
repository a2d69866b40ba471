"""The monitor's Steps tab: the figures, the plot and the tables of the user's own loop."""

import time

from compile_explorer.monitoring.digest import Digest, digest
from compile_explorer.present.document import Document, Note, Table
from compile_explorer.present.drawing import LivePlot
from compile_explorer.ui.model.state import State
from compile_explorer.ui.monitor import words
from compile_explorer.ui.monitor.monitor_store import MonitorStore
from compile_explorer.ui.monitor.step_plot import steps_figure
from compile_explorer.ui.plots import summary
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.texts import html_of

SHOWN_STEPS = 2000
_SHOWN_LINES = 50
_PAUSE_PER_PLOT_S = 50


class StepsPanel:
    tab = "Steps", "Your loop's steps and compiles"

    def __init__(self, kit: Kit, store: MonitorStore) -> None:
        self.kit, self._store = kit, store
        self.text, self.tables = kit.html("", "ce-results"), kit.html("", "ce-steps")
        self.plot = kit.image("steps")
        self.widget = kit.stack(self.text, self.plot, self.tables)
        self._plot = LivePlot()
        self._next_plot = 0.0

    def draw(self, state: State) -> None:
        kit, recorder = self.kit, self._store.recorder
        timeline = recorder.timeline
        milestone = (recorder.keeper.changes[-1], timeline.compile_s, kit.theme, recorder.is_stepping)
        is_due = kit.changed("milestone", *milestone) or kit.must_plot or time.monotonic() >= self._next_plot
        if not (is_due and kit.changed("steps", timeline.count, *milestone)):
            return
        started = time.thread_time()
        found = digest(recorder, SHOWN_STEPS)
        set_visible(self.plot, bool(found.points))
        self.text.value = html_of(*words.tiles(found)) if found.step_count else html_of(Note(words.NO_STEPS))
        self.tables.value = html_of(*self._tables(found))
        if found.points:
            self.plot.value = self._plot.png(steps_figure(found), kit.theme)
        self._next_plot = time.monotonic() + _PAUSE_PER_PLOT_S * (time.thread_time() - started)

    def _tables(self, found: Digest) -> Document:
        """The newest lines first."""
        compiles, paces = words.compiles_table(found), words.paces_table(found)
        plans = {each.number: summary.short_plan(each.plan) for each in self._store.recorder.keeper.changes}
        with_rules = [
            [*row, plans.get(pace.plan, "")] for row, pace in zip(paces.rows, found.paces, strict=True)
        ]
        tables = [(compiles.titles, compiles.rows), ([*paces.titles, "Rules"], with_rules)]
        parts: Document = [Table(titles, rows[::-1][:_SHOWN_LINES]) for titles, rows in tables if rows]
        if functions := self._store.functions():
            names = ", ".join(status.path for status in functions)
            parts.append(Note("\n".join([f"Your program compiles {names}.", *words.region_lines(functions)])))
        return [*parts, words.NO_VERDICT] if found.step_count else parts
