"""What a model depends on, and its pickle lacks: hooks, patches, and the present data of classes and their modules.

A class is pickled by name, so a new process has it as it was imported. What has changed since is sent along.
"""

import linecache
import pickle
import sys
import threading
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import cached_property
from pathlib import PurePath
from pkgutil import resolve_name
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from compile_explorer.protocol.cached_functions import cached_calls, caches_users_code, is_cached_function
from compile_explorer.protocol.closures import attributes_of_class
from compile_explorer.protocol.imported_code import OURS, module_of, package_of
from compile_explorer.protocol.patches import Patch, in_force
from compile_explorer.protocol.reach import TORCH_STATE, ids_of_library_globals, imported_by, is_never_copied
from compile_explorer.protocol.user_code import (
    attributes_named_in,
    computes_global_names,
    enclosed_by,
    functions_in,
    globals_read_by_computed_name,
    globals_used_by,
    is_users,
    is_users_module,
)
from compile_explorer.structure.pipelines import as_given
from compile_explorer.torch_private.measuring import hook_tables, operators
from compile_explorer.workloads.workload import Workload

Place = tuple[str, str]
"""A class or module as `resolve_name` takes it, and the name of its attribute."""
CodeInPickle = Callable[[Any, str], list[Any]]
"""The code that a value's pickle holds. If there can be none, it raises an error with the given name."""

_SCALARS = (bool, int, float, str, type(None), torch.dtype, torch.device, Enum)
_CODE = (FunctionType, BuiltinFunctionType, type, ModuleType)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_DEEPEST_DATA = 8
_installed = ExitStack()


@dataclass(frozen=True)
class Surroundings:
    data: dict[Place, Any]
    global_hooks: dict[str, Any]
    gradient_hooks: list[hook_tables.GradientHooks]
    patches: tuple[Patch, ...] = ()
    operators: tuple[str, ...] = ()
    """Those that the user's code calls through `torch.ops`."""
    modules: tuple[ModuleType, ...] = ()
    """Those that register them. Unpickling imports these."""

    @classmethod
    def of(
        cls, workload: Workload, model: nn.Module, code_in: CodeInPickle, patches: tuple[Patch, ...] = ()
    ) -> "Surroundings":
        hooks = hook_tables.global_hooks(), gradient_hooks(workload)
        search = _Search(code_in)
        modules = [
            *model.modules(),
            *(workload.loss.modules() if isinstance(workload.loss, nn.Module) else ()),
        ]
        for kind in dict.fromkeys(map(type, map(as_given, modules))):
            search.add_class(kind, is_models=True)
        for root in (workload.step, workload.loss, *(patched.value for patched in patches)):
            for function in functions_in(root):
                search.add_function(function)
        search.add_pickled((workload, hooks), "The workload")
        for patched in patches:
            search.add_pickled(patched.value, f"The patch to {patched}")
        named = search.finish()
        return cls(search.data, *hooks, patches, tuple(named), _modules_that_register(named))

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


def is_cache_to_send(value: Any) -> bool:
    """Whether it is a cached function that a new process cannot import, or whose results may have changed."""
    if not (is_cached_function(value) and caches_users_code(value)):
        return False
    return not _is_importable(value) or not all(
        isinstance(result, _SCALARS + _CODE) for _, _, result in cached_calls(value)
    )


