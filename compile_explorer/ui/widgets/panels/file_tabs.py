"""The Export and Import tabs: the plan as code, plan files, the report, the trace and recipes."""

from base64 import b64decode
from collections.abc import Callable
from typing import Any

import traitlets

from compile_explorer.errors import ExplorerError
from compile_explorer.recipes.loading import SYSTEMS
from compile_explorer.recipes.yaml_text import MAX_BYTES
from compile_explorer.reports.markup import note, tag
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit
from compile_explorer.ui.widgets.link import Link
from compile_explorer.ui.widgets.texts import copyable, folded_code

_FILES = [
    {"label": "Plan", "path": "plan.json", "verb": "Save plan", "hint": "for ce.Plan.load"},
    {"label": "Compiled", "path": "model.compiled", "verb": "Save compiled", "hint": "the last trial's code"},
    {"label": "Report", "path": "report.html", "verb": "Save report", "hint": "the trials ticked in History"},
    {"label": "Trace", "path": "trace.json", "verb": "Save trace", "hint": "the last profile, for Perfetto"},
    {"label": "Baseline", "path": "ok.json", "verb": "Save baseline", "hint": "the last check, for ce.check"},
    {
        "label": "nsys folder",
        "path": "nsys-run",
        "verb": "Show nsys line",
        "hint": "saves the workload there",
    },
]


class ExportLink(Link):
    scripts = ("path_line.js", "export.js")
    files = traitlets.List(_FILES).tag(sync=True)
    unready = traitlets.Any([]).tag(sync=True)


class ImportLink(Link):
    scripts = ("path_line.js", "import.js")
    systems = traitlets.List(list(SYSTEMS)).tag(sync=True)
    most_bytes = traitlets.Int(MAX_BYTES).tag(sync=True)


class ExportPanel:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.link = ExportLink()
        self.code, self.command = kit.html("", "ce-code"), kit.html("", "ce-nsys")
        self.widget = kit.stack(kit.part(self.link, self._on_message, "ce-files"), self.command, self.code)

    def draw(self, state: State) -> None:
        self.link.unready = self.unready(state)
        self.command.value = copyable(state.nsys[1]) if state.nsys[0] == state.plan else ""
        if not self.kit.changed("export", state.plan):
            return
        exact = f"import compile_explorer as ce\n\nplan = {state.plan!r}\napplied = ce.apply(model, plan)"
        try:
            plain = folded_code("With plain PyTorch", state.plan.to_code(self.kit.store.workload.skeleton))
        except ExplorerError as error:
            plain = note(f"There is no plain PyTorch for this plan. {error}", "warning")
        self.code.value = tag("h4", "In your script, exactly as here") + copyable(exact) + plain

    def unready(self, state: State) -> list[str]:
        needs = {
            "Report": state.results,
            "Trace": state.profile,
            "Baseline": state.check is not None,
            "Compiled": state.compiled,
        }
        return [label for label, held in needs.items() if not held]

    def savers(self) -> dict[str, Callable[..., object]]:
        exporter = self.kit.controls.exporter
        return {
            "Plan": exporter.save_plan,
            "Report": exporter.save_report,
            "Trace": exporter.save_trace,
            "Compiled": exporter.save_compiled,
            "Baseline": exporter.save_baseline,
            "nsys folder": exporter.nsys_command,
        }

    def _on_message(self, message: dict[str, Any]) -> None:
        self.kit.controls.exporter.after_asking(self.savers()[message["label"]], message["path"])


class ImportPanel:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.link = ImportLink()
        self.widget = kit.stack(kit.part(self.link, self._on_message, "ce-files"))

    def draw(self, state: State) -> None:
        """Nothing here follows the state."""

    def _on_message(self, message: dict[str, Any]) -> None:
        importer, system = self.kit.controls.importer, message["system"] or None
        match message:
            case {"path": path}:
                importer.load_file(path, system)
            case {"text": text}:
                importer.load_content(text.encode(), "the pasted text", system)
            case {"name": name, "base64": content}:
                importer.load_content(b64decode(content), name, system)
