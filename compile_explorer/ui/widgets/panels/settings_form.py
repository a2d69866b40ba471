"""The form with every setting of one row or group."""

import ast
from typing import Any

import ipywidgets

from compile_explorer.errors import PlanError
from compile_explorer.plans.settings import Settings
from compile_explorer.reports.markup import tag
from compile_explorer.structure.tree import Node
from compile_explorer.ui.model import editing, marks
from compile_explorer.ui.widgets.kit import Kit

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class SettingsForm:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self._nodes: set[Node] = set()
        self._settings = Settings()
        self._backends = [
            (name if info.available else f"{name} (unavailable)", name) for name, info in kit.backends.items()
        ]
        kinds: dict[str, tuple[Any, dict[str, Any]]] = {
            "backend": (ipywidgets.Dropdown, {}),
            "mode": (ipywidgets.Dropdown, {}),
            "options": (ipywidgets.Text, {"placeholder": "a dict, or nothing"}),
            "dynamic": (ipywidgets.Dropdown, {"options": ["None", "True", "False"]}),
            "recompile_limit": (ipywidgets.IntText, {}),
            "on_error": (ipywidgets.Dropdown, {"options": ["fallback", "raise"]}),
            "fullgraph": (ipywidgets.Checkbox, {}),
            "nvtx": (ipywidgets.Checkbox, {}),
        }
        self.fields = {name: kit.make(kind, description=name, **more) for name, (kind, more) in kinds.items()}
        self.hint = kit.html()
        self.fields["backend"].observe(kit.guarded(self._explain_backend), "value")
        apply = kit.button(
            "Compile with these settings", "Switch this row on, with these settings", self._apply
        )
        self.widget = kit.stack(*self.fields.values(), self.hint, apply, classes=("ce-form",))

    def show(self, nodes: set[Node]) -> None:
        """What has been typed stays, until the row or its settings change."""
        settings = self.kit.controls.editor.settings_at(nodes)
        if not self.kit.changed("form", nodes, settings):
            return
        self._nodes, self._settings = nodes, settings
        own_backend = (
            [] if isinstance(settings.backend, str) else [(marks.backend_name(settings), settings.backend)]
        )
        self.fields["backend"].options = [*own_backend, *self._backends]
        self.fields["mode"].options = list(dict.fromkeys([*_MODES, settings.mode or "default"]))
        for name, value in self._as_shown(settings).items():
            self.fields[name].value = value

    def _explain_backend(self, change: Any) -> None:
        info = self.kit.backends.get(change.new) if isinstance(change.new, str) else None
        self.hint.value = tag("p", f"{change.new}: {info.reason}", "ce-soft") if info and info.reason else ""

    def _as_shown(self, settings: Settings) -> dict[str, Any]:
        options = repr(settings.options) if settings.options else ""
        return dict(settings) | {
            "mode": settings.mode or "default",
            "options": options,
            "dynamic": str(settings.dynamic),
        }

    def _apply(self) -> None:
        values = {name: field.value for name, field in self.fields.items()}
        is_untouched = values["options"] == self._as_shown(self._settings)["options"]
        values["options"] = self._settings.options if is_untouched else _read_options(values["options"])
        values["mode"] = None if values["mode"] == "default" else values["mode"]
        values["dynamic"] = ast.literal_eval(values["dynamic"])
        self.kit.controls.editor.compile(editing.describe(self.kit.outline, self._nodes), **values)


def _read_options(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip() or "None")
    except (ValueError, SyntaxError, TypeError):
        raise PlanError(
            f'Cannot read the options {text!r:.80}. Write a Python dict, such as {{"cpp_wrapper": True}}.'
        ) from None
