"""A document is a list of blocks, in which a plain string is a paragraph. No block holds markup.

A new kind of block needs a case in `terminal.py` and in `markup.py`. mypy names the one that lacks it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from compile_explorer.present.figure import Figure

Fact = tuple[str, str]
"""A title, and a line of text."""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: "Document"


@dataclass(frozen=True)
class Details:
    """A section that a page can fold away. A terminal leaves it out."""

    title: str
    blocks: "Document"
    is_open: bool = False


@dataclass(frozen=True)
class Aside:
    """A paragraph that matters less."""

    text: str


@dataclass(frozen=True)
class Note:
    """A paragraph that stands out."""

    text: str
    tone: Literal["plain", "warning", "error"] = "plain"


@dataclass(frozen=True)
class Labelled:
    """A paragraph that opens with a label."""

    label: str
    text: str
    state: str = ""
    """Of a region, where the label names that. It gives the colour."""


@dataclass(frozen=True)
class Code:
    text: str
    is_copyable: bool = False


@dataclass(frozen=True)
class Numbered:
    lines: Sequence[str]


@dataclass(frozen=True)
class Facts:
    rows: Sequence[Fact]


@dataclass(frozen=True)
class Tile:
    """One number that matters. A page sets neighbours side by side."""

    title: str
    value: str
    detail: str
    tone: Literal["plain", "good", "bad"] = "plain"


@dataclass(frozen=True)
class Table:
    titles: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Stacks:
    """Stacked bars on one scale, and below them a table that is also their legend."""

    names: Sequence[str]
    bars: Mapping[str, Sequence[float]]
    """By label, a value for each name."""
    in_words: Callable[[float], str]

    @property
    def longest(self) -> float:
        return max(map(sum, self.bars.values())) or 1

    def legend(self) -> list[tuple[int, list[str]]]:
        """For each name that has a value: its number, and its row."""
        return [
            (
                at,
                [
                    name,
                    *(f"{self.in_words(v[at])} ({v[at] / (sum(v) or 1):.0%})" for v in self.bars.values()),
                ],
            )
            for at, name in enumerate(self.names)
            if any(values[at] for values in self.bars.values())
        ]


@dataclass(frozen=True)
class Branch:
    """One row of a module tree."""

    name: str
    label: str = ""
    depth: int = 0
    is_folded: bool = False
    switch: str = ""
    hue: int | None = None
    size: str = ""
    backend: str = ""
    notes: str = ""

    @property
    def place(self) -> str:
        """All that stands before the label."""
        parts = (self.switch, "  " * self.depth + ("+" if self.is_folded else " "), self.name)
        return " ".join(filter(None, parts)) + " "

    @property
    def cells(self) -> list[str]:
        return [self.place + self.label, self.size, self.backend, self.notes]


@dataclass(frozen=True)
class Tree:
    branches: Sequence[Branch]


Block = (
    str
    | Aside
    | Note
    | Labelled
    | Code
    | Numbered
    | Facts
    | Tile
    | Table
    | Stacks
    | Tree
    | Figure
    | Section
    | Details
)
Document = list[Block]
