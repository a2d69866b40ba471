"""The options that several commands share, and groups of them that a command takes as one argument."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import StrEnum
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

T = TypeVar("T")


class StepKind(StrEnum):
    forward = "forward"
    train = "train"
    generate = "generate"


Model = Annotated[
    str,
    typer.Argument(
        help="A Hugging Face model's or pipeline's name or folder, module:function, file.py:function, or demo.",
        show_default=False,
    ),
]
Rtol = Annotated[
    float | None, typer.Option(min=0, help="The relative difference from eager that always passes.")
]
Backend = Annotated[str | None, typer.Option(help="As in Plan.compile. The default is auto.")]
Mode = Annotated[str | None, typer.Option(help="As in torch.compile.")]
Sampling = Annotated[
    float, typer.Option(min=0, help="The time for timing a plan's steps; a slow model may take 6 times that.")
]
WarmCompile = Annotated[bool, typer.Option(help="Also compile a second time, from the disk cache.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use each device of this Ray cluster.")]
Baseline = Annotated[Path | None, typer.Option(help="Exit 3 only for what is worse than in this file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace any file, not only an earlier one of the same kind.")
]


def with_groups(command: Callable[..., T]) -> Callable[..., T]:
    """Typer makes one option of each parameter. With this, a dataclass stands for the options that are its fields."""

    @wraps(command)
    def flat(**given: Any) -> T:
        return _called(command, given)

    arguments_first = sorted(_options(command), key=lambda option: option.default is not Parameter.empty)
    flat.__signature__ = Signature(arguments_first)  # type: ignore[attr-defined]
    return flat


def _options(owner: Callable[..., Any]) -> Iterator[Parameter]:
    for parameter in signature(owner).parameters.values():
        if _is_group(parameter):
            yield from _options(parameter.annotation)
        else:
            yield parameter.replace(kind=Parameter.KEYWORD_ONLY)


def _called(owner: Callable[..., T], given: Mapping[str, Any]) -> T:
    arguments = {
        name: _called(parameter.annotation, given) if _is_group(parameter) else given[name]
        for name, parameter in signature(owner).parameters.items()
    }
    return owner(**arguments)


def _is_group(parameter: Parameter) -> bool:
    return is_dataclass(parameter.annotation)
