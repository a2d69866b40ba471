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
from compile_explorer.ui.editing import editor
from compile_explorer.ui.editing.store import Store, action

_STARTS_AS_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(//|/\*|\{\s*["/])')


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
    _load(store, read_bytes(path), path, system)


@action
def load_content(store: Store, content: bytes, name: str, system: str | None) -> None:
    """Like `load_file`, for an upload or for pasted text."""
    if len(content) > MAX_BYTES:
        raise FileError(f"{name} is larger than the limit of {MAX_BYTES:,} bytes. Is it the right file?")
    _load(store, content, name, system)


def _load(store: Store, content: bytes, name: str, system: str | None) -> None:
    if not content.strip():
        raise FileError(f"There is nothing in {name}.")
    data = parse_json(content, name) if _STARTS_AS_JSON.match(content) else loading.parse(content, name)
    if not is_own_file(data):
        _load_recipe(store, data, name, system)
        return
    try:
        plan = file_format.plan_from_data(data)
    except PlanError as error:
        raise FileError(f"Cannot load a plan from {name}. {error}") from None
    _adopt(store, plan, f"the plan in {name}")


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
