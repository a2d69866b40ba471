"""The tree as a document, for terminals and the still picture."""

from collections import Counter
from dataclasses import replace
from itertools import groupby

from compile_explorer.present import wording
from compile_explorer.present.document import Branch, Document, Tree
from compile_explorer.present.shown import as_text
from compile_explorer.ui.model import blamed, marks
from compile_explorer.ui.model.outline import Outline, class_hue
from compile_explorer.ui.model.state import State

_BOXES = {"on": "[x]", "inside": "[.]", "mixed": "[-]", "off": "[ ]", "none": "   "}
_TEXT_ROWS = 60
_MOST_COMPILED_ROWS = 300


def text_tree(outline: Outline, state: State) -> str:
    """It holds no address and no timing, so the same state always gives the same text."""
    # What a running job has reached depends on the moment.
    return as_text(tree_document(outline, replace(state, activity=None) if state.busy else state, _TEXT_ROWS))


def tree_document(outline: Outline, state: State, most: int) -> Document:
    """The rows in view. Past `most`, alike neighbours share a line, and then rows that are not compiled go."""
    if not (found := _rows(outline, state)):
        return [f"No module has {state.search!r} in its name, path or class."]
    if len(found) <= most:
        return [Tree(found)]
    runs = [list(run) for _, run in groupby(found, lambda row: replace(row, name=""))]
    is_compiled = [run[0].switch in (_BOXES["on"], _BOXES["mixed"]) for run in runs]
    compiled = [at for at in range(len(runs)) if is_compiled[at]][:_MOST_COMPILED_ROWS]
    others = [at for at in range(len(runs)) if not is_compiled[at]][: max(most - len(compiled), 0)]
    kept = [runs[at] for at in sorted([*compiled, *others])]
    left_out = len(found) - sum(map(len, kept))
    return [Tree([*map(_merged, kept)]), *[f"… and {wording.count(left_out, 'more row')}"] * bool(left_out)]


def _merged(run: list[Branch]) -> Branch:
    first = run[0]
    if len(run) == 1:
        return first
    notes = ", ".join(filter(None, [first.notes, f"{len(run)} alike rows"]))
    return replace(first, name=f"{first.name} … {run[-1].name}", notes=notes)


def _rows(outline: Outline, state: State) -> list[Branch]:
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
        has_own_state = is_folded or (index in chips and not chips[index].is_tally)
        notes = [
            switch.settings if is_folded or switch.position == "on" else "",
            chips[index].text if index in chips and has_own_state else "",
            "wrong" if index in wrong and has_own_state else "",
            *(text for text, _ in outline.tags(index)),
            "match" if index in matched else "",
            wording.count(hidden, "match", "matches") if hidden else "",
        ]
        found.append(
            Branch(
                row.name if row.name.isprintable() else repr(row.name),
                row.label,
                row.depth,
                is_folded,
                _BOXES[switch.position],
                class_hue(row.class_name),
                wording.size(row.parameters),
                switch.backend,
                ", ".join(filter(None, notes)),
            )
        )
    return found
