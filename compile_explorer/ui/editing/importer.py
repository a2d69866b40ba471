"""Starting from a saved plan or from another system's configuration: by path, pasted or uploaded."""

import re
import warnings
from typing import Any

from compile_explorer.errors import ExplorerWarning, FileError, PlanError, RecipeError
from compile_explorer.files import FilePath, parse_json, read_bytes
from compile_explorer.plans import file_format
from compile_explorer.plans.plan import Plan
from compile_explorer.recipes import loading
from compile_explorer.recipes.detection import is_own_file, system_of
from compile_explorer.recipes.yaml_text import MAX_BYTES
from compile_explorer.results import wording
from compile_explorer.ui.editing.editor import Editor
from compile_explorer.ui.editing.store import Store, action

_STARTS_AS_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(//|/\*|\{\s*["/])')


class Importer:
    def __init__(self, store: Store, editor: Editor) -> None:
        self.store, self._editor = store, editor

    @action
    def load_plan(self, path: FilePath) -> None:
        self._adopt(Plan.load(path), f"the plan in {path}")

    @action
    def load_recipe(self, config: Any, system: str | None) -> None:
        for warning in self._load_recipe(loading.as_data(config), "the configuration", system):
            warnings.warn(warning, stacklevel=4)

    @action
    def load_file(self, path: str, system: str | None) -> None:
        """A plan file or a configuration, whichever it is."""
        if not path:
            raise FileError("The box is empty. Type the path of a file.")
        self._load(read_bytes(path), path, system)

    @action
    def load_content(self, content: bytes, name: str, system: str | None) -> None:
        """Like `load_file`, for an upload or for pasted text."""
        if len(content) > MAX_BYTES:
            raise FileError(f"{name} is larger than the limit of {MAX_BYTES:,} bytes. Is it the right file?")
        self._load(content, name, system)

    def _load(self, content: bytes, name: str, system: str | None) -> None:
        if not content.strip():
            raise FileError(f"There is nothing in {name}.")
        data = parse_json(content, name) if _STARTS_AS_JSON.match(content) else loading.parse(content, name)
        if not is_own_file(data):
            self._load_recipe(data, name, system)
            return
        try:
            plan = file_format.plan_from_data(data)
        except PlanError as error:
            raise FileError(f"Cannot load a plan from {name}. {error}") from None
        self._adopt(plan, f"the plan in {name}")

    def _load_recipe(self, data: Any, name: str, system: str | None) -> list[Warning]:
        tree = self.store.outline.tree
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ExplorerWarning)
            try:
                system = system_of(data, tree, system)
            except RecipeError as error:
                raise RecipeError(f"Cannot load {name}, so your plan stays. {error}") from None
            plan = loading.load(data, system, tree)
        found = [warning.message for warning in caught if isinstance(warning.message, Warning)]
        self._adopt(plan, f"{name} as {system} reads it", *map(str, found))
        return found

    def _adopt(self, plan: Plan, source: str, *notices: str) -> None:
        undo = "It is the plan that you had." if plan == self.store.state.plan else "Undo brings yours back."
        self._editor.edit(plan)
        regions = wording.count(len(self.store.state.regions), "region")
        self.store.update(notices=(f"Loaded {source}: {regions}. {undo}", *notices))
