"""Which functions, classes and modules lead to something that a step could change.

Only those are copied for a trial. The others stay themselves, since libraries know them by their identity.
"""

import dis
import gc
import logging
import re
import sys
from collections import deque
from collections.abc import Iterator
from enum import Enum
from functools import cache, cached_property, partial, partialmethod
from itertools import pairwise
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    EllipsisType,
    FrameType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any
from weakref import ReferenceType

import numpy
import torch
from torch import Tensor, nn

from compile_explorer.protocol.cached_functions import caches_users_code, is_cached_function
from compile_explorer.protocol.closures import attributes_of_class
from compile_explorer.protocol.imported_code import OURS, module_of, package_of
from compile_explorer.protocol.slots import Slot, slots_of
from compile_explorer.protocol.user_code import (
    attributes_named_in,
    cells_of,
    enclosed_by,
    globals_used_by,
    is_users,
    is_users_module,
    names_in,
    strings_in,
)
from compile_explorer.runtime.attaching.method_wrappers import without_class_wrapper
from compile_explorer.torch_private.measuring import operators

SCALARS = (bool, int, float, complex, str, bytes, NoneType)
_CONSTANTS = (
    *(range, slice, EllipsisType, CodeType, Enum, PurePath, re.Pattern, GenericAlias, UnionType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, numpy.dtype),
    *(GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType),
)
_HANDLES = (
    *(logging.Logger, torch.Stream, torch.Event, torch.cuda.Stream, torch.cuda.Event),
    getattr(torch.distributed, "ProcessGroup", logging.Logger),
)
"""These hold no value of the user's, and only work as themselves."""
_CONTAINERS = (list, dict, set, deque, bytearray, numpy.ndarray)
TORCH_STATE = (Tensor, nn.Module, torch.optim.Optimizer)
_CALLABLES = (MethodType, partial, partialmethod, staticmethod, classmethod, property, cached_property)
_WRAPPERS = (tuple, frozenset, *_CALLABLES)
_CLASS_NAMES = {"type", "cls", "__class__"}
_DEEPEST = 8


