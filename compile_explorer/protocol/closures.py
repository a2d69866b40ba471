"""What a workload's functions reach through closures and globals, and copies of them that reach other objects."""

import gc
import logging
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import BuiltinMethodType, CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ReferenceType

import numpy
import torch
from torch import Tensor, nn

from compile_explorer.protocol.user_code import enclosed_by, functions_in, globals_used_by, is_users, names_in

_DEEPEST = 8
_CONTAINERS = (list, dict, set, deque, bytearray, numpy.ndarray)
_OPAQUE = (type, ModuleType, FrameType, logging.Logger, Enum)


def is_mutable(value: object) -> bool:
    """Whether it is data that a step could write to."""
    kind = type(value)
    if issubclass(kind, (*_CONTAINERS, torch.Generator)):
        return True
    if issubclass(kind, (*_OPAQUE, FunctionType, MethodType, partial, tuple)) or kind.__module__ == "typing":
        return False
    is_frozen = is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    is_library_function = callable(value) and not issubclass(kind, nn.Module) and not is_users(kind)
    return bool(kind.__dictoffset__) and not is_frozen and not is_library_function


def variables_of(function: FunctionType) -> dict[str, Any]:
    """A library's globals are its own affair."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    used = globals_used_by(function) if is_users(function) else {}
    return used | enclosed_by(function) | defaults | (function.__kwdefaults__ or {})


def belongs_in_copy(value: object, copied: Container[int], of_user: bool) -> bool:
    """Whether it leads to something in `copied`, or for the user's variables to any module or optimizer."""
    if of_user and issubclass(type(value), Tensor | torch.Generator):
        return True
    level, seen = [value], {id(value)}
    for _ in range(_DEEPEST):
        for held in level:
            if id(held) in copied or (of_user and issubclass(type(held), nn.Module | torch.optim.Optimizer)):
                return True
        level = list({id(p): p for held in level for p in _parts(held) if id(p) not in seen}.values())
        seen.update(map(id, level))
    return False


def left_open(code: object, replaced: Container[str] = (), seen: set[int] | None = None) -> Iterator[str]:
    """The names of the user's variables that a function, or a class's methods, could still change."""
    seen = set() if seen is None else seen
    if id(code) in seen or not isinstance(code, FunctionType | type) or not is_users(code):
        return
    seen.add(id(code))
    if isinstance(code, type):
        for base in filter(is_users, code.__mro__):
            for name, value in list(vars(base).items()):
                if not name.startswith("_") and isinstance(value, (*_CONTAINERS, Tensor)):
                    yield f"{base.__name__}.{name}"
                for method in functions_in(value) if name == "__call__" or not name.startswith("__") else ():
                    yield from left_open(method, seen=seen)
        return
    assigned = [name for name in names_in(code.__code__, "STORE_DEREF") if name in code.__code__.co_freevars]
    yield from (
        name for name in (*assigned, *names_in(code.__code__, "STORE_GLOBAL")) if name not in replaced
    )
    for name, value in variables_of(code).items():
        if name in replaced:
            continue
        if is_mutable(value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else value):
            yield name
        elif isinstance(value, FunctionType):
            yield from left_open(value, seen=seen)


def new_function(original: FunctionType, own_globals: dict[str, Any], *cells: CellType) -> FunctionType:
    function = FunctionType(original.__code__, own_globals, original.__name__, None, cells)
    function.__qualname__, function.__module__ = original.__qualname__, original.__module__
    return function


def fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    replaced_globals, function.__defaults__, function.__kwdefaults__, attributes = state
    function.__globals__.update(replaced_globals)
    vars(function).update(attributes)


def fill_cell(cell: CellType, state: tuple[Any]) -> None:
    [cell.cell_contents] = state


def _parts(value: object) -> list[Any]:
    kind = type(value)
    if isinstance(value, FunctionType):
        return list(variables_of(value).values())
    if kind is ReferenceType:
        return [value()]  # type: ignore[operator]
    if issubclass(kind, (*_OPAQUE, Tensor)):
        return []
    return [part for part in gc.get_referents(value) if gc.is_tracked(part) or is_mutable(part)]
