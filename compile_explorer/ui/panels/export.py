"""The Export tab: the plan as code, plan files, recipes and the report."""

import ipywidgets

from compile_explorer import recipes
from compile_explorer.errors import ExplorerError
from compile_explorer.ui.panels.kit import Kit, note, tag
from compile_explorer.ui.state import State


class ExportPanel:
    def __init__(self, kit: Kit) -> None:
        self.kit, explorer = kit, kit.explorer
        self.code = kit.html("", "ce-code")
        plan_file = kit.own(ipywidgets.Text("plan.json", description="Plan file"))
        recipe_file = kit.own(ipywidgets.Text(placeholder="config.yaml", description="Recipe"))
        system = kit.own(ipywidgets.Dropdown(options=recipes.SYSTEMS, description="from"))
        system.style.description_width, system.layout.width = "auto", "180px"
        self.widget = kit.stack(
            self.code,
            kit.line(
                plan_file,
                kit.button(
                    "Save plan", "Write the plan as JSON", lambda: explorer.save_plan(plan_file.value)
                ),
                kit.button("Load plan", "Start from this file", lambda: explorer.load_plan(plan_file.value)),
            ),
            kit.line(
                recipe_file,
                system,
                kit.button(
                    "Load recipe",
                    "Start from another system's compile configuration",
                    lambda: explorer.load_recipe(recipe_file.value, system.value),
                ),
            ),
        )

    def draw(self, state: State) -> None:
        if not self.kit.changed("export", state.plan):
            return
        exact = f"import compile_explorer as ce\n\nplan = {state.plan!r}\napplied = ce.apply(model, plan)"
        parts = [tag("h4", "In your script, exactly as measured"), tag("pre", exact, "ce-copy")]
        parts.append(tag("h4", "With plain PyTorch"))
        try:
            parts.append(tag("pre", state.plan.to_code(self.kit.explorer.workload.skeleton), "ce-copy"))
        except ExplorerError as error:
            parts.append(note(str(error), "warning"))
        self.code.value = "".join(parts)
