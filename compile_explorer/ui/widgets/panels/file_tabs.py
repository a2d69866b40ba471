"""The Export and Import tabs: the plan as code, plan files, the report, the trace and recipes."""

from collections.abc import Callable
from typing import Any

import ipywidgets

from compile_explorer.errors import ExplorerError
from compile_explorer.recipes.loading import SYSTEMS
from compile_explorer.reports.markup import folded, note, tag
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit


class ExportPanel:
    def __init__(self, kit: Kit) -> None:
        self.kit, controls = kit, kit.controls
        self.code, self.command = kit.html("", "ce-code"), kit.html("", "ce-nsys")
        plan = _file_line(
            kit, "Plan", "plan.json", "Save plan", controls.exporter.save_plan, "for ce.Plan.load"
        )
        self.report = _file_line(
            kit,
            "Report",
            "report.html",
            "Save report",
            controls.exporter.save_report,
            "the trials picked in History",
        )
        self.trace = _file_line(
            kit,
            "Trace",
            "trace.json",
            "Save trace",
            controls.exporter.save_trace,
            "the last profile, for Perfetto",
        )
        nsys = _file_line(
            kit,
            "nsys folder",
            "nsys-run",
            "Show nsys line",
            controls.exporter.nsys_command,
            "saves the workload there",
        )
        self.widget = kit.stack(self.code, plan, self.report, self.trace, nsys, self.command)

    def draw(self, state: State) -> None:
        self.report.children[1].disabled = not state.results
        self.trace.children[1].disabled = state.profile is None
        self.command.value = tag("pre", state.nsys[1], "ce-copy") if state.nsys[0] == state.plan else ""
        if not self.kit.changed("export", state.plan):
            return
        exact = f"import compile_explorer as ce\n\nplan = {state.plan!r}\napplied = ce.apply(model, plan)"
        try:
            plain = folded("With plain PyTorch", state.plan.to_code(self.kit.store.workload.skeleton))
        except ExplorerError as error:
            plain = note(f"There is no plain PyTorch for this plan. {error}", "warning")
        self.code.value = tag("h4", "In your script, exactly as here") + tag("pre", exact, "ce-copy") + plain


class ImportPanel:
    def __init__(self, kit: Kit) -> None:
        controls = kit.controls
        system = kit.make(ipywidgets.Dropdown, "ce-field", options=SYSTEMS, description="System")
        self.widget = kit.stack(
            kit.html(tag("h4", "Start from another system's configuration")),
            system,
            _file_line(
                kit,
                "Recipe file",
                "config.yaml",
                "Load recipe",
                lambda path: controls.editor.load_recipe(path, system.value),
                "YAML or JSON; a whole training configuration will do",
            ),
            kit.html(tag("h4", "Start from a saved plan")),
            _file_line(
                kit,
                "Plan file",
                "plan.json",
                "Load plan",
                controls.editor.load_plan,
                "Undo brings yours back",
            ),
        )

    def draw(self, state: State) -> None:
        """Nothing here follows the state."""


def _file_line(kit: Kit, label: str, name: str, verb: str, use: Callable[[str], object], hint: str) -> Any:
    path = kit.make(ipywidgets.Text, "ce-field", value=name, description=label)
    button = kit.button(
        verb, "Paths start at the notebook's folder", lambda: use(path.value.strip()), "ce-wide"
    )
    return kit.line(path, button, kit.html(tag("span", hint, "ce-soft")))
