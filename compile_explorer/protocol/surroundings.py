"""What a model depends on, and its pickle lacks: hooks, and the present state of classes and their modules.

A class travels by name, so a new process has it as it was imported. Data that has changed since is sent along.
Code that has changed cannot be, and is only detected.
"""

import hashlib
import inspect
import pickle
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, is_dataclass
from enum import Enum
from pkgutil import resolve_name
from types import CodeType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from compile_explorer.protocol.user_code import functions_in, globals_used_by, is_users
from compile_explorer.structure.pipelines import as_given
from compile_explorer.torch_private.measuring import hook_tables
from compile_explorer.workloads.workload import Workload

Place = tuple[str, str]
"""A class or module as `resolve_name` takes it, and the name of its attribute."""

_SCALARS = (bool, int, float, str, type(None), torch.dtype, torch.device, Enum)
_TORCH_STATE = (Tensor, nn.Module, torch.optim.Optimizer)
_DEEPEST_DATA = 8
_installed = ExitStack()


@dataclass(frozen=True)
class Surroundings:
    digests: dict[Place, str]
    data: dict[Place, Any]
    global_hooks: dict[str, Any]
    gradient_hooks: list[hook_tables.GradientHooks]

    @classmethod
    def of(cls, workload: Workload, model: nn.Module) -> "Surroundings":
        digests, data = {}, {}
        for place, value, is_users_own in _attributes(workload, model):
            if _is_code(value):
                digests[place] = _digest(value)
            elif _is_data(value) if is_users_own else isinstance(value, _SCALARS):
                data[place] = value
        return cls(digests, data, hook_tables.global_hooks(), gradient_hooks(workload))

    def first_patch(self) -> str | None:
        """The name of some code that is another in this process."""
        for (owner, name), digest in self.digests.items():
            holder = resolve_name(owner)
            own = vars(holder).get(name)
            # Libraries fill globals lazily, and add methods to nn.Module that no model calls.
            may_lack = not isinstance(holder, type) or holder is nn.Module
            if _digest(own) != digest and not (own is None and may_lack):
                return f"{owner.replace(':', '.').rstrip('.')}.{name}"
        return None

    def install(self) -> None:
        """Until `forget_surroundings`."""
        for (owner, name), value in self.data.items():
            holder = resolve_name(owner)
            if name not in vars(holder) or not _is_same(vars(holder)[name], value):
                _installed.enter_context(patch.object(holder, name, value, create=True))
        _installed.enter_context(hook_tables.global_hooks_set_to(self.global_hooks))
        hook_tables.register_again(self.gradient_hooks)


def forget_surroundings() -> None:
    _installed.close()


def gradient_hooks(workload: Workload) -> list[hook_tables.GradientHooks]:
    model = None if isinstance(workload.model, str) else workload.skeleton
    modules = [part for part in (model, workload.loss) if isinstance(part, nn.Module)]
    return hook_tables.gradient_hooks(dict.fromkeys(p for module in modules for p in module.parameters()))


def _attributes(workload: Workload, model: nn.Module) -> Iterator[tuple[Place, Any, bool]]:
    """Each with its place, and whether that is in the user's own code. A class comes before its globals."""
    modules = [*model.modules(), *(workload.loss.modules() if isinstance(workload.loss, nn.Module) else ())]
    classes = dict.fromkeys(
        base for cls in dict.fromkeys(map(type, map(as_given, modules))) for base in cls.__mro__[:-1]
    )
    functions = [*functions_in(workload.step), *functions_in(workload.loss)]
    for cls in filter(_is_importable, classes):
        for name, value in list(vars(cls).items()):
            if name == "__call__" or not name.startswith("__"):
                yield (f"{cls.__module__}:{cls.__qualname__}", name), value, is_users(cls)
                functions += functions_in(value) if is_users(cls) or name == "forward" else ()
    seen = set()
    for function in functions:  # It grows by the helpers that they call.
        home = function.__globals__.get("__name__", "__main__")
        if function in seen or home == "__main__" or home not in sys.modules:
            continue
        seen.add(function)
        for name, value in globals_used_by(function).items():
            if not name.startswith("__") and (is_users(function) or _is_code(value)):
                yield (f"{home}:", name), value, is_users(function)
                functions += [
                    f for f in functions_in(value) if f.__globals__ is function.__globals__ or is_users(f)
                ]
    for name, value in vars(nn.functional).items():
        if callable(value) and not name.startswith("_"):
            yield ("torch.nn.functional:", name), value, False


def _is_importable(cls: type) -> bool:
    """Any other travels by value, as it is now."""
    found: Any = None if cls.__module__ == "__main__" else sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is cls


def _is_code(value: object) -> bool:
    is_callable = callable(value) or isinstance(value, classmethod | property)
    return is_callable and not isinstance(value, _TORCH_STATE)


def _is_data(value: object, depth: int = 0) -> bool:
    if isinstance(value, (*_SCALARS, *_TORCH_STATE)):
        return True
    if isinstance(value, SimpleNamespace | Namespace) or is_dataclass(value):
        value = getattr(value, "__dict__", None)
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    is_collection = isinstance(parts, list | tuple | set | frozenset) and depth < _DEEPEST_DATA
    return is_collection and all(_is_data(part, depth + 1) for part in parts)  # type: ignore[attr-defined]


def _is_same(own: object, sent: object) -> bool:
    """An equal value stays, since other modules may hold that very object."""
    try:
        return not isinstance(sent, _TORCH_STATE) and pickle.dumps(own) == pickle.dumps(sent)
    except (pickle.PicklingError, TypeError, AttributeError):
        return False


def _digest(value: object) -> str:
    """The same in every process."""
    parts: list[Any] = [_outline(function.__code__) for function in functions_in(value)]
    named = value if isinstance(value, type) or inspect.isbuiltin(value) else type(value)
    return hashlib.blake2s(repr(parts or named.__qualname__).encode()).hexdigest()


def _outline(code: CodeType) -> tuple[Any, ...]:
    literals = [value for value in code.co_consts if isinstance(value, int | float | str)]
    nested = [_outline(value) for value in code.co_consts if isinstance(value, CodeType)]
    return code.co_code, code.co_names, literals, nested
