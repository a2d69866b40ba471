"""Going back to finished trials, and picking those to compare."""

from compile_explorer.errors import TrialError
from compile_explorer.results import wording
from compile_explorer.ui.editing.editor import Editor
from compile_explorer.ui.editing.store import Store, action
from compile_explorer.ui.model.activity import Activity


class History:
    def __init__(self, store: Store, editor: Editor) -> None:
        self.store, self._editor = store, editor

    @action
    def restore(self, index: int) -> None:
        result = self.store.state.results[self._position(index)]
        self._editor.edit(result.plan)
        if not self.store.state.busy:
            self.store.update(activity=Activity.of_result(result, self.store.outline.tree))

    @action
    def compare(self, *indices: int) -> None:
        every = frozenset(range(len(self.store.state.results)) if indices else ())
        self.store.update(unticked=every - set(map(self._position, indices)), tab="history")

    def _position(self, index: int) -> int:
        trials = len(self.store.state.results)
        if not isinstance(index, int) or not -trials <= index < trials:
            held = wording.count(trials, "trial")
            raise TrialError(f"There is no results[{index!r}]: this explorer has {held}.")
        return index % trials
