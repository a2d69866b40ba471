"""From a configuration and a system's name to a checked plan."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from compile_explorer.errors import BackendError, ExplorerWarning, PlanError, RecipeError, did_you_mean
from compile_explorer.files import read_bytes, read_json
from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import resolve
from compile_explorer.recipes import accelerate, hyper_parallel, longlive, ml_starter, nemo
from compile_explorer.recipes.sections import Reading
from compile_explorer.recipes.yaml_text import MAX_BYTES, parse_yaml
from compile_explorer.runtime.apply import check_wrappers
from compile_explorer.runtime.backends import check_settings, default_device
from compile_explorer.structure.tree import ModuleTree, as_tree

_READERS: dict[str, Callable[[Reading], Plan]] = {
    "nemo": nemo.read,
    "accelerate": accelerate.read,
    "ml-starter": ml_starter.read,
    "hyper-parallel": hyper_parallel.read,
    "longlive": longlive.read,
}
SYSTEMS = tuple(_READERS)


def load(config: Any, system: str = "nemo", model: nn.Module | ModuleTree | None = None) -> Plan:
    """The plan that compiles what `system` means to compile with `config`.

    `config` is a mapping, an object, or the path of a YAML or JSON file, and may be a whole training
    configuration. With `model`, the plan is checked against it at once.
    """
    return _read(as_data(config), system, model)


def loads(text: str, system: str = "nemo", model: nn.Module | ModuleTree | None = None) -> Plan:
    """Like `load`, for YAML or JSON text."""
    if not isinstance(text, str):
        raise RecipeError(f"loads takes text, but got a {type(text).__name__}. Use ce.recipes.load.")
    return _read(parse_yaml(text, "The text"), system, model)


def as_data(config: Any) -> Any:
    """The content of the file, if `config` is a path."""
    if not isinstance(config, str | os.PathLike):
        return config
    if Path(config).suffix.lower() == ".json":
        return read_json(config, max_bytes=MAX_BYTES)
    return parse_yaml(read_bytes(config, max_bytes=MAX_BYTES), str(config))


def system_of(config: Any, tree: ModuleTree, named: str | None = None) -> str:
    """The one system whose compile section `config` holds; with `named`, that system or an error."""
    names = SYSTEMS if named is None else [_known(named)]
    if config is None or (isinstance(config, Mapping | list) and not config):
        raise RecipeError("This configuration holds no keys, so it has no compile section.")
    compiling: list[str] = []
    switched_off: list[str] = []
    problems, lacks = [], []
    for name in names:
        try:
            reading = Reading(name, config, tree)
            plan = _plan_of(reading)
        except RecipeError as error:
            problems.append(str(error))
            continue
        if reading.lacks:
            lacks.append(f"no {reading.lacks[0]} ({name})")
        else:
            (switched_off if plan == Plan() else compiling).append(name)
    # A mistyped section outweighs another system's key that happens to be false.
    fitting = compiling or ([] if problems else switched_off)
    if len(fitting) > 1:
        raise RecipeError(f"This configuration fits several systems: {', '.join(fitting)}. Name yours.")
    if fitting:
        return fitting[0]
    if len(problems) > 1:
        raise RecipeError("\n".join(["None of the systems can read this configuration.", *problems]))
    raise RecipeError(problems[0] if problems else f"This configuration has {', '.join(lacks)}.")


def _known(system: str) -> str:
    name = str(system).strip().lower().replace("_", "-")
    if name not in _READERS:
        raise RecipeError(f"There is no system {system!r}. {did_you_mean(name, SYSTEMS)}")
    return name


def _plan_of(reading: Reading) -> Plan:
    try:
        return _READERS[reading.system](reading)
    except PlanError as error:
        raise reading.error(str(error)) from None


def _read(config: Any, system: str, model: nn.Module | ModuleTree | None) -> Plan:
    name = _known(system)
    reading = Reading(name, config, None if model is None else as_tree(model))
    plan = _plan_of(reading)
    if reading.tree is not None:
        check_wrappers(reading.tree.root.module, resolve(reading.tree, plan))
    try:
        _check_backends(plan, reading.tree)
    except BackendError as error:
        if reading.tree is not None:
            raise
        # The plan may be meant for another machine, or for a backend that is registered later.
        reading.notices.append(f"This plan cannot be applied here as it stands. {error}")
    for notice in (*reading.notices, *(f"The compile section is missing. {m}" for m in reading.near_misses)):
        warnings.warn(f"{name}: {notice}", ExplorerWarning, stacklevel=3)
    return plan


def _check_backends(plan: Plan, tree: ModuleTree | None) -> None:
    weights = () if tree is None else tree.root.module.parameters()
    device = next((weight.device for weight in weights if not weight.is_meta), default_device())
    for settings in (plan.function_settings, *(rule.settings for rule in plan.rules)):
        if settings is not None:
            check_settings(settings, device)
