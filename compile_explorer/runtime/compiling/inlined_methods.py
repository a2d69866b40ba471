"""The methods that Dynamo traces into a graph without a guard, so that it would miss a patch on their class."""

import sys
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from compile_explorer.structure.wrappers import declared_class

Method = tuple[type, str, FunctionType, CodeType]


def inlined_methods(region: Any, frame_locals: dict[str, Any], traced: Collection[CodeType]) -> list[Method]:
    """Of a region's modules and its KV cache. Attributes other than plain functions are read under guards."""
    classes = set(map(declared_class, region.modules())) if isinstance(region, nn.Module) else set()
    classes |= set(map(type, cache_parts(frame_locals)))
    methods = []
    for cls in classes:
        attributes = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
        for name, value in attributes.items():
            if not isinstance(value, FunctionType):
                continue
            if name == "forward" or (value.__code__ in traced and value is not vars(nn.Module).get(name)):
                methods.append((cls, name, value, value.__code__))
    return methods


def arguments(value: Any, depth: int = 4) -> Iterator[Any]:
    """The values in a frame's locals, also those in `*args`, `**kwargs` and plain containers."""
    if depth and type(value) in (dict, list, tuple):
        for item in value.values() if type(value) is dict else value:
            yield from arguments(item, depth - 1)
    else:
        yield value


def cache_parts(holder: Any) -> Iterator[Any]:
    """The Hugging Face caches among some arguments, and their layers."""
    if utilities := sys.modules.get("transformers.cache_utils"):
        for cache in arguments(holder):
            if issubclass(type(cache), utilities.Cache):
                yield cache
                yield from vars(cache).get("layers") or ()
                yield from cache_parts([part for part in vars(cache).values() if part is not cache])
