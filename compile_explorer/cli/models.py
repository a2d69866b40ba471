"""Turning the command line's words into a model and a workload."""

import sys
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from inspect import isroutine
from pathlib import Path
from typing import Annotated, Any

import typer
from torch import nn

from compile_explorer.cli import options as o
from compile_explorer.errors import ExplorerError, ModelError, WorkloadError
from compile_explorer.files import as_path
from compile_explorer.sessions.session import TIME_LIMIT_S
from compile_explorer.sessions.spare_worker import start_spare
from compile_explorer.structure.pipelines import Model, Pipeline, as_module
from compile_explorer.workloads.demo import demo_workload
from compile_explorer.workloads.named.libraries import missing_library
from compile_explorer.workloads.workload import Workload

DEMO = "demo"


@dataclass(frozen=True)
class TrialOptions:
    """What a trial runs, and where."""

    model: o.Model
    kind: Annotated[o.StepKind | None, typer.Option(help="What one step does. The default is forward.")] = (
        None
    )
    dtype: Annotated[str | None, typer.Option(help="For a model given by name, such as bfloat16.")] = None
    device: Annotated[str | None, typer.Option(help="For a model given by name, such as cuda:1.")] = None
    autocast: Annotated[str | None, typer.Option(help="The dtype to autocast to.")] = None
    batch_size: Annotated[int | None, typer.Option(min=1, help="For made-up inputs. The default is 1.")] = (
        None
    )
    sequence_length: Annotated[
        int | None, typer.Option(min=1, help="Tokens of made-up inputs. The default is 32.")
    ] = None
    layers: Annotated[
        int | None,
        typer.Option(min=1, help="For a model given by name: only this many layers, with random weights."),
    ] = None
    time_limit_s: Annotated[float, typer.Option(min=0, help="How long one compile or step may take.")] = (
        TIME_LIMIT_S
    )
    in_process: Annotated[bool, typer.Option("--in-process", help="Use no worker process.")] = False

    @property
    def where(self) -> dict[str, Any]:
        """The keywords that every trial takes."""
        return {"in_process": self.in_process, "time_limit_s": self.time_limit_s}

    def workload(self, runs_here: bool = True) -> Workload:
        """The worker starts meanwhile, if this machine will need one."""
        if runs_here and not self.in_process and ":" not in self.model:
            start_spare()
        names = ("dtype", "device", "autocast", "batch_size", "sequence_length", "layers")
        options = {"kind": self.kind and self.kind.value} | {name: getattr(self, name) for name in names}
        return _load_workload(
            self.model, {name: value for name, value in options.items() if value is not None}
        )


def load_structure(model: str) -> nn.Module:
    """No weights are read for a name, and no inputs are needed."""
    built = _build(model)
    if isinstance(built, str):
        return Workload(built).skeleton
    return built.skeleton if isinstance(built, Workload) else as_module(built[0])


def _load_workload(model: str, given: dict[str, Any]) -> Workload:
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
    file = as_path(source)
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
