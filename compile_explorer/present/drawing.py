"""Figures through matplotlib. It uses the Figure API alone, so the user's pyplot state is untouched."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

import matplotlib.figure
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import imsave
from matplotlib.ticker import EngFormatter, FixedLocator, MaxNLocator, NullFormatter

from compile_explorer.present.figure import ORANGE, Axis, Bar, Figure, Mark, Point

DPI = 160
_LINES = {"solid": "-", "dashed": "--", "dotted": ":"}
_MARKERS = {"dots": ".", "pluses": "+", "crosses": "x", "ticks": "_"}
_LETTERS_ACROSS = 64


@dataclass(frozen=True)
class Theme:
    text: str
    lines: str


LIGHT = Theme(text="#30363d", lines="#dde1e6")
DARK = Theme(text="#dfe3e8", lines="#3a3f46")


def drawn(figure: Figure, theme: Theme = LIGHT) -> matplotlib.figure.Figure:
    height = max(3.0, 0.6 + 0.2 * sum(bool(series.name) for series in figure.series))
    canvas = matplotlib.figure.Figure(figsize=(7.2, height), layout="constrained")
    draw(canvas.add_subplot(), figure, theme)
    return canvas


def png(figure: Figure, theme: Theme = LIGHT, transparent: bool = True) -> bytes:
    return saved(drawn(figure, theme), dpi=DPI, transparent=transparent)


def saved(canvas: matplotlib.figure.Figure, **options: Any) -> bytes:
    file = io.BytesIO()
    canvas.savefig(file, format="png", pil_kwargs={"compress_level": 3}, **options)
    return file.getvalue()


class LivePlot:
    """For a figure that is drawn again and again beside the steps that it shows, and so must cost little.

    Most of a drawing's time goes into the axes and their labels, so those are kept while the scale holds.
    """

    def __init__(self) -> None:
        self._scale: object = None
        self._backdrop: Any = None

    @cached_property
    def _axes(self) -> Axes:
        canvas = matplotlib.figure.Figure(figsize=(5.2, 2.3), dpi=DPI, facecolor="none")
        FigureCanvasAgg(canvas)
        return canvas.add_axes((0, 0, 1, 1))

    def png(self, figure: Figure, theme: Theme) -> bytes:
        axes = self._axes
        canvas: Any = axes.figure.canvas
        for mark in _marks(axes):  # Cleared first, since the last drawing may have been interrupted.
            mark.remove()
        axes.containers.clear()
        axes.set_position((0.09, 0.19, 0.87, 0.68) if figure.y else (0.02, 0.19, 0.93, 0.68))
        draw(axes, figure, theme)
        marks = _marks(axes)
        scale = (figure.title, axes.get_xlim(), axes.get_ylim(), axes.xaxis.get_visible(), theme)
        if scale != self._scale:
            for mark in marks:
                mark.set_animated(True)  # Leaves it out of the backdrop.
            canvas.draw()
            self._scale, self._backdrop = scale, canvas.copy_from_bbox(canvas.figure.bbox)
        canvas.restore_region(self._backdrop)
        for mark in marks:
            axes.draw_artist(mark)
        file = io.BytesIO()
        imsave(file, canvas.buffer_rgba(), format="png", origin="upper", pil_kwargs={"compress_level": 1})
        return file.getvalue()


def _marks(axes: Axes) -> list[Artist]:
    return [*axes.patches, *axes.collections, *axes.lines, *axes.texts, *filter(None, [axes.get_legend()])]


def draw(axes: Axes, figure: Figure, theme: Theme) -> None:
    _style(axes, figure, theme)
    if not (figure.series or figure.bars):
        axes.text(
            0.5, 0.5, figure.if_empty, transform=axes.transAxes, ha="center", **_ink(theme, 9, alpha=0.7)
        )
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
    _draw_bars(axes, figure.bars, theme)
    _draw_points(axes, figure.points, theme)
    for mark in figure.dividers:
        axes.axvline(mark.x, color=theme.text, lw=0.8, ls=":")
    _label(axes, figure.dividers, 0.03, "left", theme)
    if places := [mark.x for mark in figure.compiles]:
        look = {"ms": 5, "color": ORANGE, "transform": axes.get_xaxis_transform(), "clip_on": False}
        named.append((axes.plot(places, [0.88] * len(places), "v", **look)[0], "compile"))
        _label(axes, figure.compiles, 0.93, "center", theme)
    if named:
        _draw_legend(axes, named, figure.legend == "below", theme)


def _ink(theme: Theme, size: float, **more: Any) -> dict[str, Any]:
    """The look of a text. A name such as $a$ is no formula."""
    return {"color": theme.text, "size": size, "parse_math": False, **more}


def _style(axes: Axes, figure: Figure, theme: Theme) -> None:
    # A title with no height of its own makes matplotlib measure every label.
    axes.set_title(figure.title, loc="left", y=1, weight="bold", **_ink(theme, 9.5))
    axes.set_xlabel(figure.x.label, labelpad=2, loc="left", **_ink(theme, 8))
    axes.set_ylabel(figure.y.label if figure.y else "", **_ink(theme, 8))
    axes.tick_params(which="both", labelsize=8, length=0, labelcolor=theme.text)
    axes.xaxis.set_visible(bool(figure.series or figure.bars))
    axes.yaxis.set_visible(bool(figure.series))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(theme.lines)
    axes.set_facecolor("none")
    axes.set_axisbelow(True)
    axes.grid(True, color=theme.lines, lw=0.6)
    axes.xaxis.grid(figure.x.scale != "whole")


def _scale(axes: Axes, name: str, axis: Axis) -> None:
    ticked, limits = axes.xaxis if name == "x" else axes.yaxis, axis.span
    if axis.scale == "log":
        axes.set(**{f"{name}scale": "log"})
        ticked.set_major_formatter(EngFormatter(sep="") if name == "x" else "{x:,.10g}")
        ticked.set_minor_formatter(NullFormatter())
    elif limits:
        # The limits are ticks, so that the scale holds still while a live plot fills.
        ticks = MaxNLocator(6, integer=axis.scale == "whole", steps=(1, 2, 5, 10)).tick_values(*limits)
        ticked.set_major_locator(FixedLocator(ticks))
        limits = ticks[0], ticks[-1]
    if limits:
        axes.set(**{f"{name}lim": limits})


def _draw_bars(axes: Axes, bars: Sequence[Bar], theme: Theme) -> None:
    """Each has its label above it, where a long path has room."""
    for place, bar in enumerate(bars):
        axes.barh(place, bar.value, height=0.34, color=bar.colour, alpha=0.45 if bar.is_faint else 1)
        axes.plot([0, 0], [place - 0.15, place + 0.15], color=bar.colour, lw=2, clip_on=False)
        axes.text(0, place - 0.24, bar.label, **_ink(theme, 8))
    if bars:
        axes.set_ylim(max(len(bars), 3.5) - 0.6, -0.8)


def _draw_points(axes: Axes, points: Sequence[Point], theme: Theme) -> None:
    for index, point in enumerate(points):
        at, marker = (point.x, point.y), "o" if point.shape == "dot" else "D"
        axes.plot(*at, marker, color=point.colour, ms=5.5, mec=theme.text, mew=0.6)
        # Neighbours go to different heights, so that close ones stay readable.
        offset, leader = (-8, 14 + 12 * (index % 3)), {"arrowstyle": "-", "color": point.colour, "lw": 0.6}
        look = _ink(theme, 8, ha="right", color=point.colour)
        axes.annotate(point.label, at, offset, textcoords="offset points", arrowprops=leader, **look)


def _label(axes: Axes, marks: Sequence[Mark], height: float, align: str, theme: Theme) -> None:
    """From the right, so that the newest has its label where there is no room for all."""
    left, right = axes.get_xlim()
    letter, taken_from = (right - left) / _LETTERS_ACROSS, inf
    look = _ink(theme, 7, ha=align, clip_on=align == "left")
    for mark in reversed(marks):
        room = (taken_from - mark.x) / letter
        if label := next((text for text in mark.labels if len(text) + 1 < room), ""):
            axes.text(mark.x, height, f" {label} ", transform=axes.get_xaxis_transform(), **look)
            taken_from = mark.x


def _draw_legend(axes: Axes, named: Sequence[tuple[Artist, str]], is_below: bool, theme: Theme) -> None:
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    if is_below:  # No title is in its way there.
        place = {"loc": "upper right", "bbox_to_anchor": (1, -0.125), "ncols": len(named), "columnspacing": 1}
        place |= {"borderaxespad": 0, "borderpad": 0.1}
    legend = axes.legend(*zip(*named, strict=True), frameon=False, fontsize=8, labelcolor=theme.text, **place)
    for text in legend.get_texts():
        text.set_parse_math(False)
