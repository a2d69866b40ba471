"""The History tab: every trial, a break-even plot of those picked, and tuning."""

from typing import Any

import ipywidgets

from compile_explorer.present.document import Aside, Section
from compile_explorer.present.figure import Axis, Figure
from compile_explorer.results import comparison_report
from compile_explorer.results.break_even import break_even_figure
from compile_explorer.results.conditions import why_incomparable
from compile_explorer.results.result import Result
from compile_explorer.trials.tune import TUNE_BUDGET_S, TUNE_STEPS
from compile_explorer.ui.explorer import history, jobs
from compile_explorer.ui.explorer.explorer_store import ExplorerStore
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import summary
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.plot import Plot
from compile_explorer.ui.widgets.texts import html_of


class HistoryPanel:
    tab = "History", "Every trial so far, and tuning"

    def __init__(self, kit: Kit, store: ExplorerStore) -> None:
        self.kit = kit
        self.table, table = kit.part("history.js", self._on_message, "ce-history", trials=[])
        self.plot = Plot(kit, "break-even")
        self.steps = steps = kit.make(ipywidgets.IntText, value=TUNE_STEPS, description="Steps in your job")
        budget = kit.make(ipywidgets.IntText, value=TUNE_BUDGET_S, description="Search for (s)")
        self.tune = kit.button(
            "Start tuning",
            "A plan that proves better replaces yours",
            lambda: jobs.start_from_page(store, lambda store: jobs.tune(store, steps.value, budget.value)),
        )
        about = "Try plans, and take the one that ends your job soonest, compile time included."
        form = kit.stack(
            kit.html(html_of(Section("Tune", [Aside(about)]))),
            steps,
            budget,
            self.tune,
            classes=("ce-tuning",),
        )
        self.widget = kit.stack(table, kit.line(self.plot.widget, form, classes=("ce-top",)))

    def draw(self, state: State) -> None:
        results = state.results
        self.tune.disabled = state.busy or bool(state.why_not_runnable)
        if state.job_steps and self.kit.changed("job steps", state.job_steps):
            self.steps.value = state.job_steps
        set_visible(self.plot.widget, bool(results))
        if self.kit.changed("trials", len(results), state.unticked, state.plan):
            self.table.trials = [
                {
                    "cells": _cells(result),
                    "tone": summary.verdict_tile(result).tone,
                    "picked": index not in state.unticked,
                    "current": result.plan == state.plan,
                }
                for index, result in enumerate(results)
            ]
        if results and self.kit.changed("break-even", len(results), state.unticked, state.job_steps):
            self.plot.show_all()
            self.plot.show(_figure(state))

    def _on_message(self, message: dict[str, Any]) -> None:
        if message["action"] == "restore":
            history.restore(self.kit.store, message["index"])
        else:
            history.compare(self.kit.store, *message["indices"])


def _figure(state: State) -> Figure:
    if problem := why_incomparable(compared := summary.compared(state)):
        return Figure("", Axis(), if_empty=f"{problem} Tick those that belong together.")
    return break_even_figure(compared, state.job_steps)


def _cells(result: Result) -> list[str]:
    """Those that history.js has titles for."""
    cells = comparison_report.cells(result)
    titles = ("Verdict", "Speed-up", "Step", "Compile", "Break-even", "Outputs")
    return [summary.trial_name(result), *(cells[title] for title in titles)]
