"""From a configuration and a system's name to a checked plan."""

import os
import re
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from compile_explorer.errors import BackendError, ExplorerWarning, PlanError, RecipeError, did_you_mean
from compile_explorer.files import require_within
from compile_explorer.formats.parsing import parse, read_text
from compile_explorer.plans.plan import Plan, settings_of
from compile_explorer.plans.regions import resolve
from compile_explorer.recipes import (
    accelerate,
    hyper_parallel,
    longlive,
    ml_starter,
    nemo,
    torchtitan,
    torchtune,
    trainer,
)
from compile_explorer.recipes.sections import Reading
from compile_explorer.runtime.apply import check_wrappers
from compile_explorer.runtime.backends import check_settings, default_device
from compile_explorer.structure.tree import ModuleTree, as_tree

_READERS: dict[str, Callable[[Reading], Plan]] = {
    "nemo": nemo.read,
    "accelerate": accelerate.read,
    "ml-starter": ml_starter.read,
    "hyper-parallel": hyper_parallel.read,
    "longlive": longlive.read,
    "trainer": trainer.read,
    "torchtitan": torchtitan.read,
    "torchtune": torchtune.read,
}
SYSTEMS = tuple(_READERS)
MAX_BYTES = 2**20

# After any comments: a table's header on a line of its own, or `key =`.
_STARTS_AS_TOML = re.compile(r"(?:\s++|#[^\r\n]*+)*+(\[\[? *[\w.-]+ *\]\]?[ \t]*([#\r\n]|\Z)|[\w.-]+[ \t]*=)")


class Toml(dict[str, Any]):
    """Data from TOML, which only one of the systems uses."""


def load(config: Any, system: str = "nemo", model: nn.Module | ModuleTree | None = None) -> Plan:
    """The plan that compiles what `system` means to compile with `config`.

    `config` is a mapping, an object, or the path of a YAML, JSON or TOML file, and may be a whole
    training configuration. With `model`, the plan is checked against it at once.
    """
    return _read(as_data(config), system, model)


def loads(text: str, system: str = "nemo", model: nn.Module | ModuleTree | None = None) -> Plan:
    """Like `load`, for YAML, JSON or TOML text."""
    if not isinstance(text, str):
        raise RecipeError(f"loads takes text, but got a {type(text).__name__}. Use ce.recipes.load.")
    return _read(parse_configuration(text.removeprefix("\ufeff"), "The text"), system, model)


def as_data(config: Any) -> Any:
    """The content of the file, if `config` is a path."""
    if not isinstance(config, str | os.PathLike):
        return config
    return parse_configuration(read_text(config, MAX_BYTES), str(config))


def parse_configuration(text: str, name: str) -> Any:
    """By the end of `name`. Without one that tells, TOML is known by its first line."""
    require_within(MAX_BYTES, text, name)
    if name.lower().endswith(".json"):
        return parse(text, name, "JSON")
    if name.lower().endswith(".toml") or _STARTS_AS_TOML.match(text):
        return Toml(parse(text, name, "TOML"))
    return parse(text, name, "YAML")


def known_system(system: str) -> str:
    name = str(system).strip().lower().replace("_", "-")
    if name not in _READERS:
        raise RecipeError(f"There is no system {system!r}. {did_you_mean(name, SYSTEMS)}")
    return name


def plan_of(reading: Reading) -> Plan:
    try:
        return _READERS[reading.system](reading)
    except PlanError as error:
        raise reading.error(str(error)) from None


def _read(config: Any, system: str, model: nn.Module | ModuleTree | None) -> Plan:
    name = known_system(system)
    reading = Reading(name, config, None if model is None else as_tree(model))
    plan = plan_of(reading)
    if reading.tree is not None:
        check_wrappers(reading.tree.root.module, resolve(reading.tree, plan))
    try:
        _check_backends(plan, reading.tree)
    except BackendError as error:
        if reading.tree is not None:
            raise
        # The plan may be meant for another machine, or for a backend that is registered later.
        reading.notices.append(f"This plan cannot be applied here as it stands. {error}")
    # A near miss is told with the section that is missing, or else alone.
    is_told = reading.lacks and plan == Plan()
    for notice in (*reading.notices, *(miss.notice for miss in reading.near_misses if not is_told)):
        warnings.warn(f"{name}: {notice}", ExplorerWarning, stacklevel=3)
    return plan


def _check_backends(plan: Plan, tree: ModuleTree | None) -> None:
    weights = () if tree is None else tree.root.module.parameters()
    device = next((weight.device for weight in weights if not weight.is_meta), default_device())
    for settings in settings_of(plan):
        check_settings(settings, device)
