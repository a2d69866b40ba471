"""A document as one picture, for a notebook that is opened without a kernel."""

import textwrap
from colorsys import hls_to_rgb
from itertools import groupby
from typing import Any

import matplotlib.figure
from matplotlib.transforms import Bbox

from compile_explorer.present import drawing
from compile_explorer.present.document import Branch, Document, Tile, Tree
from compile_explorer.present.figure import Figure
from compile_explorer.present.shown import as_text

_WIDTH, _MARGIN, _LINE, _PLOTS = 9.0, 0.15, 0.22, 2.2  # inches
_LETTER = 0.07  # One letter of the fixed-width font, which is drawn in whole pixels.
_LETTERS_IN_A_LINE = 124


class Sheet:
    """Filled downward from 0. The canvas is one inch high, so that its heights are in inches."""

    def __init__(self, title: str, document: Document) -> None:
        self.canvas = matplotlib.figure.Figure(figsize=(_WIDTH, 1), facecolor="white")
        self._y = -0.25
        self._write(_MARGIN, title, size=11, weight="bold")
        self._y -= 0.35
        for kind, alike in groupby(document, type):
            blocks: list[Any] = list(alike)
            if kind is Tree:
                self._tree([branch for tree in blocks for branch in tree.branches])
            elif kind is Tile:
                self._tiles(blocks)
            elif kind is Figure:
                self._figures(blocks)
            else:
                self._text(as_text(blocks), "sans-serif" if kind is str else "monospace")

    def png(self) -> bytes:
        return drawing.saved(self.canvas, dpi=100, bbox_inches=Bbox.from_extents(0, self._y, _WIDTH, 0))

    def _write(self, x: float, text: str, size: float = 8, **style: Any) -> None:
        if text:
            look = {"size": size, "va": "center", "color": drawing.TEXT, "parse_math": False, **style}
            self.canvas.text(x / _WIDTH, self._y, text, **look)

    def _text(self, text: str, family: str) -> None:
        for line in text.splitlines():
            self._y -= 0.1 * (family != "monospace")
            for part in textwrap.wrap(line, _LETTERS_IN_A_LINE):
                self._write(_MARGIN, part, family=family)
                self._y -= _LINE

    def _tree(self, branches: list[Branch]) -> None:
        for branch in branches:
            self._write(_MARGIN, branch.place, family="monospace")
            wash = "none" if branch.hue is None else hls_to_rgb(branch.hue / 360, 0.89, 0.7)
            box = {"boxstyle": "round,pad=0.2", "facecolor": wash, "edgecolor": "none"}
            self._write(0.17 + len(branch.place) * _LETTER, branch.label, bbox=box)
            self._write(5.0, branch.size, ha="right")
            self._write(5.2, branch.backend)
            for part in textwrap.wrap(branch.notes, 46) or [""]:
                self._write(6.1, part)
                self._y -= _LINE

    def _tiles(self, tiles: list[Tile]) -> None:
        self._y -= 0.08
        for field, size, weight in (("title", 8, "normal"), ("value", 11, "bold"), ("detail", 7.5, "normal")):
            for number, tile in enumerate(tiles):
                self._write(_MARGIN + number * 1.8, getattr(tile, field), size, weight=weight)
            self._y -= _LINE

    def _figures(self, figures: list[Figure]) -> None:
        self._y -= _PLOTS
        share = 1 / len(figures)
        for number, figure in enumerate(figures):
            left = 0.06 if figure.y else 0.02
            box = (number * share + left, self._y + 0.45, share - left - 0.03, _PLOTS - 0.75)
            drawing.draw(self.canvas.add_axes(box), figure)
        longest = max(sum(bool(s.name) for s in each.series) + bool(each.compiles) for each in figures)
        self._y -= _LINE * max(0, (longest - 1) // drawing.LEGEND_COLUMNS)
        self._text("\n".join(figure.caption for figure in figures if figure.caption), "sans-serif")
