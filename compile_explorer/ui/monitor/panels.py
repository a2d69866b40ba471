"""The monitor's own toolbar and tabs. Its tree, selector box and Module tab are the explorer's."""

import time
from collections.abc import Callable
from typing import Any

from compile_explorer.monitoring.digest import Digest, digest
from compile_explorer.monitoring.recorder import Recorder
from compile_explorer.reports.markup import note, table, tag
from compile_explorer.results import wording
from compile_explorer.ui.model.state import State
from compile_explorer.ui.monitor import words
from compile_explorer.ui.monitor.following import Following
from compile_explorer.ui.monitor.step_plot import draw_steps
from compile_explorer.ui.monitor.trial import Trial
from compile_explorer.ui.plots import summary
from compile_explorer.ui.plots.live_plot import LivePlot
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.panels.file_tabs import ExportPanel
from compile_explorer.ui.widgets.panels.preset_bar import PresetBar
from compile_explorer.ui.widgets.panels.results_tab import tiles_html
from compile_explorer.ui.widgets.texts import by_cell

SHOWN_STEPS = 2000
_SHOWN_LINES = 50
_REST_PER_PLOT = 50


class MonitorToolbar:
    def __init__(self, kit: Kit, following: Following, trial: Trial) -> None:
        self._recorder, self._trial = following.recorder, trial
        self.presets = PresetBar(kit)
        self.trial = kit.button(
            "Run a trial", "Measure this plan against eager, on the recent calls", trial.ask
        )
        self.status = kit.html("", "ce-status")
        size = wording.size(kit.outline.tree.root.parameters)
        facts = tag("span", f"{size} parameters · your own loop", "ce-soft")
        title = tag("span", following.recorder.name, "ce-title") + facts
        self.widget = kit.stack(
            kit.line(kit.html(title, "ce-grow"), self.trial),
            kit.line(*self.presets.widgets, kit.line(self.status, classes=("ce-progress",))),
        )

    def draw(self, state: State) -> None:
        self.presets.draw(state)
        self.trial.disabled = self._trial.is_asked or not self._recorder.timeline.count
        self.status.value = tag("span", _status(self._recorder, self._trial.is_asked), "ce-soft")


def _status(recorder: Recorder, is_trial_asked: bool) -> str:
    if recorder.is_closed:
        return "Closed. The model is as it was."
    if recorder.compiling:
        return f"Compiling {recorder.compiling[0] or 'the model'}"
    if recorder.wanted not in (None, recorder.plan):
        return f"The plan changes at the next step{' with no backward due' * bool(recorder.waited_steps)}."
    if is_trial_asked:
        return "The trial starts when this cell ends."
    return f"Plan {recorder.changes[-1].number} is on. A switch takes effect at the next step."


class StepsPanel:
    def __init__(self, kit: Kit, following: Following) -> None:
        self.kit, self._following = kit, following
        self.text, self.tables = kit.html("", "ce-results"), kit.html("", "ce-steps")
        self.plot = kit.image("steps")
        self.widget = kit.stack(self.text, self.plot, self.tables)
        self._plot = LivePlot(draw_steps, left=0.09, width=0.87)
        self._next_plot = 0.0

    def draw(self, state: State) -> None:
        kit, recorder = self.kit, self._following.recorder
        timeline = recorder.timeline
        news = (
            len(recorder.changes) and recorder.changes[-1],
            timeline.compile_s,
            kit.theme,
            recorder.is_stepping,
        )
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
                str(each.number): summary.short_plan(each.plan) for each in self._following.recorder.changes
            }
            parts.append(
                table([*titles, "Rules"], [[*x, plans.get(x[0], "")] for x in lines[::-1][:_SHOWN_LINES]])
            )
        if functions := self._following.functions():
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


class MonitorExport(ExportPanel):
    def __init__(self, kit: Kit, following: Following) -> None:
        super().__init__(kit)
        self._following = following
        plan, report = (file for file in self.link.files if file["label"] in ("Plan", "Report"))
        self.link.files = [plan, report | {"path": "run.html", "hint": "steps, compiles and regions"}]

    def unready(self, state: State) -> list[str]:
        return []

    def savers(self) -> dict[str, Callable[..., Any]]:
        return super().savers() | {"Report": self._save_report}

    def _save_report(self, path: str, *, overwrite: bool = False) -> None:
        self._following.save_report(path, overwrite=overwrite)
        self.kit.store.update(notices=(f"Saved the report as {path}.",))
