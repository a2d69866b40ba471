"""The two lines above the tree: the title and the owner's buttons; the presets, Undo, Redo and a status."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from compile_explorer.plans.presets import PRESETS
from compile_explorer.present import wording
from compile_explorer.present.markup import tag
from compile_explorer.structure.repeats import repeated_nodes
from compile_explorer.ui.editing import editor, navigator
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit, set_class


class Toolbar:
    def __init__(self, kit: Kit, facts: Sequence[str], buttons: Sequence[Any], *progress: Any) -> None:
        store, tree = kit.store, kit.outline.tree
        self._presets = {
            name: kit.button(preset.title, preset.about, partial(editor.preset, store, name))
            for name, preset in PRESETS.items()
        }
        for name, button in self._presets.items():
            if "@repeated" in PRESETS[name].selectors and not repeated_nodes(tree):
                button.disabled, button.tooltip = True, "The model has no repeated blocks"
        recipe = kit.button("Recipe…", "Start from a file", partial(navigator.show, store, "import"))
        self._undo = kit.button("Undo", "Go back to the plan before", partial(editor.undo, store))
        self._redo = kit.button("Redo", "Take back the last undo", partial(editor.redo, store))
        self._status = kit.html("", "ce-status")
        about = " · ".join([f"{wording.size(tree.root.parameters)} parameters", *facts])
        title = kit.html(tag("span", store.name, "ce-title") + tag("span", about, "ce-soft"), "ce-grow")
        presets = kit.line(*self._presets.values(), recipe, classes=("ce-presets",))
        status = kit.line(*progress, self._status, classes=("ce-progress",))
        self.widget = kit.stack(kit.line(title, *buttons), kit.line(presets, self._undo, self._redo, status))

    def draw(self, state: State, status: str) -> None:
        self._status.value = tag("span", status, "ce-soft")
        self._undo.disabled, self._redo.disabled = not state.undoable, not state.redoable
        selectors = tuple(rule.selector if rule.settings else None for rule in state.plan.rules)
        for name, button in self._presets.items():
            is_chosen = (
                selectors == PRESETS[name].selectors and state.plan.is_linked == PRESETS[name].is_linked
            )
            set_class(button, "ce-chosen", is_chosen)
