"""What a model depends on, and its pickle lacks: hooks, patches, and the present data of classes and their modules.

A class travels by name, so a new process has it as it was imported. What has changed since is sent along.
"""

import pickle
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, is_dataclass
from enum import Enum
from pkgutil import resolve_name
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from compile_explorer.protocol.imported_code import home_of
from compile_explorer.protocol.patches import Patch, in_force
from compile_explorer.protocol.user_code import (
    attributes_named_in,
    functions_in,
    globals_used_by,
    is_users,
    is_users_module,
)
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
    data: dict[Place, Any]
    global_hooks: dict[str, Any]
    gradient_hooks: list[hook_tables.GradientHooks]
    patches: tuple[Patch, ...] = ()

    @classmethod
    def of(cls, workload: Workload, model: nn.Module, patches: tuple[Patch, ...] = ()) -> "Surroundings":
        data = {
            place: value
            for place, value, is_users_own in _attributes(workload, model, patches)
            if (_is_data(value) if is_users_own else isinstance(value, _SCALARS))
        }
        return cls(data, hook_tables.global_hooks(), gradient_hooks(workload), patches)

    def install(self) -> None:
        """Until `forget_surroundings`."""
        for (owner, name), value in self.data.items():
            holder = resolve_name(owner)
            if name not in vars(holder) or not _is_same(vars(holder)[name], value):
                _installed.enter_context(patch.object(holder, name, value, create=True))
        for patched in self.patches:
            _installed.enter_context(in_force(patched))
        _installed.enter_context(hook_tables.global_hooks_set_to(self.global_hooks))
        hook_tables.register_again(self.gradient_hooks)


def forget_surroundings() -> None:
    _installed.close()


def gradient_hooks(workload: Workload) -> list[hook_tables.GradientHooks]:
    model = None if isinstance(workload.model, str) else workload.skeleton
    modules = [part for part in (model, workload.loss) if isinstance(part, nn.Module)]
    return hook_tables.gradient_hooks(dict.fromkeys(p for module in modules for p in module.parameters()))


def _attributes(
    workload: Workload, model: nn.Module, patches: tuple[Patch, ...]
) -> Iterator[tuple[Place, Any, bool]]:
    """Each with its place, and whether that is in the user's own code. A class comes before its globals."""
    modules = [*model.modules(), *(workload.loss.modules() if isinstance(workload.loss, nn.Module) else ())]
    classes = dict.fromkeys(
        base for cls in dict.fromkeys(map(type, map(as_given, modules))) for base in cls.__mro__[:-1]
    )
    functions = [*functions_in(workload.step), *functions_in(workload.loss)]
    functions += [function for patched in patches for function in functions_in(patched.value)]
    for cls in classes:
        is_importable = _is_importable(cls)
        for name, value in list(vars(cls).items()):
            if name == "__call__" or not name.startswith("__"):
                if is_importable:
                    yield (f"{cls.__module__}:{cls.__qualname__}", name), value, is_users(cls)
                functions += functions_in(value) if is_users(cls) or name == "forward" else ()
    seen = set()
    for function in functions:  # It grows by the helpers that they call.
        if function in seen:
            continue
        seen.add(function)
        for home, name, value in _module_attributes_used_by(function):
            module = sys.modules.get(home)
            is_users_own = module is None or is_users_module(module)
            # A library's private flags, such as whether CUDA has started, belong to one process.
            if module and home != "__main__" and not name.startswith("__" if is_users_own else "_"):
                yield (f"{home}:", name), value, is_users_own
            functions += [
                f for f in functions_in(value) if f.__globals__ is function.__globals__ or is_users(f)
            ]


def _module_attributes_used_by(function: FunctionType) -> Iterator[tuple[str, str, Any]]:
    """Its globals, and what it reads from the user's modules, as in `config.SCALE`."""
    used = [(home_of(function), name, value) for name, value in globals_used_by(function).items()]
    attributes, modules = attributes_named_in(function.__code__), set()
    for home, name, value in used:
        yield home, name, value
        if isinstance(value, ModuleType) and is_users_module(value) and value not in modules:
            modules.add(value)
            used += [(value.__name__, held, vars(value)[held]) for held in attributes if held in vars(value)]


def _is_importable(cls: type) -> bool:
    """Any other travels by value, as it is now."""
    found: Any = None if cls.__module__ == "__main__" else sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is cls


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
