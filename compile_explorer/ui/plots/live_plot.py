"""A plot that is drawn again and again beside the steps that it shows, and so must cost little."""

import io
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave

from compile_explorer.reports.theme import DPI, Theme

Shown = TypeVar("Shown")


class LivePlot(Generic[Shown]):
    """Most of a drawing's time goes into the axes and their labels, so those are kept while the scale holds."""

    def __init__(self, draw: Callable[[Axes, Shown, Theme], None], left: float, width: float) -> None:
        self._box = (left, 0.19, width, 0.68)
        self._draw = draw
        self._scale: object = None
        self._backdrop: Any = None

    @cached_property
    def _axes(self) -> Axes:
        figure = Figure(figsize=(5.2, 2.3), dpi=DPI, facecolor="none")
        FigureCanvasAgg(figure)
        return figure.add_axes(self._box)

    def png(self, shown: Shown, theme: Theme) -> bytes:
        axes = self._axes
        canvas: Any = axes.figure.canvas
        for mark in _marks(axes):  # Cleared first, since the last drawing may have been interrupted.
            mark.remove()
        axes.containers.clear()
        self._draw(axes, shown, theme)
        marks = _marks(axes)
        scale = (axes.get_xlim(), axes.get_ylim(), axes.xaxis.get_visible(), theme)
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
