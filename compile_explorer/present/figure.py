"""A figure as data: its axes, series and marks. `drawing.py` draws it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

BLUE, GREY, ORANGE, RED = "#3b7af0", "#8492a6", "#e08600", "#ef4444"
Style = Literal["solid", "dashed", "dotted", "dots", "pluses", "crosses", "ticks"]
"""The first three are lines."""


@dataclass(frozen=True)
class Axis:
    label: str = ""
    span: tuple[float, float] | None = None
    """What it must hold; by default all the data."""
    scale: Literal["linear", "whole", "log"] = "linear"


@dataclass(frozen=True)
class Series:
    points: Sequence[tuple[float, float]]
    colour: str
    style: Style
    name: str = ""
    """In the legend."""


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    colour: str
    is_faint: bool = False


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
    if_empty: str = ""
    """What it says where it has no series and no bar."""


def running_median(points: Sequence[tuple[float, float]], width: int) -> list[tuple[float, float]]:
    """One point for each `width` of them."""
    spans = (points[start : start + width] for start in range(0, len(points), width))
    return [(median(x for x, _ in span), median(y for _, y in span)) for span in spans]
