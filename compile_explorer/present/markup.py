"""Documents as HTML: a fragment for a widget or a notebook, and a page that needs no other file."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape
from itertools import groupby
from typing import assert_never

from compile_explorer.present import document as d
from compile_explorer.present import drawing
from compile_explorer.present.figure import STACKED, Figure
from compile_explorer.present.shown import as_text

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #30363d; max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; margin: 1rem 0 }
th, td { padding: .3rem .9rem .3rem 0; border-bottom: 1px solid #dde1e6; vertical-align: top }
pre { background: #f4f6f8; padding: .7rem; white-space: pre-wrap }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem } dd { margin: 0 }
h2 { margin-top: 2.5rem } summary { cursor: pointer } .ce-soft { color: #6b7480 }
"""


def tag(name: str, text: object, css_class: str = "") -> str:
    """Markup around text. Whatever comes from a model or a user enters the page through here."""
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{name}{attribute}>{escape(str(text))}</{name}>"


def page(title: str, heading: str, document: d.Document) -> str:
    head = [
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        tag("title", f"compile-explorer: {title}"),
        f"<style>{_STYLE}</style>",
    ]
    body = [tag("h1", heading), as_html([title, *document], level=2)]
    return "\n".join(
        ['<!doctype html>\n<html lang="en"><head>', *head, "</head><body>", *body, "</body></html>\n"]
    )


def as_html(document: d.Document, level: int = 4) -> str:
    """`level` is that of its headings."""
    parts = []
    for kind, alike in groupby(document, type):
        html = "".join(_block(block, level) for block in alike)
        parts.append(f'<div class="ce-tiles">{html}</div>' if kind is d.Tile else html)
    return "".join(parts)


def _block(block: d.Block, level: int) -> str:
    match block:
        case str():
            return tag("p", block)
        case d.Aside(text):
            return tag("p", text, "ce-soft")
        case d.Note(text, tone):
            return tag("div", text, f"ce-note ce-note-{tone}")
        case d.Labelled(label, text, state):
            chip = f'<span class="ce-chip" data-state="{escape(state)}">{escape(label)}</span>'
            return f"<p>{chip if state else tag('b', label)} {tag('span', text)}</p>"
        case d.Tile(title, value, detail, tone):
            texts = tag("span", title) + tag("b", value, f"ce-{tone}") + tag("span", detail)
            return f'<div class="ce-tile">{texts}</div>'
        case d.Code(text, is_copyable):
            button = tag("button", "Copy", "ce-copy") * is_copyable  # frame.js makes it work.
            return f'<div class="ce-copyable">{button}{tag("pre", text)}</div>'
        case d.Numbered(lines):
            return f'<ol class="ce-log">{"".join(tag("li", line) for line in lines)}</ol>'
        case d.Facts(rows):
            cells = "".join(tag("dt", title, "ce-soft") + tag("dd", text) for title, text in rows)
            return f'<dl class="ce-findings">{cells}</dl>'
        case d.Table(titles, rows):
            body = "".join(_row("td", row) for row in rows)
            return f'<div class="ce-scroll"><table>{_row("th", titles)}{body}</table></div>'
        case d.Stacks():
            return _stacks(block)
        case d.Tree():
            return tag("pre", as_text([block]))
        case d.Section(title, blocks):
            return f"<section>{tag(f'h{level}', title)}{as_html(blocks, level + 1)}</section>"
        case d.Details(title, blocks, is_open):
            return f"<details{' open' * is_open}>{tag('summary', title)}{as_html(blocks, level)}</details>"
        case Figure():
            data = b64encode(drawing.png(block)).decode()
            alt = escape(block.title)
            return f'<img src="data:image/png;base64,{data}" alt="{alt}" width="720" style="max-width: 100%">'
        case _:
            assert_never(block)


def _stacks(stacks: d.Stacks) -> str:
    """Styled in place, since a notebook's output has no style sheet of ours."""

    def box(at: int, style: str) -> str:
        look = f"display:inline-block;background:{STACKED[at]};{style}"
        return f'<span title="{escape(stacks.names[at])}" style="{look}"></span>'

    bars = ""
    for label, values in stacks.bars.items():
        boxes = (box(at, f"height:14px;width:{v / stacks.longest:.2%}") for at, v in enumerate(values) if v)
        bars += f'{tag("span", label)}<span style="display:flex">{"".join(boxes)}</span>'
        bars += tag("span", stacks.in_words(sum(values)))
    rows = [_row("th", ["", *stacks.bars])] * (len(stacks.bars) > 1)
    for at, cells in stacks.legend():
        key = box(at, "width:9px;height:9px;margin-right:6px")
        rows.append(_row("td", cells).replace("left>", f"left>{key}", 1))
    grid = "display:grid;grid-template-columns:max-content 1fr max-content;gap:2px 8px;align-items:center"
    return f'<div class="ce-stacks"><div style="{grid}">{bars}</div><table>{"".join(rows)}</table></div>'


def _row(kind: str, cells: Sequence[str]) -> str:
    # A notebook's own style sheet would set each cell to the right.
    return f"<tr>{''.join(f'<{kind} style=text-align:left>{escape(cell)}</{kind}>' for cell in cells)}</tr>"
