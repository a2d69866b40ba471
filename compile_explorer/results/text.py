"""Plain text for terminals and reprs."""

from collections.abc import Sequence

from rich.cells import cell_len

from compile_explorer.results.result import Result
from compile_explorer.results.wording import one_line, printable


def text_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    )


def duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def memory(size: int) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:,.2f} {name}"
    return f"{size} bytes"


def headline(result: Result) -> str:
    if result.matches_eager is False:
        return "its outputs differ from eager"
    if result.verdict is None:
        return one_line(result.reason)
    unchecked = ", outputs not compared" * (result.matches_eager is None)
    return f"{result.verdict} ({result.speedup:.2f}×), {duration(result.compile_s)} to compile{unchecked}"
