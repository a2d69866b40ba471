"""One view of mappings, lists and configuration objects."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any

import torch

Location = tuple[str, ...]
"""The keys that lead to a value from the top of a configuration."""


def is_list(value: Any) -> bool:
    return (
        isinstance(value, Sequence) and not isinstance(value, str | bytes) and not hasattr(value, "_fields")
    )


def is_record(value: Any) -> bool:
    """Whether this is a mapping, or an object whose attributes are settings."""
    if isinstance(value, Mapping):
        return True
    if isinstance(value, str | Enum | torch.Tensor | ModuleType) or callable(value) or is_list(value):
        return False
    return any(hasattr(value, name) for name in ("__dict__", "__slots__"))


def keys_of(value: Any, wanted: Iterable[str] = ()) -> list[Any]:
    """The keys of a list or record. An object's class attributes and properties count if they are `wanted`."""
    if isinstance(value, Mapping):
        return list(value)
    if is_list(value):
        return list(range(len(value)))
    if not is_record(value):
        return []
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    names = [*fields, *getattr(value, "_fields", ()), *getattr(value, "__dict__", ()), *wanted]
    return [
        name
        for name in dict.fromkeys(names)
        if (name == "_target_" or not name.startswith("_")) and hasattr(value, name)
    ]


def entry(value: Any, key: Any) -> Any:
    if isinstance(value, Mapping):
        return value.get(key)
    return value[key] if is_list(value) else getattr(value, key)
