"""The plan's rules, each of which can be moved and removed."""

from typing import Any

from compile_explorer.ui.editing import editor
from compile_explorer.ui.model import plan_edits
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import summary
from compile_explorer.ui.widgets.kit import Kit


class RuleList:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.link, self.widget = kit.part("rules.js", self._on_message, "ce-plan", rules=[])

    def draw(self, state: State) -> None:
        if not self.kit.changed("rules", state.plan):
            return
        idle = plan_edits.idle_rules(self.kit.outline, state.plan)
        self.link.rules = [
            {
                "selector": selector,
                "outcome": outcome,
                "idle": index < len(idle) and idle[index],
                "up": 0 < index < len(idle),
                "down": index < len(idle) - 1,
            }
            for index, (selector, outcome) in enumerate(summary.rule_texts(state.plan))
        ]

    def _on_message(self, message: dict[str, Any]) -> None:
        store, index = self.kit.store, message["index"]
        if message["action"] == "remove":
            editor.remove_rule(store, index)
        else:
            editor.move_rule(store, index, index + (1 if message["action"] == "down" else -1))
