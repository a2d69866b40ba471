"""Copying a model, and what it leads to, inside one process.

`copy.deepcopy` leaves closures and weak references pointing at the original, and fails on a lock. This writes a pickle
that never leaves the process, so whatever the copy shares with the original can stand in it by reference.
"""

import copy
import copyreg
import io
import pickle
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import CellType, FunctionType, MappingProxyType, MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn

from compile_explorer.protocol import closures, thread_variables
from compile_explorer.protocol.cached_functions import is_cached_function, reduce_cached_function
from compile_explorer.protocol.failures import ran_out_of_memory
from compile_explorer.protocol.reach import SCALARS, variables_of
from compile_explorer.protocol.transfer import special_recipe, with_tracing_marks
from compile_explorer.protocol.user_code import cells_of, is_users
from compile_explorer.torch_private.modules import method_compiled_in

_PROTOCOL = 4
_NEW: dict[type, Callable[[], object]] = {type(make()): make for make in (threading.Lock, threading.RLock)}
"""A copy needs one of its own, and not the state of the original's."""


@dataclass(frozen=True)
class Same:
    """Unpickles as `value` itself."""

    value: Any


class Copier(pickle.Pickler):
    """Call `dump`, then `load`. A subclass says what is shared, and what becomes of that which cannot be copied."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self.references: list[Any] = []
        self.kept: list[Any] = []
        """What the copy holds only weakly."""
        self._duplicates: dict[int, tuple[Tensor, Tensor]] = {}

    def is_shared(self, value: Any) -> bool:
        raise NotImplementedError

    def enclosed_state(self, function: FunctionType) -> set[str]:
        """The variables of its closure, and the defaults, that its copy gets copies of."""
        raise NotImplementedError

    def uncopied(self, value: Any) -> Any:
        raise NotImplementedError

    def resolved(self, reference: Any) -> Any:
        """What the copy gets for a value that `is_shared`."""
        return reference

    def load(self) -> Any:
        copier = self

        class Reader(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                value = copier.references[index]
                return value.value if type(value) is Same else copier.resolved(value)

        self._file.seek(0)
        return Reader(self._file).load()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in SCALARS:
            return None
        if id(value) in self._duplicates:
            value = Same(self._duplicates[id(value)][1])
        elif type(value) is not Same and not self.is_shared(value):
            return None
        self.references.append(value)
        return len(self.references) - 1

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            method = method_compiled_in(value)
            return (identity, (method,)) if method else with_tracing_marks(value, self.function(value))
        if kind in weakref.ProxyTypes:
            return self._weak(weakref.proxy, value.__repr__.__self__)
        if kind is weakref.ReferenceType:
            return same(value) if value() is None else self._weak(weakref.ref, value())
        if issubclass(kind, getattr(torch.jit, "ScriptModule", ())):  # Torch is dropping TorchScript.
            return self._script_module(value)
        return _recipe_of_pythons_own(value) or self.instance(value)

    def instance(self, value: Any) -> Any:
        if issubclass(kind := type(value), fx.GraphModule):
            return _graph_module(value)
        try:
            reduce = copyreg.dispatch_table.get(kind)
            recipe = reduce(value) if reduce else special_recipe(value) or value.__reduce_ex__(_PROTOCOL)
        except Exception as error:
            if isinstance(value, nn.Module):  # A parametrized one refuses to be saved, and only that.
                return object.__new__, (kind,), nn.Module.__getstate__(value)
            if isinstance(value, Tensor) or ran_out_of_memory(error):
                raise
            is_compiled_function = callable(value) and not kind.__dictoffset__ and not is_users(kind)
            return same(value) if is_compiled_function else self.uncopied(value)
        return same(value) if isinstance(recipe, str) else recipe

    def function(self, function: FunctionType) -> Any:
        """Its copy keeps the same globals."""
        names, held = self.enclosed_state(function), variables_of(function)
        copied = {id(held[name]) for name in names}

        def chosen(value: Any) -> Any:
            return value if id(value) in copied else Same(value)

        cells = [cell if name in names else Same(cell) for name, cell in cells_of(function).items()]
        defaults = function.__defaults__ and tuple(map(chosen, function.__defaults__))
        keywords = function.__kwdefaults__ and {k: chosen(v) for k, v in function.__kwdefaults__.items()}
        attributes = {k: v if k == "__wrapped__" else chosen(v) for k, v in vars(function).items()}
        state: tuple[Any, ...] = ({}, defaults, keywords, attributes, Same(function.__annotations__))
        return closures.reduce_function(
            function, Same(function.__code__), Same(function.__globals__), cells, state
        )

    def _script_module(self, module: nn.Module) -> Any:
        duplicate = copy.deepcopy(module)
        pairs = zip(module.parameters(), duplicate.parameters(), strict=True)
        self._duplicates |= {id(original): (original, new) for original, new in pairs}
        return same(duplicate)

    def _weak(self, refer: Callable[[Any], Any], target: Any) -> Any:
        self.kept.append(target)
        return refer, (target,)


def same(value: Any) -> Any:
    """The recipe for `value` itself."""
    return identity, (Same(value),)


def identity(value: Any) -> Any:
    return value


def _graph_module(module: fx.GraphModule) -> Any:
    """Its own recipe never ends if an attribute leads back to it, as after `torch.export`. The code is shared."""
    code = {
        name: Same(value)
        for name, value in vars(module).items()
        if isinstance(value, fx.Graph) or name == "meta"
    }
    return object.__new__, (Same(type(module)),), nn.Module.__getstate__(module) | code


def _recipe_of_pythons_own(value: Any) -> Any:
    """For what `pickle` refuses although a copy is easily made. None for anything else."""
    kind = type(value)
    if kind in _NEW:
        return _NEW[kind], ()
    if kind is ContextVar:
        return thread_variables.reduce_context_variable(value)
    if kind is CellType:
        return closures.reduce_cell(value)
    if kind is MethodType:
        return MethodType, (value.__func__, value.__self__)
    if kind in (staticmethod, classmethod):
        return kind, (value.__func__,)
    if kind is property:
        return property, (value.fget, value.fset, value.fdel)
    if kind in (MappingProxyType, weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return kind, (dict(value),)
    if is_cached_function(value):
        return reduce_cached_function(value)
    return None