class _Search:
    """Follows the user's code from a workload, and collects the values in the classes and modules that it reads."""

    def __init__(self, code_in: CodeInPickle) -> None:
        self.data: dict[Place, Any] = {}
        self._code_in = code_in
        self._seen: dict[int, Any] = {}
        self._functions: list[FunctionType] = []
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()
        self._places: set[Place] = set()

    def add_class(self, kind: type, is_models: bool = False) -> None:
        for cls in kind.__mro__[:-1]:
            is_own = is_users(cls)
            if not (is_own or is_models) or not self._is_new(cls):
                continue
            owner = f"{cls.__module__}:{cls.__qualname__}" if _is_importable(cls) else ""
            for name, value in attributes_of_class(cls).items():
                # What `__init__` has read is in the instance already.
                if name != "__init__" and (is_own or name == "forward"):
                    for function in functions_in(value.func if type(value) is cached_property else value):
                        self.add_function(function)
                if owner and not name.startswith("__") and not issubclass(cls, Enum):
                    self._add_place((owner, name), value, is_own)
            for name, member in cls.__members__.items() if owner and issubclass(cls, Enum) else ():
                for attribute, value in vars(member).items():
                    if not attribute.endswith("_"):
                        self._add_place((f"{owner}.{name}", attribute), value, is_own)

    def add_function(self, function: FunctionType) -> None:
        if self._is_new(function):
            self._functions.append(function)

    def add_pickled(self, value: Any, name: str) -> None:
        for code in self._code_in(value, name):
            self._add_code(code)
            self._add_all_variables(code)  # As in `getattr(self.settings, name)`.

    def finish(self) -> list[str]:
        """Gives the operators that the code names."""
        while True:
            known = len(self._seen), len(self._places)
            while self._functions:
                self._read(self._functions.pop())
            for module in list(self._modules):  # As in `config.SCALE`.
                for name in sorted(self._names & vars(module).keys()):
                    self._add_global(module.__name__, name, vars(module)[name])
            named = operators.operators_named(self._names) if "ops" in self._names else []
            for definition in filter(None, map(operators.definition_of, named)):
                self._add_code(definition)
            if known == (len(self._seen), len(self._places)):
                return named

    @cached_property
    def _libraries_own(self) -> set[int]:
        return ids_of_library_globals()

    def _is_new(self, code: Any) -> bool:
        is_new, self._seen[id(code)] = id(code) not in self._seen, code
        return is_new

    def _read(self, function: FunctionType) -> None:
        if is_users(function):
            self._names.update(attributes_named_in(function.__code__))
            for held in (*imported_by(function), *enclosed_by(function).values()):
                self._add_code(held)
            for held in map(function.__globals__.get, globals_read_by_computed_name(function.__code__)):
                self._add_all_variables(held)
            if computes_global_names(function.__code__):
                self._add_all_variables(sys.modules.get(module_of(function)))
        for name, value in globals_used_by(function).items():
            self._add_global(module_of(function), name, value)
            self._names.update(["ops"] if value is torch.ops else [])
            for helper in functions_in(value):
                if helper.__globals__ is function.__globals__:
                    self.add_function(helper)
            if isinstance(value, type) and is_users(value):  # The step may make an instance.
                for constructor in functions_in(value.__init__):  # type: ignore[misc]
                    self._add_code(constructor)

    def _add_all_variables(self, module: Any) -> None:
        if isinstance(module, ModuleType) and is_users_module(module) and module_of(module) != "__main__":
            self._add_code(module)
            self._names.update(vars(module))

    def _add_global(self, home: str, name: str, value: Any) -> None:
        module = sys.modules.get(home)
        is_own = module is None or is_users_module(module)
        # A library's private flags, such as whether CUDA has started, belong to one process.
        if module and home != "__main__" and not name.startswith("__" if is_own else "_"):
            self._add_place((f"{home}:", name), value, is_own)
        else:
            self._add_code(value)

    def _add_place(self, place: Place, value: Any, is_users_own: bool) -> None:
        if place in self._places:
            return
        self._places.add(place)
        self._add_code(value)
        if isinstance(value, _SCALARS):
            self.data[place] = value
        elif is_users_own and (_is_data(value) or self._may_have_changed(value)):
            self.data[place] = value
            self.add_pickled(value, f"{place[0].replace(':', '.').rstrip('.')}.{place[1]}")

    def _add_code(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, type):
            self.add_class(value)
        elif issubclass(kind, ModuleType):
            is_ours = package_of(module_of(value)).startswith(OURS)
            if is_users_module(value) and not is_ours and self._is_new(value):
                self._modules.append(value)
        elif operators.is_definition(value):
            for slot in operators.function_slots(value):
                self._add_code(getattr(*slot))
        else:
            for function in functions_in(value.__wrapped__ if is_cached_function(value) else value):
                if is_users(function):
                    self.add_function(function)

    def _may_have_changed(self, value: Any) -> bool:
        """Code is compared with the worker's, and a lock or a logger holds no value."""
        kind: Any = type(value)
        if is_cached_function(value):
            return is_cache_to_send(value)
        if issubclass(kind, PurePath | range | slice):
            return True
        if issubclass(kind, _CODE + _LOCKS) or hasattr(kind, "__get__") or is_never_copied(kind):
            return False
        return is_users(kind) or id(value) not in self._libraries_own


def _modules_that_register(names: list[str]) -> tuple[ModuleType, ...]:
    """The worker checks that each operator is there afterwards."""
    homes = set()
    for name in names:
        namespace = name.partition("::")[0]
        if definition := operators.definition_of(name):
            homes |= {module_of(getattr(*slot)) for slot in operators.function_slots(definition)}
        if namespace not in ("aten", "prims"):
            homes |= {home for home, module in list(sys.modules.items()) if _registers(module, namespace)}
    return tuple(sys.modules[home] for home in sorted(homes & sys.modules.keys() - {"__main__"}))


def _registers(module: object, namespace: str) -> bool:
    if not isinstance(module, ModuleType):
        return False
    if not is_users_module(module):
        return module_of(module) == namespace  # As with torchvision.
    libraries = [value for value in list(vars(module).values()) if type(value) is torch.library.Library]
    source = linecache.getlines(vars(module).get("__file__") or "")
    return any(library.ns == namespace for library in libraries) or any(f"{namespace}::" in s for s in source)


def _is_importable(cls: Any) -> bool:
    """Any other is pickled by value, as it is now."""
    found: Any = None if cls.__module__ == "__main__" else sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is cls


def _is_data(value: object, depth: int = 0) -> bool:
    if isinstance(value, (*_SCALARS, *TORCH_STATE)):
        return True
    if isinstance(value, SimpleNamespace | Namespace) or is_dataclass(value):
        value = getattr(value, "__dict__", None)
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    is_collection = isinstance(parts, list | tuple | set | frozenset) and depth < _DEEPEST_DATA
    return is_collection and all(_is_data(part, depth + 1) for part in parts)  # type: ignore[attr-defined]


def _is_same(own: object, sent: object) -> bool:
    """An equal value stays, since other modules may hold that very object."""
    try:
        return not (isinstance(sent, TORCH_STATE) or is_cached_function(sent)) and pickle.dumps(
            own
        ) == pickle.dumps(sent)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError):
        return False
