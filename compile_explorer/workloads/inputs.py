"""The arguments of one call to a model: reading, copying and describing them."""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Generator, Tensor, nn

from compile_explorer.errors import WorkloadError
from compile_explorer.structure.arguments import is_record, tensors_in
from compile_explorer.structure.pipelines import as_given
from compile_explorer.structure.wrappers import wrapped_model
from compile_explorer.torch_private.measuring.trials import with_shape_marks_of
from compile_explorer.torch_private.modules import without_compile_wrapper

_SHOWN = 4


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


def as_call(inputs: Any) -> Call:
    if isinstance(inputs, Call):
        return inputs
    if isinstance(inputs, Tensor):
        return Call((inputs,))
    if isinstance(inputs, tuple):
        return Call(tuple(inputs))
    if isinstance(inputs, Mapping):
        return Call(kwargs=dict(inputs))
    if isinstance(inputs, str):
        remedy = 'Tokenize text first: tokenizer(text, return_tensors="pt").'
    elif isinstance(inputs, list):
        remedy = "For several arguments use a tuple; for several batches use batches=[...]."
    else:
        remedy = "To pass it as the one argument, write (inputs,)."
    raise WorkloadError(
        "Inputs are a tensor, a tuple of positional arguments or a mapping of keywords, "
        f"not a {type(inputs).__name__}. {remedy}"
    )


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of `value` with each tensor changed once. It reaches into containers and KV caches, and keeps marks."""
    changed: dict[int, Tensor] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            if id(item) not in changed:
                changed[id(item)] = with_shape_marks_of(item, change(item))
            return changed[id(item)]
        if isinstance(item, Generator):  # Or each step would draw on from where the last one stopped.
            return Generator(item.device).set_state(item.get_state())
        if isinstance(item, Mapping):
            duplicate: Any = copy.copy(item) if hasattr(item, "__setitem__") else dict(item)
            for key, held in item.items():
                duplicate[key] = visit(held)
            return duplicate
        if isinstance(item, list | tuple):
            return getattr(type(item), "_make", type(item))([visit(held) for held in item])
        if is_record(item):
            duplicate = copy.copy(item)
            vars(duplicate).update({name: visit(held) for name, held in vars(item).items()})
            return duplicate
        return item

    return visit(value)


def fresh_copy(value: Any) -> Any:
    """A copy that a step may write to, free of autograd history and of the data set it was sliced from."""
    return map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), value)


def describe_inputs(inputs: Any) -> str:
    return _abridged(_shapes(inputs), ", ") or _abridged(_plain_values(inputs), ", ") or "no tensors"


def describe_batches(batches: Sequence[Any]) -> str:
    """The same for two lists of batches only if they have the same shapes, in any order."""
    if len(batches) == 1:
        return describe_inputs(batches[0])
    counts = sorted(Counter(map(describe_inputs, batches)).items())
    kinds = [f"{count} of {shapes}" for shapes, count in counts]
    return f"{len(batches)} batches: {_abridged(kinds, '; ')}"


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What this thread autocasts to on that kind of device, if it does."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def innermost(model: nn.Module) -> Any:
    """The model inside any compile, PEFT or data-parallel wrappers."""
    model = without_compile_wrapper(model)
    inside = wrapped_model(model)
    return as_given(model) if inside is None else innermost(inside)


def is_hugging_face(model: nn.Module) -> bool:
    model = innermost(model)
    return hasattr(model, "main_input_name") and hasattr(model, "config")


def _shapes(inputs: Any) -> list[str]:
    shown = (inputs.args, inputs.kwargs) if isinstance(inputs, Call) else (inputs,)
    return [
        f"{'' if name.startswith('[') else name} {str(t.dtype).removeprefix('torch.')}{list(t.shape)}".strip()
        for part in shown
        for name, t in tensors_in(part)
    ]


def _plain_values(inputs: Any) -> list[str]:
    """A pipeline's prompt and sizes."""
    if not isinstance(inputs, Call | Mapping):
        return []
    call = as_call(inputs)
    named = [
        *(("", value) for value in call.args),
        *((f"{key}=", value) for key, value in call.kwargs.items()),
    ]
    return [f"{name}{value!r:.40}" for name, value in named if _is_plain(value)]


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else isinstance(value, str | int | float)


def _abridged(parts: list[str], separator: str) -> str:
    """The digest tells two lists apart that differ only in what is left out."""
    if len(parts) <= _SHOWN:
        return separator.join(parts)
    digest = hashlib.blake2s(repr(parts).encode(), digest_size=4).hexdigest()
    return f"{separator.join(parts[:_SHOWN])} and {len(parts) - _SHOWN} more (#{digest})"
