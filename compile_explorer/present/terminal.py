"""Documents through rich: in a terminal, or as plain text, which is the same without colours or wrapping."""

import io
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import assert_never

from rich import table
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from compile_explorer.present import document as d
from compile_explorer.present.figure import STACKED, Figure
from compile_explorer.present.wording import one_line, printable

_UNLIMITED = 10**7
_FACT_TITLE_WIDTH = 12
# One for each part of a stacked bar, so that none is told by colour alone.
_FILLS, _BAR_WIDTH = "#%@=+.", 50
_TONES = {"plain": "", "warning": "yellow", "error": "red"}


def plain(document: d.Document) -> str:
    console = Console(file=io.StringIO(), width=_UNLIMITED, height=_UNLIMITED, force_jupyter=False)
    lines = console.render_lines(renderable(document), pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def renderable(document: d.Document) -> Group:
    return Group(*map(_block, document))


def _block(block: d.Block) -> RenderableType:
    match block:
        case str():
            return _line(block)
        case d.Aside(text):
            return _line(text, "dim")
        case d.Note(text, tone):
            return _line(text, _TONES[tone])
        case d.Labelled(label, text):
            return Text(" ").join([_line(label, "bold"), _line(text)])
        case d.Tile(title, value, detail):
            return _block(d.Facts([(title, f"{value} ({detail})" if detail else value)]))
        case d.Code(text):
            return Text("\n".join(map(printable, text.split("\n"))), no_wrap=True, overflow="ignore")
        case d.Numbered(lines):
            return _grid([(f"{number}.", line) for number, line in enumerate(lines, 1)], gap=1)
        case d.Facts(rows):
            titles = table.Column(min_width=_FACT_TITLE_WIDTH, no_wrap=True, style="dim")
            return _grid([(title, one_line(text)) for title, text in rows], [titles], gap=1)
        case d.Table(titles, rows):
            return _grid(rows, [table.Column(Text(printable(title))) for title in titles])
        case d.Stacks():
            return _stacks(block)
        case d.Tree(branches):
            columns = [table.Column(), table.Column(justify="right")]
            return _grid([branch.cells for branch in branches], columns)
        case d.Section(title, blocks):
            return Group(_line(title, "bold"), Padding.indent(renderable(blocks), 2))
        case d.Details() | Figure():
            return Group()
        case _:
            assert_never(block)


def _stacks(stacks: d.Stacks) -> Group:
    bars = table.Table.grid(table.Column(min_width=_FACT_TITLE_WIDTH, style="dim"), padding=(0, 1, 0, 0))
    for label, values in stacks.bars.items():
        ends = [round(_BAR_WIDTH * end / stacks.longest) for end in accumulate(values, initial=0.0)]
        fills = ((_FILLS[at] * (end - start), STACKED[at]) for at, (start, end) in enumerate(pairwise(ends)))
        bars.add_row(Text(label), Text.assemble(*fills, f" {stacks.in_words(sum(values))}"))
    rows = [[f"{_FILLS[at]} {name}", *cells] for at, (name, *cells) in stacks.legend()]
    titles = ["", *stacks.bars] if len(stacks.bars) > 1 else []
    return Group(bars, Padding.indent(_block(d.Table(titles, rows)), _FACT_TITLE_WIDTH + 1))


def _line(text: str, style: str = "") -> Text:
    """A `Text`, since rich would read markup in a string."""
    return Text(printable(one_line(text)), style)


def _grid(rows: Iterable[Sequence[str]], columns: Sequence[table.Column] = (), gap: int = 2) -> table.Table:
    has_titles = any(column.header for column in columns)
    grid = table.Table(*columns, box=None, padding=(0, gap, 0, 0), show_header=has_titles)
    for row in rows:
        grid.add_row(*(Text(printable(cell), overflow="fold") for cell in row))
    return grid
