"""Every block, in every medium."""

import io
import re
import subprocess
import sys
from html import unescape
from typing import get_args

import pytest
from rich.console import Console

from compile_explorer.present import document as d
from compile_explorer.present import figure, wording
from compile_explorer.present.markup import as_html, page
from compile_explorer.present.sheet import Sheet
from compile_explorer.present.shown import as_text, show
from tests.planted import result

NAME = "[red]<b>$\\frac$:smile:"
PLOT = figure.Figure("[red]<b>", figure.Axis(span=(0, 1)), bars=[figure.Bar(NAME, 1, figure.BLUE)])
EVERYWHERE = [
    NAME,
    d.Aside(NAME),
    d.Note(NAME, "error"),
    d.Labelled(NAME, NAME, NAME),
    d.Code(NAME),
    d.Numbered([NAME]),
    d.Facts([(NAME, NAME)]),
    d.Tile(NAME, NAME, NAME),
    d.Table([NAME], [[NAME]]),
    d.Stacks([NAME], {NAME: [1.0]}, str),
    d.Tree([d.Branch(NAME, NAME)]),
    d.Section(NAME, [NAME]),
]
ON_PAGES = [d.Details(NAME, [NAME]), PLOT]


def test_these_tests_know_every_kind_of_block():
    assert {type(block) for block in (*EVERYWHERE, *ON_PAGES)} == set(get_args(d.Block))


@pytest.mark.parametrize("block", EVERYWHERE, ids=lambda block: type(block).__name__)
def test_a_name_stays_text_in_every_medium(block):
    assert NAME in as_text([block])
    assert (NAME in unescape(as_html([block])), "<b>$" in as_html([block])) == (True, False)
    sheet = Sheet("Title", [block])
    assert any(NAME in text.get_text() for text in sheet.canvas.texts)
    assert sheet.png().startswith(b"\x89PNG")


@pytest.mark.parametrize("block", ON_PAGES, ids=lambda block: type(block).__name__)
def test_a_terminal_leaves_out_what_only_a_page_has_room_for(block):
    assert as_text(["before", block, "after"]) == "before\nafter"
    html = page(NAME, "Heading", [block])
    assert (block.title in unescape(html.partition("</p>")[2]), "<b>" in html) == (True, False)


def test_no_block_lets_an_escape_code_through():
    code = "\x1b[2J"
    blocks = [code, d.Code(code), d.Facts([(code, code)]), d.Table([code], [[code]]), d.Section(code, [])]
    assert as_text(blocks).count("\\x1b[2J") == 7


def test_plain_text_is_aligned_and_never_wrapped():
    facts = d.Facts([("verdict", "long " * 100), ("", "two\nlines")])
    table = d.Table(["Plan", "Step"], [["模型", "1 ms"], ["regional", ""]])
    assert as_text([d.Section("Title", [facts]), table]).splitlines() == [
        "Title",
        f"  verdict      {'long ' * 100}".rstrip(),
        "               two lines",
        "Plan      Step",
        "模型      1 ms",
        "regional",
    ]


def test_a_narrow_terminal_wraps_a_table_and_keeps_code_whole(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")
    show([d.Table(["Plan", "Why"], [["a", "x" * 90]]), d.Code("y " * 45)])
    *table, code = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out).splitlines()
    assert (max(map(len, table)), "".join(table).count("x"), code.count("y")) == (40, 90, 45)


def test_rich_shows_what_repr_does():
    console = Console(file=io.StringIO(), width=500)
    console.print(found := result(10, 2))
    assert [line.rstrip() for line in console.file.getvalue().splitlines()] == repr(found).splitlines()


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (None, "–"),
        (0, "0 s"),
        (4e-5, "40 µs"),
        (0.1374, "137 ms"),
        (4.123, "4.12 s"),
        (1234, "1,234 s"),
        (9000, "2.5 h"),
    ],
)
def test_a_duration_has_three_digits(seconds, text):
    assert wording.duration(seconds) == wording.duration_ms(seconds and 1000 * seconds) == text


@pytest.mark.slow
def test_rich_is_imported_by_the_first_rendering_which_draws_no_random_number_of_the_users():
    program = """
import random, sys, compile_explorer as ce
ce.Result, ce.measure
assert "rich" not in sys.modules
state = random.getstate()
assert repr(ce.Comparison({})) == "No trial finished."
assert "rich" in sys.modules and random.getstate() == state
"""
    subprocess.run([sys.executable, "-c", program], check=True)
