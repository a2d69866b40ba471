"""Figures that are saved, through matplotlib. It uses the Figure API alone, so pyplot's state is untouched."""

import io
import textwrap
from collections.abc import Sequence
from math import inf
from typing import Any

import matplotlib.figure
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FixedLocator, MaxNLocator, NullFormatter

from compile_explorer.present.figure import ORANGE, Axis, Bar, Figure, Mark, Point

DPI = 160
TEXT, _GRID = "#30363d", "#dde1e6"
LEGEND_COLUMNS = 3
_LINES = {"solid": "-", "dashed": "--", "dotted": ":"}
_MARKERS = {"dots": ".", "pluses": "+", "crosses": "x", "ticks": "_"}
_LETTERS_ACROSS, _LETTERS_IN_LEGEND, _LETTERS_IN_CAPTION = 64, 36, 118


def drawn(figure: Figure) -> matplotlib.figure.Figure:
    caption = textwrap.fill(figure.caption, _LETTERS_IN_CAPTION)
    lines = sum(len(_legend_text(series.name).splitlines()) for series in figure.series)
    height = max(3.0, 0.6 + 0.2 * lines) + 0.15 * len(caption.splitlines())
    canvas = matplotlib.figure.Figure(figsize=(7.2, height), layout="constrained")
    draw(canvas.add_subplot(), figure)
    if caption:
        canvas.supxlabel(caption, x=0.01, ha="left", **_ink(8))
    return canvas


def png(figure: Figure) -> bytes:
    return saved(drawn(figure), dpi=DPI)


def saved(canvas: matplotlib.figure.Figure, **options: Any) -> bytes:
    file = io.BytesIO()
    canvas.savefig(file, format="png", pil_kwargs={"compress_level": 3}, **options)
    return file.getvalue()


def draw(axes: Axes, figure: Figure) -> None:
    _style(axes, figure)
    if not (figure.series or figure.bars):
        axes.text(0.5, 0.5, figure.if_empty, transform=axes.transAxes, ha="center", **_ink(9, alpha=0.7))
        return
    named = []
    for series in figure.series:
        look: dict[str, Any] = {"ls": _LINES.get(series.style, ""), "lw": 1.5}
        if series.style in _MARKERS:
            look |= {"marker": _MARKERS[series.style], "ms": 3.5, "mew": 0.7, "alpha": 0.45}
        [line] = axes.plot(*zip(*series.points, strict=True), color=series.colour, **look)
        named += [(line, series.name)] if series.name else []
    _scale(axes, "x", figure.x)
    if figure.y:
        _scale(axes, "y", figure.y)
    _draw_bars(axes, figure.bars)
    _draw_points(axes, figure.points)
    dividers = [mark for mark in figure.dividers if mark.x >= axes.get_xlim()[0]]
    for mark in dividers:
        axes.axvline(mark.x, color=TEXT, lw=0.8, ls=":")
    _label(axes, dividers, 0.03, "left")
    if places := [mark.x for mark in figure.compiles]:
        look = {"ms": 5, "color": ORANGE, "transform": axes.get_xaxis_transform(), "clip_on": False}
        named.append((axes.plot(places, [0.88] * len(places), "v", **look)[0], "compile"))
        _label(axes, figure.compiles, 0.93, "center")
    if named:
        _draw_legend(axes, named, figure.legend == "below")


def _ink(size: float, **more: Any) -> dict[str, Any]:
    """The look of a text. A name such as $a$ is no formula."""
    return {"color": TEXT, "size": size, "parse_math": False, **more}


def _style(axes: Axes, figure: Figure) -> None:
    # A title with no height of its own makes matplotlib measure every label.
    axes.set_title(figure.title, loc="left", y=1, weight="bold", **_ink(9.5))
    axes.set_xlabel(figure.x.label, labelpad=2, loc="left", **_ink(8))
    axes.set_ylabel(figure.y.label if figure.y else "", **_ink(8))
    axes.tick_params(which="both", labelsize=8, length=0, labelcolor=TEXT)
    axes.xaxis.set_visible(bool(figure.series or figure.bars))
    axes.yaxis.set_visible(bool(figure.series))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_GRID)
    axes.set_facecolor("none")
    axes.set_axisbelow(True)
    axes.grid(True, color=_GRID, lw=0.6)
    axes.xaxis.grid(figure.x.scale != "whole")


def _scale(axes: Axes, name: str, axis: Axis) -> None:
    ticked, limits = axes.xaxis if name == "x" else axes.yaxis, axis.span
    if axis.scale == "log":
        axes.set(**{f"{name}scale": "log"})
        ticked.set_major_formatter(EngFormatter(sep="") if name == "x" else "{x:,.10g}")
        ticked.set_minor_formatter(NullFormatter())
    elif limits:
        ticks = MaxNLocator(6, integer=axis.scale == "whole", steps=(1, 2, 5, 10)).tick_values(*limits)
        ticked.set_major_locator(FixedLocator(ticks))
        limits = ticks[0], ticks[-1]
    if limits:
        axes.set(**{f"{name}lim": limits})


def _draw_bars(axes: Axes, bars: Sequence[Bar]) -> None:
    """Each has its label above it, where a long path has room."""
    for place, bar in enumerate(bars):
        axes.barh(place, bar.value, height=0.34, color=bar.colour, alpha=0.45 if bar.is_faint else 1)
        axes.plot([0, 0], [place - 0.15, place + 0.15], color=bar.colour, lw=2, clip_on=False)
        axes.text(0, place - 0.24, bar.label, **_ink(8))
    if bars:
        axes.set_ylim(max(len(bars), 3.5) - 0.6, -0.8)


def _draw_points(axes: Axes, points: Sequence[Point]) -> None:
    for index, point in enumerate(points):
        at, marker = (point.x, point.y), "o" if point.shape == "dot" else "D"
        axes.plot(*at, marker, color=point.colour, ms=5.5, mec=TEXT, mew=0.6)
        # Neighbours go to different heights, so that close ones stay readable.
        offset, leader = (-8, 14 + 12 * (index % 3)), {"arrowstyle": "-", "color": point.colour, "lw": 0.6}
        look = _ink(8, ha="right", color=point.colour)
        axes.annotate(point.label, at, offset, textcoords="offset points", arrowprops=leader, **look)


def _label(axes: Axes, marks: Sequence[Mark], height: float, align: str) -> None:
    """From the right, so that the newest has its label where there is no room for all."""
    left, right = axes.get_xlim()
    letter, taken_from = (right - left) / _LETTERS_ACROSS, inf
    look = _ink(7, ha=align, clip_on=align == "left")
    for mark in reversed(marks):
        room = (taken_from - mark.x) / letter
        if label := next((text for text in mark.labels if len(text) + 1 < room), ""):
            axes.text(mark.x, height, f" {label} ", transform=axes.get_xaxis_transform(), **look)
            taken_from = mark.x


def _legend_text(name: str) -> str:
    return textwrap.fill(name, _LETTERS_IN_LEGEND)


def _draw_legend(axes: Axes, named: Sequence[tuple[Artist, str]], is_below: bool) -> None:
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    if is_below:  # No title is in its way there.
        place = {"loc": "upper right", "bbox_to_anchor": (1, -0.125), "ncols": LEGEND_COLUMNS}
        place |= {"columnspacing": 1, "borderaxespad": 0, "borderpad": 0.1, "handlelength": 1.5}
    marks, names = [mark for mark, _ in named], [_legend_text(name) for _, name in named]
    for text in axes.legend(marks, names, frameon=False, fontsize=8, labelcolor=TEXT, **place).get_texts():
        text.set_parse_math(False)
