"""Turning the command line's words into a model, a workload and plans."""

import os
import sys
from functools import reduce
from importlib import import_module
from inspect import isroutine
from pathlib import Path
from typing import Any

from torch import nn

from compile_explorer.errors import ExplorerError, ModelError, PlanError, RecipeError, WorkloadError
from compile_explorer.files import read_json
from compile_explorer.plans.plan import Plan, named_plan
from compile_explorer.plans.presets import PRESETS
from compile_explorer.plans.settings import Settings
from compile_explorer.recipes import loading
from compile_explorer.recipes.detection import is_own_file, system_of
from compile_explorer.structure.pipelines import Model, Pipeline, as_module
from compile_explorer.workloads.demo import demo_workload
from compile_explorer.workloads.named.libraries import missing_library
from compile_explorer.workloads.workload import Workload

DEMO = "demo"
OWN = "@own"
"""In place of a plan: what the model has compiled already."""


def load_structure(model: str) -> nn.Module:
    """No weights are read for a name, and no inputs are needed."""
    built = _build(model)
    if isinstance(built, str):
        return Workload(built).skeleton
    return built.skeleton if isinstance(built, Workload) else as_module(built[0])


def load_workload(model: str, **options: Any) -> Workload:
    """`options` are the keywords of `Workload`. Those that are None were not given."""
    given = {name: value for name, value in options.items() if value is not None}
    built = _build(model)
    if isinstance(built, str):
        return Workload(built, **given)
    if isinstance(built, Workload):
        if given:
            raise WorkloadError(
                f"{model} returns a Workload, so set {', '.join(given)} there, not as an option."
            )
        return built
    if placed := [name for name in ("dtype", "device") if name in given]:
        raise WorkloadError(
            f"--{placed[0]} is for a model given by name. Move the model in a function of your own."
        )
    return Workload(*built, **given)


def is_plan_file(word: str) -> bool:
    return word.lower().endswith((".json", ".yaml", ".yml", ".toml"))


def plan_settings(
    backend: str | None, mode: str | None, dynamic: bool | None, dimensions: list[str] | None, fullgraph: bool
) -> dict[str, Any]:
    """The keywords of `Plan.compile` that were given."""
    if dimensions and dynamic is not None:
        raise PlanError("Give either --dynamic-dims, or --dynamic or --no-dynamic.")
    chosen = read_dimension_options(dimensions) if dimensions else dynamic
    settings = {"backend": backend, "mode": mode, "dynamic": chosen, "fullgraph": fullgraph or None}
    return {name: value for name, value in settings.items() if value is not None}


def load_plan(word: str, settings: dict[str, Any]) -> Plan:
    """A preset's name, a plan file, a recipe, or else a selector. `OWN` is eager until `own_plan` has the model."""
    if word not in ("eager", OWN) and not is_plan_file(word):
        if word in PRESETS:
            return named_plan(word, Settings.of(**settings))
        return Plan().compile(word, **settings)
    if settings:
        raise PlanError(
            f"--plan {word} has its own settings, so leave out --backend and --mode, --dynamic and --fullgraph."
        )
    return Plan() if word in ("eager", OWN) else _plan_in_file(word)


def _plan_in_file(word: str) -> Plan:
    """A saved plan, or another system's configuration. `trainer:args.yaml` names the system."""
    prefix, _, rest = word.partition(":")
    system, path = (prefix, rest) if prefix in loading.SYSTEMS else (None, word)
    saved = read_json(path) if path.lower().endswith(".json") else None
    if isinstance(saved, dict) and ("rules" in saved or is_own_file(saved)):
        return Plan.load(path)
    data = loading.as_data(path)
    try:
        return loading.load(data, system_of(data, None, system))
    except RecipeError as error:
        hint = "" if system else f"\nTo name the system, write --plan SYSTEM:{path}."
        raise RecipeError(f"Cannot load {path}. {error}{hint}") from None


def own_plan(workload: Workload) -> Plan:
    if (plan := Plan.from_model(workload.skeleton)) == Plan():
        raise PlanError(
            f"--plan {OWN} finds nothing compiled in {workload.name}. Compile it in the function that builds it."
        )
    return plan


def read_dimension_options(options: list[str]) -> dict[str, list[int]]:
    dimensions: dict[str, list[int]] = {}
    for option in options:
        name, _, numbers = option.partition("=")
        try:
            dimensions.setdefault(name.strip(), []).extend(map(int, numbers.split(",")))
        except ValueError:
            raise PlanError(
                f"--dynamic-dims takes an argument and its dimensions, as in x=0,1, not {option!r:.80}."
            ) from None
    return dimensions


def _build(model: str) -> str | Workload | tuple[Model, Any]:
    if model == DEMO and not Path(model).exists():
        return demo_workload().skeleton, None
    source, _, name = model.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")) or Path(model).exists():
        if model.endswith(".py"):
            raise ModelError(f"Name the function that builds the model too, as in {model}:build.")
        return model
    try:
        built: Any = reduce(getattr, name.split("."), import_module(_importable(source)))
        built = built() if _is_builder(built) else built
    except ExplorerError:
        raise
    except Exception as error:
        # The user's own module may be misspelt; any other that is missing is a library.
        is_own = isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}.")
        if not is_own and (advice := missing_library(error)):
            raise ModelError(f"Cannot build the model {model}: {advice}") from error
        raise ModelError(
            f"Cannot build the model {model}: {type(error).__name__}: {error}\n"
            "Name a function without arguments, in a module of this folder or an installed one."
        ) from error
    if isinstance(built, Workload):
        return built
    pair = built if isinstance(built, tuple) else (built, None)
    advice = f"{model} gave a {type(built).__name__}. Return a module, (module, inputs) or a ce.Workload."
    if len(pair) != 2:
        raise ModelError(advice)
    try:
        as_module(pair[0])
    except ModelError as error:
        raise ModelError(f"{advice} {error}") from None
    return pair


def _is_builder(named: Any) -> bool:
    """A pipeline can be called too."""
    if isinstance(named, nn.Module | Workload):
        return False
    return isroutine(named) or isinstance(named, type) or not Pipeline(named).present_children()


def _importable(source: str) -> str:
    """The module's name. It is imported by that, so that the worker can import it too."""
    file = Path(os.path.expanduser(source))  # noqa: PTH111  Path.expanduser raises on a name such as "~model".
    if file.suffix != ".py":
        sys.path.insert(0, str(Path.cwd()))
        return source
    if not file.is_file():
        raise ModelError(f"There is no file {source}. Check the path.")
    sys.path.insert(0, str(file.resolve().parent))
    found = getattr(import_module(file.stem), "__file__", None)
    if found is None or not file.samefile(found):
        raise ModelError(f"Python already has another module named {file.stem!r}. Rename {source}.")
    return file.stem
