"""The History tab: every trial, and a comparison of those picked."""

import ipywidgets

from compile_explorer.trials.result import Result
from compile_explorer.ui import summary, wording
from compile_explorer.ui.panels.kit import Kit, set_visible, table, tag
from compile_explorer.ui.state import State

_TITLES = ["Trial", "Plan", "Verdict", "Speed-up", "Step", "Compile", "Break-even", "Outputs"]


class HistoryPanel:
    def __init__(self, kit: Kit) -> None:
        self.kit, explorer = kit, kit.explorer
        self.table = kit.html("", "ce-history")
        self.picker = kit.own(ipywidgets.SelectMultiple(rows=6))
        self.back = kit.button(
            "Go back to its plan", "Pick one trial first", lambda: explorer.restore(self.picker.value[0])
        )
        self.plot = kit.image("break-even")
        hint = kit.html(tag("span", "Pick trials to compare (Ctrl or ⌘ for several)", "ce-soft"))
        self.comparison = kit.line(kit.stack(hint, self.picker, self.back), self.plot, classes=("ce-top",))
        self.widget = kit.stack(self.table, self.comparison)
        self._drawing = False
        self.picker.observe(
            kit.guarded(lambda change: self._drawing or explorer.compare(*change.new)), "value"
        )

    def draw(self, state: State) -> None:
        results = state.results
        if not self.kit.changed("history", len(results), state.compared, self.kit.theme):
            return
        set_visible(self.comparison, bool(results))
        if not results:
            self.table.value = tag("p", "Each finished trial will be listed here.", "ce-soft")
            return
        self.table.value = table(_TITLES, [_row(index, result) for index, result in enumerate(results)])
        self._drawing = True  # New options clear the picker's value, which is no choice of the user's.
        try:
            if len(self.picker.options) != len(results):
                self.picker.options = [
                    (f"{i}: {summary.short_plan(r.plan)}", i) for i, r in enumerate(results)
                ]
            self.picker.value = state.compared
        finally:
            self._drawing = False
        self.back.disabled = len(state.compared) != 1


def _row(index: int, result: Result) -> list[str]:
    low, high = result.speedup_interval
    return [
        str(index),
        summary.short_plan(result.plan),
        result.verdict or "none",
        f"{result.speedup:.2f}× ({low:.2f} to {high:.2f})",
        wording.milliseconds(result.step_ms),
        wording.seconds(result.compile_s),
        "–" if result.break_even_steps is None else wording.count(result.break_even_steps, "step"),
        summary.OUTPUTS[result.matches_eager],
    ]
