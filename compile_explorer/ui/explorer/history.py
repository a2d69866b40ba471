"""Going back to finished trials, and picking those to compare."""

from compile_explorer.errors import TrialError
from compile_explorer.present import wording
from compile_explorer.ui.editing import editor
from compile_explorer.ui.editing.store import Store, action
from compile_explorer.ui.model.activity import Activity


@action
def restore(store: Store, index: int) -> None:
    """Go back to the plan of `results[index]`, and show what it measured."""
    result = store.state.results[_position(store, index)]
    editor.edit(store, result.plan)
    if not store.state.busy:
        store.update(activity=Activity.of_result(result, store.outline.tree))


@action
def compare(store: Store, *indices: int) -> None:
    """Pick the `results` for the break-even plot and the report; with none, all of them."""
    every = frozenset(range(len(store.state.results)) if indices else ())
    store.update(unticked=every - {_position(store, index) for index in indices}, tab="history")


def _position(store: Store, index: int) -> int:
    trials = len(store.state.results)
    if not isinstance(index, int) or not -trials <= index < trials:
        held = wording.count(trials, "trial")
        raise TrialError(f"There is no results[{index!r}]: this explorer has {held}.")
    return index % trials
