"""The explorer without a kernel: a text tree for terminals and tests, and a picture for saved notebooks."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from colorsys import hls_to_rgb
from dataclasses import replace
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from compile_explorer.reports.theme import LIGHT, png
from compile_explorer.results import wording
from compile_explorer.ui.model import marks
from compile_explorer.ui.model.outline import Outline, class_hue
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import figures, summary

_BOXES = {"on": "[x]", "inside": "[.]", "mixed": "[-]", "off": "[ ]", "none": "   "}
_TEXT_ROWS, _PICTURE_ROWS = 60, 18
_WIDTH, _LINE, _TILES, _PLOTS = 9.0, 0.22, 0.85, 2.2  # inches
_LETTER = 0.07  # One letter of the fixed-width font, which is drawn in whole pixels.


class _Line(NamedTuple):
    start: str
    label: str
    hue: int | None
    size: str = ""
    backend: str = ""
    notes: str = ""


def text_tree(outline: Outline, state: State) -> str:
    """It holds no address and no timing, so the same state always gives the same text."""
    # What a running job has reached depends on the moment.
    lines = list(_lines(outline, replace(state, activity=None) if state.busy else state, _TEXT_ROWS))
    width = max(len(f"{line.start}{line.label}") for line in lines)
    backends = max(len(line.backend) for line in lines)
    return "\n".join(
        f"{line.start + line.label:<{width}}  {line.size:>5}  {line.backend:<{backends}}  {line.notes}".rstrip()
        for line in lines
    )


def picture(title: str, outline: Outline, state: State) -> bytes:
    lines = list(_lines(outline, state, _PICTURE_ROWS))
    activity = state.activity if state.activity and state.activity.has_plots else None
    top = 0.6 + _LINE * len(lines)
    height = top + (0.3 + _TILES + _PLOTS if activity else 0.05)
    figure = Figure(figsize=(_WIDTH, height), facecolor="white")

    def write(x: float, y: float, text: str, size: float = 8, **style: Any) -> None:
        place = (x / _WIDTH, 1 - y / height)
        figure.text(*place, text, size=size, va="center", color=LIGHT.text, parse_math=False, **style)

    write(0.15, 0.25, title, 11, weight="bold")
    for number, line in enumerate(lines):
        y = 0.6 + _LINE * number
        write(0.15, y, line.start, family="monospace")
        wash = "none" if line.hue is None else hls_to_rgb(line.hue / 360, 0.89, 0.7)
        box = {"boxstyle": "round,pad=0.2", "facecolor": wash, "edgecolor": "none"}
        write(0.17 + len(line.start) * _LETTER, y, line.label, bbox=box)
        write(5.5, y, line.size, ha="right")
        write(5.7, y, line.backend)
        write(6.6, y, line.notes)
    if activity:
        about = f"{'Measured' if activity.result else 'No verdict'}: {summary.short_plan(activity.plan)}"
        write(0.15, top + 0.05, textwrap.shorten(about, 140))
        for number, tile in enumerate(summary.tiles(activity)):
            x = 0.15 + number * 1.8
            write(x, top + 0.4, tile.title)
            write(x, top + 0.62, tile.value, 11, weight="bold")
            write(x, top + 0.84, tile.detail, 7.5)
        bottom, tall = 0.45 / height, (_PLOTS - 0.75) / height
        left, right = figure.add_axes((0.02, bottom, 0.44, tall)), figure.add_axes((0.56, bottom, 0.42, tall))
        figures.draw_compile_times(left, summary.compile_bars(activity), LIGHT)
        figures.draw_latencies(right, summary.latencies(activity), LIGHT)
    return png(figure, dpi=100, transparent=False)


def _lines(outline: Outline, state: State, most: int) -> Iterator[_Line]:
    switches = state.switches
    chips = marks.chips(outline, state.region_states())
    matched = {outline.row_of[node] for node in state.selection.nodes}
    below = Counter(above for index in matched for above in outline.ancestors(index))
    visible = outline.found(state.search) if state.search.strip() else outline.visible(state.expanded)
    unfolded = {outline.rows[index].parent for index in visible}
    if not visible:
        yield _Line(f"No module has {state.search!r} in its name or class.", "", None)
    for index in visible[:most]:
        row = outline.rows[index]
        is_folded = index in outline.parents and index not in unfolded
        hidden = below[index] if is_folded else 0
        notes = [
            *([chips[index].text] if index in chips and (is_folded or not chips[index].is_tally) else []),
            *(text for text, _ in outline.tags(index)),
            *(["match"] if index in matched else []),
            *([wording.count(hidden, "match", "matches")] if hidden else []),
        ]
        sign = "+" if is_folded else " "
        name = f"{row.name if row.name.isprintable() else repr(row.name)} " if row.name else ""
        start = f"{_BOXES[switches[index].position]} {'  ' * row.depth}{sign} {name}"
        size = wording.size(row.parameters)
        yield _Line(
            start, row.label, class_hue(row.class_name), size, switches[index].backend, ", ".join(notes)
        )
    if len(visible) > most:
        yield _Line(f"… and {wording.count(len(visible) - most, 'more row')}", "", None)
