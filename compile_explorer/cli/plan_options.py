"""Turning the command line's words into plans."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from compile_explorer.cli import options as o
from compile_explorer.cli.models import TrialOptions
from compile_explorer.errors import PlanError, RecipeError
from compile_explorer.formats.parsing import read_json
from compile_explorer.formats.validation import unquoted_boolean
from compile_explorer.plans.plan import Plan, named_plan
from compile_explorer.plans.presets import PRESETS
from compile_explorer.plans.settings import Settings
from compile_explorer.recipes import loading
from compile_explorer.recipes.detection import is_own_file, system_of
from compile_explorer.workloads.workload import Workload

OWN = "@own"
"""In place of a plan: what the model has compiled already."""
PLAN_HELP = f"{', '.join(PRESETS)}, a plan file (.json), a recipe, @own for what the model has compiled, or a selector."


@dataclass(frozen=True)
class TracingOptions:
    dynamic: Annotated[
        bool | None,
        typer.Option(
            "--dynamic/--no-dynamic",
            help="As in torch.compile. By default a size is dynamic once it has changed.",
        ),
    ] = None
    dimensions: Annotated[
        list[str] | None,
        typer.Option(
            "--dynamic-dims",
            metavar="ARGUMENT=0,1",
            help="Make these dimensions of an argument dynamic from the first compile. Repeat it.",
        ),
    ] = None
    fullgraph: Annotated[bool, typer.Option("--fullgraph", help="Treat a graph break as a failure.")] = False
    dynamo: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=VALUE]", help="A setting of Dynamo's, as a remedy names it. Repeat it."),
    ] = None
    freeze_weights: Annotated[
        bool, typer.Option("--freeze-weights", help="For inference: run on a packed copy of the weights.")
    ] = False

    def settings(self, backend: str | None = None, mode: str | None = None) -> dict[str, Any]:
        """The keywords of `Plan.compile` that were given."""
        if self.dimensions and self.dynamic is not None:
            raise PlanError("Give either --dynamic-dims, or --dynamic or --no-dynamic.")
        dynamic = _read_dimensions(self.dimensions) if self.dimensions else self.dynamic
        settings: dict[str, Any] = {
            "backend": backend,
            "mode": mode,
            "dynamic": dynamic,
            "fullgraph": self.fullgraph or None,
            "freeze_weights": self.freeze_weights or None,
        }
        given = (setting.partition("=") for setting in self.dynamo or ())
        settings["dynamo"] = {
            name: unquoted_boolean(value) if sign else True for name, sign, value in given
        } or None
        return {name: value for name, value in settings.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class OnePlanOptions:
    plan: Annotated[str, typer.Option(help=PLAN_HELP)] = "regional"
    backend: o.Backend = None
    mode: o.Mode = None
    tracing: TracingOptions

    def load(self, trial: TrialOptions, runs_here: bool = True) -> tuple[Workload, Plan]:
        """A bad plan is refused before the model is built."""
        plan = load_plan(self.plan, self.tracing.settings(self.backend, self.mode))
        workload = trial.workload(runs_here)
        return workload, own_plan(workload) if self.plan == OWN else plan


def load_plan(word: str, settings: dict[str, Any]) -> Plan:
    """A preset's name, a plan file, a recipe, or else a selector. `OWN` is eager until `own_plan` has the model."""
    if not _has_own_settings(word):
        if word in PRESETS:
            return named_plan(word, Settings.of(**settings))
        return Plan().compile(word, **settings)
    if settings:
        raise PlanError(
            f"--plan {word} has its own settings, so leave out --backend and --mode, --dynamic and the like."
        )
    return Plan() if word in ("eager", OWN) else _plan_in_file(word)


def load_plans(words: list[str], backends: list[str], settings: dict[str, Any]) -> dict[str, Plan]:
    """--backend and the other settings are for the plans that have none of their own."""
    plans = {}
    for word in words:
        if _has_own_settings(word) and not all(map(_has_own_settings, words)):
            plans[word] = load_plan(word, {})
        elif backends:
            plans |= {f"{word} {name}": load_plan(word, {"backend": name} | settings) for name in backends}
        else:
            plans[word] = load_plan(word, settings)
    return plans


def own_plan(workload: Workload) -> Plan:
    if (plan := Plan.from_model(workload.skeleton)) == Plan():
        raise PlanError(
            f"--plan {OWN} finds nothing compiled in {workload.name}. Compile it in the function that builds it."
        )
    return plan


def _has_own_settings(word: str) -> bool:
    return word in ("eager", OWN) or word.lower().endswith((".json", ".yaml", ".yml", ".toml"))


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


def _read_dimensions(options: list[str]) -> dict[str, list[int]]:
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
