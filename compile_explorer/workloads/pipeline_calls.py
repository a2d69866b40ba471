"""Calling a pipeline as a step: its inputs, and its outputs as tensors."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy
import torch
from torch import Tensor

from compile_explorer.errors import WorkloadError

PROMPT = "a photo of a cat"
DENOISING_STEPS = 4
PIXELS = " (8-bit image)"
"""Ends the name of an output that was rounded to whole levels."""


def is_diffusers(holder: object) -> bool:
    return isinstance(
        holder, getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", ())
    )


def made_up_call(pipe: Any, rows: int | None, sequence_length: int | None) -> dict[str, Any]:
    """For a diffusers pipeline that starts from a prompt, a class or nothing."""
    rows = rows or 1
    offered = {
        "prompt": [PROMPT] * rows,
        "class_labels": [0] * rows,
        "batch_size": rows,
        "num_inference_steps": DENOISING_STEPS,
        "output_type": "np",
    }
    taken = inspect.signature(pipe.__call__).parameters
    if sequence_length and "max_sequence_length" not in taken:
        raise WorkloadError(
            f"{type(pipe).__name__} pads each prompt to one length. Leave sequence_length out."
        )
    offered |= {"max_sequence_length": sequence_length} if sequence_length else {}
    return {name: value for name, value in offered.items() if name in taken}


def without_progress_bar(holder: object) -> AbstractContextManager[Any]:
    """It would be drawn, and timed, in each of hundreds of steps."""
    if not is_diffusers(holder):
        return nullcontext()
    return patch.dict(vars(holder), _progress_bar_config={"disable": True})


def arrays_in(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """The NumPy arrays and Pillow images that pipelines give in place of tensors."""
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        value = numpy.asarray(value)
    if isinstance(value, numpy.ndarray) and value.dtype == numpy.uint8:
        yield name + PIXELS, torch.from_numpy(value.astype(numpy.float32))
    elif isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        yield name, torch.from_numpy(numpy.array(value))
    elif isinstance(value, list | tuple):
        for index, held in enumerate(value):
            yield from arrays_in(held, f"{name}[{index}]")
    elif isinstance(value, Mapping):
        for key, held in value.items():
            yield from arrays_in(held, f"{name}.{key}")
