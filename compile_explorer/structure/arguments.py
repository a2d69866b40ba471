"""The arguments of a `forward`: their names, and the tensors in them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor, nn

_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # Built-in and scripted functions tell none.
        return _ANYTHING


def argument_names(signature: inspect.Signature) -> list[str] | None:
    """None where it names nothing, as in `forward(*args, **kwargs)`, so that any keyword may arrive."""
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if inspect.Parameter.VAR_KEYWORD in kinds and kinds <= {p.kind for p in _ANYTHING.parameters.values()}:
        return None
    return [
        name
        for name, parameter in signature.parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]


def by_name(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Unlike `Signature.bind`, it leaves a wrong call for the function itself to refuse."""
    named = {}
    for place, (name, parameter) in enumerate(signature.parameters.items()):
        if place < len(args) and parameter.kind <= parameter.VAR_POSITIONAL:
            named[name] = args[place:] if parameter.kind is parameter.VAR_POSITIONAL else args[place]
    return named | dict(kwargs)


def tensors_in(value: Any, name: str = "", around: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in containers, dataclasses and KV caches, named by the way to it."""
    if isinstance(value, Tensor):
        yield name, value
    elif id(value) in around:
        return
    elif isinstance(value, list | tuple):
        for index, held in enumerate(value):
            yield from tensors_in(held, f"{name}[{index}]", (*around, id(value)))
    elif isinstance(value, Mapping) or is_record(value):
        for key, held in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from tensors_in(held, f"{name}.{key}" if name else str(key), (*around, id(value)))


def is_record(value: Any) -> bool:
    if isinstance(value, type | nn.Module) or not hasattr(value, "__dict__"):
        return False
    classes = type(value).__mro__
    return is_dataclass(value) or any(cls.__module__ == "transformers.cache_utils" for cls in classes)
