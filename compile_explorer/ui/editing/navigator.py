"""Moving about the tree: the selector box, folding, searching and tabs. The plan stays as it is."""

from typing import Literal

from compile_explorer.errors import ExplorerError, SelectorError, did_you_mean
from compile_explorer.structure.selector_syntax import Selector
from compile_explorer.structure.selectors import select_nodes
from compile_explorer.structure.tree import Node
from compile_explorer.ui.editing.store import Store, action
from compile_explorer.ui.model.state import TABS, Selection


class Navigator:
    def __init__(self, store: Store) -> None:
        self.store = store

    @action
    def type_selector(self, text: str, typed: bool = False) -> Selection:
        """Half-typed text is no failure: its error stays in the box. An empty box selects nothing."""
        try:
            nodes = select_nodes(self.store.outline.tree, text) if text.strip() else set()
            selection = Selection(text, frozenset(nodes), typed=typed)
        except SelectorError as error:
            selection = Selection(text, error=str(error), typed=typed)
        outline = self.store.outline
        # Several matches stay folded, and their row counts them.
        above = outline.above(outline.row_of[node] for node in selection.nodes if len(selection.nodes) == 1)
        self.store.update(selection=selection, expanded=self.store.state.expanded | above)
        return selection

    def set_selector(self, text: str) -> None:
        if not isinstance(text, str):
            raise SelectorError(f"The selector box takes text, such as '**.mlp', not {text!r:.80}.")
        if error := self.type_selector(text).error:
            raise SelectorError(error)

    @action
    def inspect(self, selector: Selector) -> None:
        row = self.store.outline.row_for(target(self.store, selector)[1])
        if row is None:
            raise SelectorError(f"{selector!r} matches several modules. Name one, or one whole repeat group.")
        self.store.update(
            inspected=row, tab="module", expanded=self.store.state.expanded | self.store.outline.above([row])
        )

    @action
    def expand(self, selector: Selector) -> None:
        rows = {self.store.outline.row_of[node] for node in target(self.store, selector)[1]}
        self.store.update(
            expanded=self.store.state.expanded
            | self.store.outline.above(rows)
            | (rows & self.store.outline.parents)
        )

    @action
    def collapse(self, selector: Selector) -> None:
        rows = {self.store.outline.row_of[node] for node in target(self.store, selector)[1]}
        self.store.update(expanded=self.store.state.expanded - rows)

    @action
    def search(self, text: str) -> None:
        self.store.update(search=str(text))

    @action
    def show(self, tab: str) -> None:
        if tab not in TABS:
            raise ExplorerError(f"There is no tab {tab!r}. {did_you_mean(str(tab), TABS)}")
        self.store.update(tab=tab)

    def inspect_row(self, row: int) -> None:
        self.store.update(inspected=row, tab="module")
        self.store.redraw()

    def follow_page(self, name: Literal["search", "expanded"], value: str | frozenset[int]) -> None:
        """The page folds and searches by itself, so that both work while the kernel is busy, and then tells us."""
        if value != getattr(self.store.state, name):
            self.store.update(**{name: value})
            self.store.redraw()


def target(store: Store, selector: Selector | None) -> tuple[str | tuple[str, ...], set[Node]]:
    """The selector as a rule holds it, and its modules. None stands for the selector box."""
    if selector is None and not (selector := store.state.selection.text.strip()):
        raise SelectorError("The selector box is empty. Fill it, or name the modules, as in '@repeated'.")
    if not (nodes := select_nodes(store.outline.tree, selector)):
        raise SelectorError(f"The selector {selector!r} matches nothing. Try it in the selector box.")
    return selector if isinstance(selector, str) else tuple(selector), nodes
