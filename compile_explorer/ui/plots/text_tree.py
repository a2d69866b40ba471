"""The tree as lines of text, for terminals, tests and the still picture."""

from collections import Counter
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from compile_explorer.results import wording
from compile_explorer.ui.model import blamed, marks
from compile_explorer.ui.model.outline import Outline, class_hue
from compile_explorer.ui.model.state import State

_BOXES = {"on": "[x]", "inside": "[.]", "mixed": "[-]", "off": "[ ]", "none": "   "}
_TEXT_ROWS = 60
_MOST_COMPILED_ROWS = 300


class Line(NamedTuple):
    start: str
    name: str = ""
    label: str = ""
    hue: int | None = None
    size: str = ""
    backend: str = ""
    notes: str = ""

    @property
    def is_compiled(self) -> bool:
        return self.start.startswith((_BOXES["on"], _BOXES["mixed"]))

    @property
    def place(self) -> str:
        """All that stands before the class."""
        return f"{self.start}{self.name} " if self.name else self.start


def text_tree(outline: Outline, state: State) -> str:
    """It holds no address and no timing, so the same state always gives the same text."""
    # What a running job has reached depends on the moment.
    found = lines(outline, replace(state, activity=None) if state.busy else state, _TEXT_ROWS)
    width = max(len(line.place + line.label) for line in found)
    backends = max(len(line.backend) for line in found)
    return "\n".join(
        f"{line.place + line.label:<{width}}  {line.size:>5}  {line.backend:<{backends}}  {line.notes}".rstrip()
        for line in found
    )


def lines(outline: Outline, state: State, most: int) -> list[Line]:
    """The rows in view. Past `most`, alike neighbours share a line, and then rows that are not compiled go."""
    found = _rows(outline, state)
    if len(found) <= most:
        return found
    runs = [list(run) for _, run in groupby(found, lambda line: line._replace(name=""))]
    merged = [_merged(run) for run in runs]
    compiled = [at for at, line in enumerate(merged) if line.is_compiled][:_MOST_COMPILED_ROWS]
    others = [at for at, line in enumerate(merged) if not line.is_compiled][: max(most - len(compiled), 0)]
    kept = sorted([*compiled, *others])
    left_out = len(found) - sum(len(runs[at]) for at in kept)
    rest = [Line(f"… and {wording.count(left_out, 'more row')}")] if left_out else []
    return [*(merged[at] for at in kept), *rest]


def _merged(run: list[Line]) -> Line:
    first = run[0]
    if len(run) == 1:
        return first
    notes = ", ".join(filter(None, [first.notes, f"{len(run)} alike rows"]))
    return first._replace(name=f"{first.name} … {run[-1].name}", notes=notes)


def _rows(outline: Outline, state: State) -> list[Line]:
    chips = marks.chips(outline, state.region_states())
    wrong = {row for row, (is_wrong, _) in blamed.error_cells(outline, state).items() if is_wrong}
    matched = {outline.row_of[node] for node in state.selection.nodes}
    below = Counter(above for index in matched for above in outline.ancestors(index))
    is_search = bool(state.search.strip())
    visible = outline.found(state.search, state.expanded) if is_search else outline.visible(state.expanded)
    unfolded = {outline.rows[index].parent for index in visible}
    found = []
    for index in visible:
        row, switch = outline.rows[index], state.switches[index]
        is_folded = index in outline.parents and index not in unfolded
        hidden = below[index] if is_folded else 0
        notes = [
            switch.settings if is_folded or switch.position == "on" else "",
            chips[index].text if index in chips and (is_folded or not chips[index].is_tally) else "",
            "wrong"
            if index in wrong and (is_folded or (index in chips and not chips[index].is_tally))
            else "",
            *(text for text, _ in outline.tags(index)),
            "match" if index in matched else "",
            wording.count(hidden, "match", "matches") if hidden else "",
        ]
        found.append(
            Line(
                f"{_BOXES[switch.position]} {'  ' * row.depth}{'+' if is_folded else ' '} ",
                row.name if row.name.isprintable() else repr(row.name),
                row.label,
                class_hue(row.class_name),
                wording.size(row.parameters),
                switch.backend,
                ", ".join(filter(None, notes)),
            )
        )
    return found or [Line(f"No module has {state.search!r} in its name, path or class.")]
