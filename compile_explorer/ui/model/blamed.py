"""What the last `blame` has to say about each row."""

from collections.abc import Iterable

from compile_explorer.present.document import Document, Facts
from compile_explorer.results.diagnoses.blame_report import error_in_words, fault_rows
from compile_explorer.structure.tree import Node
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import State

_MOST_EXPLAINED = 4


def error_cells(outline: Outline, state: State) -> dict[int, tuple[int, str]]:
    """Whether the row is wrong, as 1 or 0, and its error. A row above regions has the worst of theirs."""
    if state.blame is None:
        return {}
    worst: dict[int, tuple[bool, float]] = {}
    for path, error in state.blame.errors.items():
        row = outline.row_of[outline.tree.nodes[path]]
        for index in (row, *outline.ancestors(row)):
            worst[index] = max(worst.get(index, (False, 0.0)), (path in state.blame.faults, error))
    return {row: (int(wrong), "✕ " * wrong + error_in_words(error)) for row, (wrong, error) in worst.items()}


def findings_at(state: State, nodes: Iterable[Node]) -> Document:
    """For each of these that is a culprit, or a culprit's smallest wrong part."""
    if state.blame is None:
        return []
    paths = {node.path for node in nodes}
    faults = [(path, fault) for path, fault in state.blame.faults.items() if paths & {path, fault.submodule}]
    return [Facts(fault_rows(path, fault)) for path, fault in faults[:_MOST_EXPLAINED]]
