"""Starting from a saved plan or from another system's configuration: by path, pasted or uploaded."""

import re
import warnings
from typing import Any

from compile_explorer.errors import ExplorerWarning, FileError, RecipeError
from compile_explorer.files import FilePath, require_within
from compile_explorer.formats.parsing import decode, parse, read_text
from compile_explorer.plans.file_format import SavedPlan
from compile_explorer.plans.plan import Plan
from compile_explorer.present import wording
from compile_explorer.recipes import loading
from compile_explorer.recipes.detection import is_own_file, system_of
from compile_explorer.ui.editing import editor
from compile_explorer.ui.editing.store import Store, action

_STARTS_AS_JSON = re.compile(r'\s*(//|/\*|\{\s*["/])')


@action
def load_plan(store: Store, path: FilePath) -> None:
    _adopt(store, Plan.load(path), f"the plan in {path}")


@action
def load_recipe(store: Store, config: Any, system: str | None = None) -> None:
    """Start from another system's configuration, as `ce.recipes.load` reads it.

    Left out, `system` is detected. A configuration without a compile section is refused.
    """
    for warning in _load_recipe(store, loading.as_data(config), "the configuration", system):
        warnings.warn(warning, stacklevel=4)


@action
def load_file(store: Store, path: str, system: str | None) -> None:
    """A plan file or a configuration, whichever it is."""
    if not path:
        raise FileError("The box is empty. Type the path of a file.")
    _load(store, read_text(path, SavedPlan.MAX_BYTES), path, system)


@action
def load_content(store: Store, content: bytes, name: str, system: str | None) -> None:
    """Like `load_file`, for an upload or for pasted text."""
    require_within(loading.MAX_BYTES, content, name)
    _load(store, decode(content, name), name, system)


def _load(store: Store, text: str, name: str, system: str | None) -> None:
    if not text.strip():
        raise FileError(f"There is nothing in {name}.")
    is_json = _STARTS_AS_JSON.match(text)
    data = parse(text, name, "JSON") if is_json else loading.parse_configuration(text, name)
    if is_own_file(data):
        _adopt(store, SavedPlan.from_data(data, name).plan(), f"the plan in {name}")
    else:
        _load_recipe(store, data, name, system)


def _load_recipe(store: Store, data: Any, name: str, system: str | None) -> list[Warning]:
    tree = store.outline.tree
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ExplorerWarning)
        try:
            system = system_of(data, tree, system)
        except RecipeError as error:
            raise RecipeError(f"Cannot load {name}, so your plan stays. {error}") from None
        plan = loading.load(data, system, tree)
    found = [warning.message for warning in caught if isinstance(warning.message, Warning)]
    _adopt(store, plan, f"{name} as {system} reads it", *map(str, found))
    return found


def _adopt(store: Store, plan: Plan, source: str, *notices: str) -> None:
    undo = "It is the plan that you had." if plan == store.state.plan else "Undo brings yours back."
    editor.edit(store, plan)
    regions = wording.count(len(store.state.regions), "region")
    store.update(notices=(f"Loaded {source}: {regions}. {undo}", *notices))
