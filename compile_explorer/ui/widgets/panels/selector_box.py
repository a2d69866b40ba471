"""The selector box, and the two buttons that act on its matches."""

from functools import partial
from typing import Any

from compile_explorer.present import wording
from compile_explorer.structure.selectors import Hint
from compile_explorer.ui.editing import editor, navigator
from compile_explorer.ui.model import selector_help
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import Selection, State
from compile_explorer.ui.widgets.kit import Kit


class SelectorBox:
    def __init__(self, kit: Kit) -> None:
        self.kit, store = kit, kit.store
        self.buttons = (
            kit.button(
                "Compile matches", "Switch the selector's matches on (Enter)", partial(editor.compile, store)
            ),
            kit.button("Exclude matches", "Switch the selector's matches off", partial(editor.eager, store)),
        )
        answer = _answer(kit.outline, store.state.selection)
        self.link, box = kit.part("selector.js", self._on_message, "ce-grow", "ce-selector", answer=answer)
        self.widget = kit.line(box, *self.buttons, classes=("ce-top",))

    def draw(self, state: State) -> None:
        if self.kit.changed("selection", state.selection):
            self.link.answer = _answer(self.kit.outline, state.selection)
            for button in self.buttons:
                button.disabled = not state.selection.nodes

    def _on_message(self, message: dict[str, Any]) -> None:
        # The text comes with each message, since a stock text box may send its last letters after the click.
        selection = navigator.type_selector(self.kit.store, message["text"], typed=True)
        if message["action"] == "compile" and selection.nodes:  # Otherwise the box says what is wrong.
            editor.compile(self.kit.store)


def _answer(outline: Outline, selection: Selection) -> dict[str, Any]:
    is_read = bool(selection.text.strip()) and not selection.error
    hint = selector_help.hint(outline, selection.text) if is_read else Hint()
    return {
        "text": selection.text,
        "count": wording.count(len(selection.nodes), "match", "matches") if is_read else "",
        "finished": bool(selection.nodes),
        "error": selection.error,
        "hint": hint.text,
        "instead": hint.selector,
        "typed": selection.typed,
        "completions": selector_help.completions(outline.tree, selection.text),
    }