class Reach:
    """What it learns can turn a no into a yes, so ask again until `has_changed_an_answer` is false."""

    def __init__(self) -> None:
        self.attribute_names: set[str] = set()
        """Those that the user's code names. No other is taken from a module."""
        self._libraries_own = ids_of_library_globals()
        self._assigned: set[object] = set()
        self._changing: dict[int, Any] = {}
        self._constant: dict[int, Any] = {}
        self._copied: dict[int, Any] = {}
        self._asking: set[int] = set()
        self._read: set[FunctionType] = set()
        self._closures: dict[FunctionType, set[str]] = {}
        self._never_copied: dict[int, Any] = {}

    def changing_slots(self) -> list[Slot]:
        """Of the operators, Enums and named tuples that have been met, those that lead to state."""
        for name in operators.operators_named(self.attribute_names):
            if definition := operators.definition_of(name):
                self._never_copied[id(definition)] = definition
        owners: list[Any] = []
        slots = []
        while new := list(self._never_copied.values())[len(owners) :]:  # One may lead to another.
            owners += new
            slots += [slot for owner in new for slot in slots_of(owner) if self.leads_to_state(slot.original)]
        return slots

    @property
    def seen_code(self) -> list[Any]:
        """The modules, classes and functions that the user's code names."""
        return [
            value for function in self._read for value in variables_of(function).values() if module_of(value)
        ]

    def will_copy(self, value: Any) -> None:
        """A library's closure that holds it then has to be copied too."""
        if not issubclass(type(value), (*_WRAPPERS, BuiltinMethodType)):
            self._copied[id(value)] = value

    def is_shared(self, value: Any) -> bool:
        """Whether a trial gets this very object."""
        kind: Any = type(value)
        if operators.is_definition(value):
            self._never_copied[id(value)] = value
        elif issubclass(kind, Enum) and is_users(kind):
            self._never_copied[id(kind)] = kind
        if kind is FunctionType or issubclass(kind, type | ModuleType) or is_cached_function(value):
            return not self.leads_to_state(value)
        if id(value) in self._libraries_own and not issubclass(kind, (*_WRAPPERS, *TORCH_STATE)):
            return kind is BuiltinMethodType or not is_users(kind)
        return is_never_copied(kind)

    def leads_to_state(self, start: Any) -> bool:
        seen, waiting = {id(start): start}, [start]
        while waiting:
            value = waiting.pop()
            if id(value) in self._constant:
                continue
            parts = None if id(value) in self._changing else self._parts(value)
            if parts is None or id(value) in self._changing:
                self._changing[id(start)] = start
                return True
            waiting += [seen.setdefault(id(part), part) for part in parts if id(part) not in seen]
        self._constant |= seen
        return False

    def enclosed_state(self, function: FunctionType) -> set[str]:
        """Of a library's function, the variables that hold something of the user's. The rest are the library's."""
        package = package_of(module_of(function))
        holds_data = package not in (OURS, "torch", *sys.stdlib_module_names)
        self._closures[function] = {
            name
            for name, value in variables_of(function).items()
            if (holds_data and type(value) in _CONTAINERS and id(value) not in self._libraries_own)
            or self._leads_to_the_users(value, function)
        }
        return self._closures[function]

    def has_changed_an_answer(self) -> bool:
        constant, self._constant = self._constant, {}
        closures = dict(self._closures)
        return any(map(self.leads_to_state, constant.values())) or any(
            self.enclosed_state(function) != names for function, names in closures.items()
        )

    def _parts(self, value: Any) -> list[Any] | None:
        """None for state."""
        kind = type(value)
        if kind is FunctionType:
            if is_users(value):
                return self._parts_of_function(value)
            return None if self.enclosed_state(value) else []
        if issubclass(kind, type):
            if not is_users(value):
                return []
            if issubclass(value, Enum | tuple):
                self._never_copied[id(value)] = value
                return []
            # A copy of the class does without, since it would release what the original uses.
            if "__del__" in vars(value):
                return None
            own = attributes_of_class(value).items()
            return [
                *value.__bases__,
                *(without_class_wrapper(v) for name, v in own if not is_bookkeeping(name, v)),
            ]
        if issubclass(kind, ModuleType):
            named = self.attribute_names & vars(value).keys() if is_users_module(value) else set()
            is_assigned = any((id(vars(value)), name) in self._assigned for name in named)
            return None if is_assigned else [vars(value)[name] for name in named if not name.startswith("__")]
        if is_cached_function(value):
            # Even an empty cache would be left with the trial's results.
            is_made_here = id(value) not in self._libraries_own and "." not in getattr(
                value, "__qualname__", ""
            )
            return None if is_made_here or caches_users_code(value) else [value.__wrapped__]
        if kind is BuiltinMethodType:
            return [value.__self__]
        if issubclass(kind, partial | partialmethod):
            return [value.func, *value.args, *value.keywords.values()]
        if issubclass(kind, staticmethod | classmethod):
            return [value.__func__]
        if issubclass(kind, cached_property):
            return [value.func]
        if issubclass(kind, _WRAPPERS):
            return gc.get_referents(value)
        return [] if kind in SCALARS or self.is_shared(value) or _is_shared_by_name(value) else None

    def _parts_of_function(self, function: FunctionType) -> list[Any] | None:
        code, cells, variables = function.__code__, cells_of(function), variables_of(function)
        parts = [*variables.values(), *vars(function).values(), *imported_by(function)]
        if function not in self._read:
            self._read.add(function)
            self.attribute_names.update(attributes_named_in(code))
            self.attribute_names.update(strings_in(code) if takes_its_globals(function) else ())
            self._assigned |= {(id(function.__globals__), name) for name in _assigned_globals(code)}
            self._assigned |= {id(cells[name]) for name in names_in(code, "STORE_DEREF") if name in cells}
            if _sets_attributes(code):
                self._changing |= {id(part): part for part in parts if _is_users_code(part)}
        names = (*names_in(code, "LOAD_GLOBAL", "LOAD_NAME"), *_assigned_globals(code))
        places = {*map(id, cells.values()), *((id(function.__globals__), name) for name in names)}
        # It may set an attribute of its class through `type(self)` or `cls`.
        sets_its_class = _sets_attributes(code) and not _CLASS_NAMES.isdisjoint(
            (*code.co_names, *code.co_varnames)
        )
        writes = sets_its_class or takes_its_globals(function) or not places.isdisjoint(self._assigned)
        return None if writes else parts

    def _leads_to_the_users(self, start: Any, function: FunctionType) -> bool:
        level, seen = [start], {id(start), id(function)}
        for _ in range(_DEEPEST):
            following: list[Any] = []
            for value in level:
                kind = type(value)
                if id(value) in self._copied or issubclass(kind, TORCH_STATE):
                    return True
                if _is_users_code(value):
                    if self._leads_to_state_once(value):
                        return True
                elif kind is FunctionType:
                    following += variables_of(value).values()
                elif kind is ReferenceType:
                    following.append(value())
                elif not (
                    issubclass(kind, type | ModuleType | FrameType)
                    or kind in SCALARS
                    or self.is_shared(value)
                ):
                    if is_users(kind):
                        return True
                    following += gc.get_referents(value)
            level = list({id(part): part for part in following if id(part) not in seen}.values())
            seen.update(map(id, level))
        return False

    def _leads_to_state_once(self, code: Any) -> bool:
        """The user's function may name the library's wrapper around itself."""
        if id(code) in self._asking:
            return False
        self._asking.add(id(code))
        try:
            return self.leads_to_state(code)
        finally:
            self._asking.remove(id(code))


