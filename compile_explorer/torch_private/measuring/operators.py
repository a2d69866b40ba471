"""Custom operators, which live in the dispatcher of the process that registered them."""

from collections.abc import Iterator, Set
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef

_FUNCTIONS = ("_abstract_fn", "_setup_context_fn", "_backward_fn", "_vmap_fn")


def registered_operators() -> set[str]:
    """Each as `namespace::name`."""
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def operators_named(names: Set[str]) -> list[str]:
    """Those that code with these attribute names could call through `torch.ops`."""
    return sorted(name for name in registered_operators() if names >= set(name.split("::")))


def definition_of(operator: str) -> CustomOpDef | None:
    """None unless `torch.library.custom_op` made it."""
    return OPDEFS.get(operator)


def is_definition(value: object) -> bool:
    return type(value) is CustomOpDef


def name_of(definition: CustomOpDef) -> str:
    return definition._qualname


def function_slots(definition: CustomOpDef) -> Iterator[tuple[Any, str]]:
    """Each object and attribute from which the operator reads one of its functions as it runs."""
    yield from ((definition, name) for name in _FUNCTIONS if getattr(definition, name, None))
    for kernel in definition._backend_fns.values():
        wrapper = getattr(kernel, "__wrapped__", kernel)
        cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
        yield cells["fn"], "cell_contents"
