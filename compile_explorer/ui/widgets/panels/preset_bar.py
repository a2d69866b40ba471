"""The presets, with Undo and Redo."""

from functools import partial

from compile_explorer.plans.presets import PRESETS
from compile_explorer.structure.repeats import repeated_nodes
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit, set_class


class PresetBar:
    def __init__(self, kit: Kit) -> None:
        controls = kit.controls
        self.buttons = {
            name: kit.button(preset.title, preset.about, partial(controls.editor.preset, name))
            for name, preset in PRESETS.items()
        }
        for name, button in self.buttons.items():
            if "@repeated" in PRESETS[name].selectors and not repeated_nodes(kit.outline.tree):
                button.disabled, button.tooltip = True, "The model has no repeated blocks"
        recipe = kit.button("Recipe…", "Start from a file", partial(controls.navigator.show, "import"))
        self.undo = kit.button("Undo", "Go back to the plan before", controls.editor.undo)
        self.redo = kit.button("Redo", "Take back the last undo", controls.editor.redo)
        self.widgets = (
            kit.line(*self.buttons.values(), recipe, classes=("ce-presets",)),
            self.undo,
            self.redo,
        )

    def draw(self, state: State) -> None:
        self.undo.disabled, self.redo.disabled = not state.undoable, not state.redoable
        selectors = tuple(rule.selector if rule.settings else None for rule in state.plan.rules)
        for name, button in self.buttons.items():
            preset = PRESETS[name]
            set_class(
                button,
                "ce-chosen",
                selectors == preset.selectors and state.plan.is_linked == preset.is_linked,
            )
