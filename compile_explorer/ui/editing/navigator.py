"""Moving about the tree: the selector box, folding, searching and tabs. The plan stays as it is."""

from typing import Any

from compile_explorer.errors import ExplorerError, SelectorError, did_you_mean
from compile_explorer.structure.selector_syntax import Selector
from compile_explorer.structure.selectors import misplaced_position, select_nodes
from compile_explorer.structure.tree import Node
from compile_explorer.ui.editing.store import Store, action
from compile_explorer.ui.model.state import TABS, Selection


@action
def type_selector(store: Store, text: str, typed: bool = False) -> Selection:
    """Half-typed text is no failure: its error stays in the box. An empty box selects nothing."""
    outline = store.outline
    try:
        nodes = select_nodes(outline.tree, text) if text.strip() else set()
        selection = Selection(text, frozenset(nodes), typed=typed)
    except SelectorError as error:
        selection = Selection(text, error=str(error), typed=typed)
    # Several matches stay folded, and their row counts them.
    above = outline.above(outline.row_of[node] for node in selection.nodes if len(selection.nodes) == 1)
    store.update(selection=selection, expanded=store.state.expanded | above)
    return selection


def set_selector(store: Store, text: str) -> None:
    if not isinstance(text, str):
        raise SelectorError(f"The selector box takes text, such as '**.mlp', not {text!r:.80}.")
    if error := type_selector(store, text).error:
        raise SelectorError(error)


@action
def inspect(store: Store, selector: Selector) -> None:
    """Open the detail pane and the settings of one module, or of one repeat group."""
    row = store.outline.row_for(target(store, selector)[1])
    if row is None:
        raise SelectorError(f"{selector!r} matches several modules. Name one, or one whole repeat group.")
    store.update(inspected=row, tab="module", expanded=store.state.expanded | store.outline.above([row]))


@action
def expand(store: Store, selector: Selector = "**") -> None:
    """Unfold these modules' rows, and those above them."""
    rows = {store.outline.row_of[node] for node in target(store, selector)[1]}
    store.update(expanded=store.state.expanded | store.outline.above(rows) | (rows & store.outline.parents))


@action
def collapse(store: Store, selector: Selector = "**") -> None:
    rows = {store.outline.row_of[node] for node in target(store, selector)[1]}
    store.update(expanded=store.state.expanded - rows)


@action
def search(store: Store, text: str) -> None:
    """Show only the rows whose name, path or class holds `text`; "" shows all."""
    store.update(search=str(text))


@action
def show(store: Store, tab: str) -> None:
    """Open the tab "results", "module", "shapes", "history", "export" or "import"."""
    if tab not in TABS:
        raise ExplorerError(f"There is no tab {tab!r}. {did_you_mean(str(tab), TABS)}")
    store.update(tab=tab)


def follow_page(store: Store, **changes: Any) -> None:
    """Note what the user looks at in the tree. Unlike an action, it leaves the messages on screen."""
    if "tab" in changes or any(value != getattr(store.state, name) for name, value in changes.items()):
        store.update(**changes)
        store.redraw()


def target(store: Store, selector: Selector | None) -> tuple[str | tuple[str, ...], set[Node]]:
    """The selector as a rule holds it, and its modules. None stands for the selector box."""
    if selector is None and not (selector := store.state.selection.text.strip()):
        raise SelectorError("The selector box is empty. Fill it, or name the modules, as in '@repeated'.")
    if not (nodes := select_nodes(store.outline.tree, selector)):
        advice = misplaced_position(store.outline.tree, selector).text or "Try it in the selector box."
        raise SelectorError(f"The selector {selector!r} matches nothing. {advice}")
    return selector if isinstance(selector, str) else tuple(selector), nodes
