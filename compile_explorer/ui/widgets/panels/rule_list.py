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
        store = self.kit.store
        plan, seen = store.state.plan, (message["selector"], message["outcome"])
        index = _position_now(summary.rule_texts(plan), message["index"], seen)
        if index is None:
            store.say(f"Nothing was done, since the rule for {seen[0]} has changed meanwhile.")
            store.redraw()
        elif message["action"] == "remove":
            editor.remove_rule(store, index)
        elif 0 <= (to := index + (1 if message["action"] == "down" else -1)) < len(plan.rules):
            editor.move_rule(store, index, to)


def _position_now(rules: list[tuple[str, str]], index: int, seen: tuple[str, str]) -> int | None:
    """A click also ends the typing in a setting's box, and that change reaches the plan first."""
    if rules[index : index + 1] == [seen]:
        return index
    same = [at for at, rule in enumerate(rules) if rule == seen]
    same = same or [at for at, (selector, _) in enumerate(rules) if selector == seen[0]]
    return same[0] if len(same) == 1 else None
