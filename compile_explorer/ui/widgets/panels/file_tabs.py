"""The Export and Import tabs: the plan as code, plan files, the report, the trace and recipes."""

from base64 import b64decode
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from compile_explorer.errors import ExplorerError
from compile_explorer.present.document import Block, Code, Details, Note, Section
from compile_explorer.recipes.loading import MAX_BYTES, SYSTEMS
from compile_explorer.ui.editing import exporter, importer
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit
from compile_explorer.ui.widgets.texts import html_of


class File(NamedTuple):
    """One line of the Export tab."""

    path: str
    hint: str
    save: Callable[..., object]
    """An action that takes a path, and `overwrite`."""
    needs: str = "plan"
    """The field of `State` that it saves. While that is empty, its button is disabled."""
    verb: str = ""


class ExportPanel:
    tab = "Export", "The plan as code or a file, and the report"

    def __init__(self, kit: Kit, files: Mapping[str, File]) -> None:
        self.kit = kit
        self._files = {"Plan": File("plan.json", "for ce.Plan.load", exporter.save_plan), **files}
        lines = [
            {
                "label": label,
                "path": file.path,
                "hint": file.hint,
                "verb": file.verb or f"Save {label.lower()}",
            }
            for label, file in self._files.items()
        ]
        self.link, form = kit.part(
            "path_line.js export.js", self._on_message, "ce-files", files=lines, unready=[]
        )
        self.code, self.command = kit.html("", "ce-code"), kit.html("", "ce-nsys")
        self.widget = kit.stack(form, self.command, self.code)

    def draw(self, state: State) -> None:
        self.link.unready = [
            label for label, file in self._files.items() if getattr(state, file.needs) in (None, ())
        ]
        self.command.value = (
            html_of(Code(state.nsys[1], is_copyable=True)) if state.nsys[0] == state.plan else ""
        )
        if not self.kit.changed("export", state.plan):
            return
        exact = f"import compile_explorer as ce\n\nplan = {state.plan!r}\napplied = ce.apply(model, plan)"
        try:
            code = state.plan.to_code(self.kit.outline.tree.root.module)
            plain: Block = Details("With plain PyTorch", [Code(code, is_copyable=True)])
        except ExplorerError as error:
            plain = Note(f"There is no plain PyTorch for this plan. {error}", "warning")
        self.code.value = html_of(
            Section("In your script, exactly as here", [Code(exact, is_copyable=True)]), plain
        )

    def _on_message(self, message: dict[str, Any]) -> None:
        exporter.after_asking(self.kit.store, self._files[message["label"]].save, message["path"])


class ImportPanel:
    tab = "Import", "Start from a plan file, or another system's configuration"

    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.link, form = kit.part(
            "path_line.js import.js",
            self._on_message,
            "ce-files",
            systems=list(SYSTEMS),
            most_bytes=MAX_BYTES,
        )
        self.widget = kit.stack(form)

    def draw(self, state: State) -> None:
        """Nothing here follows the state."""

    def _on_message(self, message: dict[str, Any]) -> None:
        store, system = self.kit.store, message["system"] or None
        match message:
            case {"path": path}:
                importer.load_file(store, path, system)
            case {"text": text}:
                importer.load_content(store, text.encode(), "the pasted text", system)
            case {"name": name, "base64": content}:
                importer.load_content(store, b64decode(content), name, system)
