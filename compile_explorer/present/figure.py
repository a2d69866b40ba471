"""A figure as data: its axes, series and marks. The widget's `plot.js` draws it, and `drawing.py` what is saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

BLUE, GREY, ORANGE, RED = "#3b7af0", "#8492a6", "#e08600", "#ef4444"
STACKED = ("#2f62c9", "#6f9df5", "#8b5cf6", ORANGE, "#12a37f", GREY)
Style = Literal["solid", "dashed", "dotted", "dots", "pluses", "crosses", "ticks"]
"""The first three are lines."""
Span = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    label: str = ""
    span: Span | None = None
    """What it must hold; by default all the data."""
    scale: Literal["linear", "whole", "log"] = "linear"
    unit: str = ""
    """After a value under the pointer."""


@dataclass(frozen=True)
class Series:
    points: Sequence[tuple[float, float]]
    """By rising x."""
    colour: str
    style: Style
    name: str = ""
    """In the legend."""
    tip: str = ""
    """What its values are called under the pointer. Without it, they are not shown there."""


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    colour: str
    is_faint: bool = False
    paths: Sequence[str] = ()
    """The modules that it stands for."""


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str
    colour: str
    shape: Literal["dot", "diamond"]


@dataclass(frozen=True)
class Mark:
    """A place along x. It gets the first of its labels that has room."""

    x: float
    labels: Sequence[str] = ()
    tip: str = ""
    """Under the pointer. A divider's holds up to the next divider, also from outside the axis."""
    paths: Sequence[str] = ()


@dataclass(frozen=True)
class Figure:
    title: str
    x: Axis
    y: Axis | None = None
    """Bars need none."""
    series: Sequence[Series] = ()
    bars: Sequence[Bar] = ()
    points: Sequence[Point] = ()
    dividers: Sequence[Mark] = ()
    compiles: Sequence[Mark] = ()
    legend: Literal["below", "beside"] = "below"
    """Where it is saved. In the widget it is always below."""
    if_empty: str = ""
    """What it says where it has no series and no bar."""
    caption: str = ""


def running_median(points: Sequence[tuple[float, float]], width: int) -> list[tuple[float, float]]:
    """One point for each `width` of them, at the middle one."""
    spans = (points[start : start + width] for start in range(0, len(points), width))
    return [(span[len(span) // 2][0], median([y for _, y in span])) for span in spans]


def is_sampled(index: int, share: float) -> bool:
    """Picks that share of all indices, evenly. A stride could meet only the steps in which an optimizer runs.

    What a smaller share picks, a larger one picks too.
    """
    return index * 0.6180339887498949 % 1 < share