def variables_of(function: FunctionType, with_globals: bool = True) -> dict[str, Any]:
    """Its closure, its defaults and, for the user's function, the globals that it reads."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    used = globals_used_by(function) if with_globals and is_users(function) else {}
    used = {f"global {name}": value for name, value in used.items()}  # A parameter may have the same name.
    return used | enclosed_by(function) | defaults | (function.__kwdefaults__ or {})


def imported_by(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules that an import in its body may give."""
    package = function.__globals__.get("__package__") or ""
    parents = [package.rsplit(".", level)[0] for level in range(package.count(".") + 1)]
    yield from looked_up_by(function)
    for name in names_in(function.__code__, "IMPORT_NAME"):
        for full in {name, package_of(name), *(f"{parent}.{name}".strip(".") for parent in parents)}:
            if isinstance(module := sys.modules.get(full), ModuleType) and is_users_module(module):
                yield module


def looked_up_by(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules that it may take from `sys.modules` or `import_module` by a literal name."""
    for name in strings_in(function.__code__) if _looks_up_modules(function.__code__) else ():
        if isinstance(module := sys.modules.get(name), ModuleType) and is_users_module(module):
            yield module


def takes_its_globals(function: FunctionType) -> bool:
    """As a whole, by `globals()` or `sys.modules[__name__]`."""
    names = names_in(function.__code__, "LOAD_GLOBAL")
    return "globals" in names or ("__name__" in names and _looks_up_modules(function.__code__))


def _looks_up_modules(code: CodeType) -> bool:
    names = {*names_in(code, "LOAD_GLOBAL", "IMPORT_NAME"), *attributes_named_in(code)}
    return "import_module" in names or {"sys", "modules"} <= names


def is_bookkeeping(name: str, value: object) -> bool:
    """Python's own data in a class, such as its annotations."""
    return (
        name.startswith("__") and name.endswith("__") and not isinstance(value, (FunctionType, *_CALLABLES))
    )


@cache
def is_never_copied(kind: type) -> bool:
    if kind is object or issubclass(kind, (*_CONSTANTS, *_HANDLES)) or kind.__module__ == "typing":
        return True
    # An operator or a kernel.
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    is_from_torch = package_of(kind.__module__) in ("torch", "triton")
    return is_callable and is_from_torch and not issubclass(kind, TORCH_STATE)


def _is_users_code(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return is_users_module(value)
    is_class = issubclass(kind, type) and not issubclass(value, Enum | tuple)
    return (kind is FunctionType or is_class) and is_users(value)


def _assigned_globals(code: CodeType) -> tuple[str, ...]:
    return names_in(code, "STORE_GLOBAL", "DELETE_GLOBAL")


@cache
def _sets_attributes(code: CodeType) -> bool:
    """Of anything but `self`."""
    for before, step in pairwise(dis.get_instructions(code)):
        # Python 3.13 loads two locals in one instruction.
        loaded = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
        if step.opname in ("STORE_ATTR", "DELETE_ATTR") and not (
            isinstance(loaded, str) and loaded == "self"
        ):
            return True
    nested = (part for part in code.co_consts if isinstance(part, CodeType))
    return "setattr" in code.co_names or any(map(_sets_attributes, nested))


def ids_of_library_globals() -> set[int]:
    """Registries, default generators and the standard streams."""
    found = {id(sys.stdout), id(sys.stderr)}
    for name, module in list(sys.modules.items()):
        # The interpreter and IPython keep the user's last results.
        is_library = isinstance(module, ModuleType) and not is_users_module(module)
        if is_library and package_of(name) not in ("builtins", "sys", "IPython"):
            found.update(map(id, list(vars(module).values())))
    return found


def _is_shared_by_name(value: Any) -> bool:
    """A `__reduce__` that returns a name is how the user shares an object on purpose."""
    reduce = type(value).__reduce__
    if not (isinstance(reduce, FunctionType) and is_users(reduce)):
        return False
    try:
        return isinstance(reduce(value), str)
    except Exception:  # noqa: BLE001 - copying it raises the same, and names the object
        return False
