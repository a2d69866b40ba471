"""The form with every setting of one row or group. Each change takes effect at once, and alone."""

import ast
from collections.abc import Mapping
from typing import Any

from compile_explorer.errors import ExplorerError, PlanError
from compile_explorer.plans.literals import literal
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime.backends import BackendInfo
from compile_explorer.ui.editing import editor, navigator
from compile_explorer.ui.model import marks, plan_edits, switching
from compile_explorer.ui.model.state import Refusal, State
from compile_explorer.ui.widgets.kit import Kit

_CHOICES = {
    "mode": ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    "dynamic": ("None", "True", "False"),
    "on_error": ("fallback", "raise"),
}
_TYPED = {
    "options": ("a dict, or nothing", 'Write a Python dict, such as {"cpp_wrapper": True}.'),
    "dimensions": ('by argument: {"x": [0, 1]}', 'Write a Python dict, such as {"hidden_states": [0, 1]}.'),
    "dynamo": (
        'such as {"capture_scalar_outputs": True}',
        'Write a Python dict, such as {"allow_rnn": True}.',
    ),
    "recompile_limit": ("a whole number", "Write a whole number, such as 8."),
}
"""The placeholder of each, and what to do about text that cannot be read."""


class SettingsForm:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        fields = _fields(kit.backends)
        self.link, self.widget = kit.part("form.js", self._on_message, "ce-settings", fields=fields, shown={})

    def draw(self, state: State) -> None:
        if (
            not self.kit.changed("form", state.inspected, state.plan, state.refusals)
            or state.inspected is None
        ):
            return
        outline = self.kit.outline
        nodes = outline.rows[state.inspected].nodes
        if regions := plan_edits.regions_at(state.regions, nodes, outline):
            held = [region.settings for region in regions]
        else:
            had = switching.last_settings(outline, state.plan, state.switched_off)
            held = [had.get(node, Settings()) for node in nodes]
        shared = plan_edits.shared_settings(held)
        info = self.kit.backends.get(held[0].backend_name) if "backend" in shared else None
        notes = [
            "A change applies at once." if regions else "A change switches it on.",
            f"{held[0].backend_name}: {info.reason}" if info and info.reason else "",
        ]
        values = {name: value for name, value in _as_shown(held[0]).items() if _setting(name) in shared}
        refused = {refusal.field: refusal.text for refusal in state.shown_refusals}
        self.link.shown = {
            "row": state.inspected,
            "values": values,
            "refused": refused,
            "note": " ".join(notes),
        }

    def _on_message(self, message: dict[str, Any]) -> None:
        """Without a value, the field goes back to what the plan holds."""
        store, row, name = self.kit.store, message["row"], message["name"]
        others = tuple(r for r in store.state.refusals if (r.row, r.field) != (row, name))
        store.update(refusals=others)
        if "value" not in message:
            store.drop_user_error()
            navigator.follow_page(store, error=None)
            store.redraw()
            return
        try:
            editor.configure(store, row, **{_setting(name): _read(name, message["value"])})
        except ExplorerError as error:
            if name in _TYPED:
                store.update(refusals=(*others, Refusal(row, name, message["value"], str(error))))
            raise


def _fields(backends: Mapping[str, BackendInfo]) -> list[dict[str, Any]]:
    """A choice is its name, and why it cannot be chosen."""
    choices = {name: [[choice, ""] for choice in names] for name, names in _CHOICES.items()}
    choices["backend"] = [[name, "" if info.available else info.reason] for name, info in backends.items()]
    return [
        {"name": name, "choices": choices.get(name), "placeholder": _TYPED.get(name, (None,))[0]}
        for setting in Settings.model_fields
        for name in (("dynamic", "dimensions") if setting == "dynamic" else (setting,))
    ]


def _setting(field: str) -> str:
    """`dynamic` has two fields: a list, and a box for dimensions by argument."""
    return "dynamic" if field == "dimensions" else field


def _as_shown(settings: Settings) -> dict[str, Any]:
    return dict(settings) | {
        "backend": marks.backend_name(settings),
        "mode": settings.mode or "default",
        "options": repr(settings.options) if settings.options else "",
        "dynamic": "by argument" if settings.dimensions else str(settings.dynamic),
        "dimensions": literal(settings.dimensions) if settings.dimensions else "",
        "dynamo": literal(settings.dynamo) if settings.dynamo else "",
        "recompile_limit": str(settings.recompile_limit),
    }


def _read(name: str, value: Any) -> Any:
    if name == "mode":
        return None if value == "default" else value
    if name == "dynamic":
        return ast.literal_eval(value)
    if name not in _TYPED:
        return value
    try:
        return (
            ast.literal_eval(value.strip())
            if value.strip()
            else Settings.model_fields[_setting(name)].default
        )
    except (ValueError, SyntaxError, TypeError):
        raise PlanError(f"Cannot read {value!r:.200} as {name}. {_TYPED[name][1]}") from None
