"""The selector box, and the two buttons that act on its matches."""

from typing import Any

import traitlets

from compile_explorer.results import wording
from compile_explorer.ui.model import exclusions
from compile_explorer.ui.model.completion import completions
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import Selection, State
from compile_explorer.ui.widgets.kit import Kit
from compile_explorer.ui.widgets.link import Link


class SelectorLink(Link):
    scripts = ("selector.js",)
    answer = traitlets.Dict().tag(sync=True)


class SelectorBox:
    def __init__(self, kit: Kit) -> None:
        self.kit, editor = kit, kit.controls.editor
        self.link = SelectorLink(answer=_answer(kit.outline, kit.store.state.selection))
        self.buttons = (
            kit.button("Compile matches", "Switch the selector's matches on (Enter)", editor.compile),
            kit.button("Exclude matches", "Switch the selector's matches off", editor.eager),
        )
        box = kit.part(self.link, self._on_message, "ce-grow", "ce-selector")
        self.widget = kit.line(box, *self.buttons, classes=("ce-top",))

    def draw(self, state: State) -> None:
        if self.kit.changed("selection", state.selection):
            self.link.answer = _answer(self.kit.outline, state.selection)
            for button in self.buttons:
                button.disabled = not state.selection.nodes

    def _on_message(self, message: dict[str, Any]) -> None:
        selection = self.kit.controls.navigator.type_selector(message["text"], typed=True)
        if message["action"] == "compile" and selection.nodes:  # Otherwise the box says what is wrong.
            self.kit.controls.editor.compile()


def _answer(outline: Outline, selection: Selection) -> dict[str, Any]:
    is_read = bool(selection.text.strip()) and not selection.error
    hint = exclusions.hint(outline, selection.text) if is_read else exclusions.Hint()
    return {
        "text": selection.text,
        "count": wording.count(len(selection.nodes), "match", "matches") if is_read else "",
        "finished": bool(selection.nodes),
        "error": selection.error,
        "hint": hint.text,
        "instead": hint.selector,
        "typed": selection.typed,
        "completions": completions(outline.tree, selection.text),
    }
