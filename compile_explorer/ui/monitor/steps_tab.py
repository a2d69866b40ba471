"""The monitor's Steps tab: the figures, the plots and the tables of the user's own loop."""

from compile_explorer.monitoring.digest import Digest, digest
from compile_explorer.present.document import Document, Note, Table
from compile_explorer.ui.model.state import State
from compile_explorer.ui.monitor import words
from compile_explorer.ui.monitor.monitor_store import MonitorStore
from compile_explorer.ui.monitor.step_plot import memory_figure, steps_figure
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.plot import Plot
from compile_explorer.ui.widgets.texts import html_of


class StepsPanel:
    tab = "Steps", "Your loop's steps and compiles"

    def __init__(self, kit: Kit, store: MonitorStore) -> None:
        self.kit, self._store = kit, store
        self.text, self.tables = kit.html("", "ce-results"), kit.html("", "ce-steps")
        self.plot = Plot(kit, "steps")
        self.memory = Plot(kit, "memory", zooms_with=self.plot)
        self.plots = kit.stack(self.plot.widget, self.memory.widget)
        self.widget = kit.stack(self.text, self.plots, self.tables)

    def draw(self, state: State) -> None:
        kit, recorder, zoom = self.kit, self._store.recorder, self.plot.zoom
        self.plot.draw(state)
        timeline = recorder.timeline
        timeline.read_card()
        progress = (timeline.count, timeline.compile_s, timeline.card.oldest_unread(), recorder.is_stepping)
        if not kit.changed("steps", *progress, recorder.keeper.changes[-1], zoom):
            return
        found, rules = digest(recorder, zoom), self._store.rules_by_plan()
        set_visible(self.plots, bool(found.paces))
        self.text.value = html_of(*words.tiles(found)) if found.step_count else html_of(Note(words.NO_STEPS))
        self.tables.value = html_of(*self._tables(found, rules))
        if found.paces:
            self.plot.show(steps_figure(found, rules))
            self.memory.show(memory_figure(found, rules))

    def _tables(self, found: Digest, rules: dict[int, str]) -> Document:
        """The newest lines first."""
        tables = [words.compiles_table(found), words.paces_table(found, rules)]
        parts: Document = [Table(table.titles, table.rows[::-1]) for table in tables if table.rows]
        if functions := self._store.functions():
            names = ", ".join(status.path for status in functions)
            parts.append(Note("\n".join([f"Your program compiles {names}.", *words.region_lines(functions)])))
        return [*parts, words.NO_VERDICT] if found.step_count else parts
