"""The explorer as one picture, for a notebook that is opened without a kernel."""

import textwrap
from collections.abc import Callable, Mapping
from colorsys import hls_to_rgb
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from compile_explorer.reports.theme import LIGHT, png
from compile_explorer.ui.model import hot_spots
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import figures, summary, text_tree

_ROWS = 24
_WIDTH, _MARGIN, _LINE, _PLOTS = 9.0, 0.15, 0.22, 2.2  # inches
_LETTER = 0.07  # One letter of the fixed-width font, which is drawn in whole pixels.
_LETTERS_IN_A_LINE = 130


Plot = Callable[[Axes], None]


def picture(title: str, outline: Outline, state: State, own_plot: Plot | None = None) -> bytes:
    return png(figure(title, outline, state, own_plot), dpi=100, transparent=False)


def figure(title: str, outline: Outline, state: State, own_plot: Plot | None = None) -> Figure:
    sheet = _Sheet()
    sheet.write(_MARGIN, title, 11, weight="bold")
    sheet.down(0.35)
    for line in text_tree.lines(outline, state, _ROWS):
        _draw_row(sheet, line)
    if state.plan.rules or state.plan.function_settings:
        sheet.paragraph(f"Plan: {summary.short_plan(state.plan)}")
    activity = state.activity
    if activity and activity.profile:
        sheet.paragraph(_heading("Profiled", activity, state))
        titles, lines = hot_spots.table(outline, activity.profile)
        for cells in (titles, *lines):
            for x, cell in zip((_MARGIN, 3.2, 5.3, 5.9, 7.4), cells, strict=False):
                sheet.write(x, cell, weight="bold" if cells is titles else "normal")
            sheet.down(_LINE)
    if not (activity and activity.has_plots) and state.results:
        of_this_plan = [result for result in state.results if result.plan == state.plan]
        activity = Activity.of_result((of_this_plan or state.results)[-1], outline.tree)
    if activity and activity.has_plots:
        sheet.paragraph(_heading("Measured" if activity.result else "No verdict", activity, state))
        _draw_trial(sheet, activity)
    if own_plot:
        sheet.plot({(0.06, 0.9): own_plot})
    return sheet.finished()


class _Sheet:
    """Filled from the top, in inches. Its height is known only at the end."""

    def __init__(self) -> None:
        self._y = 0.25
        self._texts: list[tuple[float, float, str, dict[str, Any]]] = []
        self._plotted: tuple[float, Mapping[tuple[float, float], Plot]] | None = None

    def down(self, inches: float) -> None:
        self._y += inches

    def write(self, x: float, text: str, size: float = 8, **style: Any) -> None:
        if text:
            self._texts.append((x, self._y, text, {"size": size, **style}))

    def paragraph(self, text: str) -> None:
        self.down(0.1)
        for line in textwrap.wrap(text, _LETTERS_IN_A_LINE):
            self.write(_MARGIN, line)
            self.down(_LINE)

    def plot(self, plots: Mapping[tuple[float, float], Plot]) -> None:
        """Each by its left edge and width."""
        self.down(_PLOTS)
        self._plotted = (self._y, plots)

    def finished(self) -> Figure:
        height = self._y
        sheet = Figure(figsize=(_WIDTH, height), facecolor="white")
        for x, y, text, style in self._texts:
            sheet.text(
                x / _WIDTH, 1 - y / height, text, va="center", color=LIGHT.text, parse_math=False, **style
            )
        if self._plotted:
            end, plots = self._plotted
            bottom, tall = (height - end + 0.45) / height, (_PLOTS - 0.75) / height
            for (left, width), draw in plots.items():
                draw(sheet.add_axes((left, bottom, width, tall)))
        return sheet


def _heading(what: str, activity: Activity, state: State) -> str:
    if activity.plan == state.plan:
        return f"{what}, with this plan:"
    return f"{what}, with another plan: {summary.short_plan(activity.plan)}"


def _draw_row(sheet: _Sheet, line: text_tree.Line) -> None:
    sheet.write(_MARGIN, line.place, family="monospace")
    wash = "none" if line.hue is None else hls_to_rgb(line.hue / 360, 0.89, 0.7)
    box = {"boxstyle": "round,pad=0.2", "facecolor": wash, "edgecolor": "none"}
    sheet.write(0.17 + len(line.place) * _LETTER, line.label, bbox=box)
    sheet.write(5.0, line.size, ha="right")
    sheet.write(5.2, line.backend)
    for part in textwrap.wrap(line.notes, 46) or [""]:
        sheet.write(6.1, part)
        sheet.down(_LINE)


def _draw_trial(sheet: _Sheet, activity: Activity) -> None:
    tiles = summary.tiles(activity)
    sheet.down(0.08)
    for field, size, weight in (("title", 8, "normal"), ("value", 11, "bold"), ("detail", 7.5, "normal")):
        for number, tile in enumerate(tiles):
            sheet.write(_MARGIN + number * 1.8, getattr(tile, field), size, weight=weight)
        sheet.down(_LINE)
    sheet.plot(
        {
            (0.02, 0.44): lambda axes: figures.draw_compile_times(
                axes, summary.compile_bars(activity), LIGHT
            ),
            (0.56, 0.42): lambda axes: figures.draw_latencies(axes, summary.latencies(activity), LIGHT),
        }
    )
