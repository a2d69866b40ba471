"""The arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from compile_explorer.plans.presets import PRESETS

PLAN_HELP = f"{', '.join(PRESETS)}, a plan file (.json), a recipe, @own for what the model has compiled, or a selector."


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
Kind = Annotated[StepKind | None, typer.Option(help="What one step does. The default is forward.")]
Dtype = Annotated[str | None, typer.Option(help="For a model given by name, such as bfloat16.")]
Device = Annotated[str | None, typer.Option(help="For a model given by name, such as cuda:1.")]
Autocast = Annotated[str | None, typer.Option(help="The dtype to autocast to.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="For made-up inputs. The default is 1.")]
SequenceLength = Annotated[
    int | None, typer.Option(min=1, help="Tokens of made-up inputs. The default is 32.")
]
Layers = Annotated[
    int | None,
    typer.Option(min=1, help="For a model given by name: only this many layers, with random weights."),
]
Rtol = Annotated[
    float | None, typer.Option(min=0, help="The relative difference from eager that always passes.")
]
OnePlan = Annotated[str, typer.Option(help=PLAN_HELP)]
Backend = Annotated[str | None, typer.Option(help="As in Plan.compile. The default is auto.")]
Mode = Annotated[str | None, typer.Option(help="As in torch.compile.")]
Dynamic = Annotated[
    bool | None,
    typer.Option(
        "--dynamic/--no-dynamic",
        help="As in torch.compile. By default a size is dynamic once it has changed.",
    ),
]
Dimensions = Annotated[
    list[str] | None,
    typer.Option(
        "--dynamic-dims",
        metavar="ARGUMENT=0,1",
        help="Make these dimensions of an argument dynamic from the first compile. Repeat it.",
    ),
]
Fullgraph = Annotated[bool, typer.Option("--fullgraph", help="Treat a graph break as a failure.")]
Sampling = Annotated[
    float, typer.Option(min=0, help="The time for timing a plan's steps; a slow model may take 6 times that.")
]
WarmCompile = Annotated[bool, typer.Option(help="Also compile a second time, from the disk cache.")]
TimeLimit = Annotated[float, typer.Option(min=0, help="How long one compile or step may take.")]
InProcess = Annotated[bool, typer.Option("--in-process", help="Use no worker process.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use each device of this Ray cluster.")]
Baseline = Annotated[Path | None, typer.Option(help="Exit 3 only for what is worse than in this file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace any file, not only an earlier one of the same kind.")
]
