"""A copy of all that a workload reaches, for a trial in the user's own process.

It is a pickle that never leaves the process, so code that leads to no state can stand in it by reference.
"""

import builtins
import copy
import copyreg
import io
import pickle
import queue
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.errors import ExplorerError, WorkloadError
from compile_explorer.protocol import closures, thread_variables
from compile_explorer.protocol.cached_functions import is_cached_function, reduce_cached_function
from compile_explorer.protocol.failures import ran_out_of_memory, summary
from compile_explorer.protocol.imported_code import home_of
from compile_explorer.protocol.namespaces import basics_of, forget_namespace, new_namespace
from compile_explorer.protocol.patches import Patch, in_force, users_code_in_libraries
from compile_explorer.protocol.reach import (
    SCALARS,
    Reach,
    imported_by,
    is_bookkeeping,
    looked_up_by,
    takes_its_globals,
    variables_of,
)
from compile_explorer.protocol.slots import Slot
from compile_explorer.protocol.surroundings import gradient_hooks
from compile_explorer.protocol.transfer import special_recipe, with_tracing_marks
from compile_explorer.protocol.uncopied import Refusals, placeholder
from compile_explorer.protocol.user_code import cells_of, enclosed_by, globals_used_by, is_users
from compile_explorer.runtime.attaching.method_wrappers import without_class_wrapper
from compile_explorer.structure.pipelines import as_given
from compile_explorer.torch_private.measuring import hook_tables
from compile_explorer.torch_private.measuring.trials import memory_of, storage_like
from compile_explorer.torch_private.modules import method_compiled_in
from compile_explorer.workloads.room import bytes_by_device, require_room_for_copy
from compile_explorer.workloads.workload import Workload

_PROTOCOL = 4
_NEW: dict[type, Callable[[], object]] = {type(make()): make for make in (threading.Lock, threading.RLock)}
"""The trial needs one of its own, and not the state of the user's."""
_FED_BY_THREADS = (threading.Thread, queue.Queue)
_TEMPORARY_FILE = tempfile._TemporaryFileWrapper


@dataclass(frozen=True)
class PrivateCopy:
    workload: Workload
    refusals: Refusals
    patches: tuple[Patch, ...]
    """Copies of the patches to libraries that lead to state."""
    global_hooks: dict[str, Any]
    """The tables of global hooks in which one does, as copies."""
    slots: tuple[tuple[Slot, Any], ...]
    """Each with the copy that takes its place."""
    kept: list[Any]
    """What the copy holds only weakly."""
    namespaces: list[ModuleType]

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with ExitStack() as stack:
            for patch in self.patches:
                stack.enter_context(in_force(patch))
            for slot, value in self.slots:
                stack.enter_context(slot.holding(value))
            stack.enter_context(hook_tables.global_hooks_set_to(self.global_hooks))
            yield

    def discard(self) -> None:
        while self.namespaces:
            forget_namespace(self.namespaces.pop())


def private_copy(workload: Workload) -> PrivateCopy:
    try:
        return _copy(workload)
    except Exception as error:
        if isinstance(error, ExplorerError) or ran_out_of_memory(error):
            raise
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        names = [
            type(owner).__name__
            for owner in owners
            if not isinstance(owner, _Writer | _Reader | Reach | None)
        ]
        raise WorkloadError(
            f"{names[-1] if names else workload.name} cannot be copied ({summary(error)}), and a trial never runs "
            "on your own objects. Make copy.deepcopy work for it, or leave it out of the workload."
        ) from error


def _copy(workload: Workload) -> PrivateCopy:
    reach, refusals = Reach(), Refusals()
    tables = {name: table for name, table in hook_tables.global_hooks().items() if isinstance(table, dict)}
    patches: tuple[Patch, ...] | None = None
    while True:
        file = io.BytesIO()
        writer = _Writer(file, workload, reach, refusals)
        changing = tuple(patch for patch in patches or () if reach.leads_to_state(patch.value))
        hooks = {name: table for name, table in tables.items() if reach.leads_to_state(tuple(table.values()))}
        slots = reach.changing_slots()
        values = [patch.value for patch in changing], [slot.original for slot in slots]
        writer.dump((workload, gradient_hooks(workload), values, hooks, writer.kept))
        is_complete = len(reach.changing_slots()) == len(slots) and not reach.has_changed_its_mind()
        if patches is None:
            patches = users_code_in_libraries(writer.homes())
            is_complete = is_complete and not patches
        if is_complete:
            break
    storages = (memory for memory in map(memory_of, writer.references) if memory is not None)
    require_room_for_copy(workload.name, bytes_by_device(storages))
    file.seek(0)
    reader = _Reader(file, writer.references, writer.builtins())
    try:
        duplicate, on_gradients, (for_patches, for_slots), hooks, kept = reader.load()
    except BaseException:
        for namespace in reader.namespaces.values():
            forget_namespace(namespace)
        raise
    hook_tables.register_again(on_gradients)
    copies = tuple(replace(patch, value=value) for patch, value in zip(changing, for_patches, strict=True))
    filled = tuple(zip(slots, for_slots, strict=True))
    return PrivateCopy(duplicate, refusals, copies, hooks, filled, kept, list(reader.namespaces.values()))


@dataclass(frozen=True)
class _Same:
    """Unpickles as `value` itself."""

    value: Any


@dataclass(frozen=True)
class _ModuleFor:
    """Unpickles as the new module that takes the place of these globals."""

    source: dict[str, Any]


@dataclass(frozen=True)
class _WholeModule:
    """Like `_ModuleFor`, and with all of its variables."""

    source: dict[str, Any]


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, workload: Workload, reach: Reach, refusals: Refusals) -> None:
        super().__init__(file, _PROTOCOL)
        self.references: list[Any] = []
        self.kept: list[Any] = []
        self._reach, self._refusals = reach, refusals
        modules = [] if isinstance(workload.model, str) else list(workload.skeleton.named_modules())
        self._names = {id(as_given(module)): f"model.{path}".rstrip(".") for path, module in modules}
        self._classes = {base for module in workload.skeleton.modules() for base in type(module).__mro__}
        self._duplicates: dict[int, tuple[Tensor, Tensor]] = {}
        self._codes: dict[int, CodeType] = {}
        self._imported: dict[int, str] = {}
        self._whole: dict[int, _WholeModule] = {}

    def homes(self) -> set[str]:
        """The modules that what has been written comes from."""
        return set(map(home_of, (*self.references, *self._classes, *self._reach.seen_code)))

    def builtins(self) -> dict[str, Any]:
        """For the copies of the user's functions, since an import in their bodies would give the original."""
        refusals, imported = self._refusals, self._imported

        def guarded_import(*args: Any, **kwargs: Any) -> ModuleType:
            module = builtins.__import__(*args, **kwargs)
            if id(module) in imported:
                refusals.refuse(
                    f"{imported[id(module)]} imports {module.__name__} as it runs, and would reach your own objects "
                    "through it. Move that import to the top of its file."
                )
            return module

        return vars(builtins) | {"__import__": guarded_import} if imported else vars(builtins)

    def persistent_id(self, value: Any) -> tuple[int, bool] | None:
        """A place in `references`, and whether the reader has to make something of it."""
        kind = type(value)
        if kind in SCALARS:
            return None
        is_source = kind is _ModuleFor or memory_of(value) is not None
        if kind is _Same:
            value = value.value
        elif id(value) in self._duplicates:
            value = self._duplicates[id(value)][1]
        elif not is_source and (method_compiled_in(value) or not self._reach.is_shared(value)):
            if kind in (dict, list, tuple) and (name := self._names.get(id(value))):
                entries = value.items() if kind is dict else enumerate(value)
                self._name({f"{name}[{key!r}]": held for key, held in entries if type(held) not in SCALARS})
            self._reach.will_copy(value)
            return None
        self.references.append(value)
        return len(self.references) - 1, is_source

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            method = method_compiled_in(value)
            return (_identity, (method,)) if method else with_tracing_marks(value, self._function(value))
        if issubclass(kind, type):
            return with_tracing_marks(value, self._class(value))
        if issubclass(kind, ModuleType):
            return self._module(vars(value))
        if kind is _WholeModule:
            return self._module(value.source)
        if kind is threading.local:
            return self._local(value)
        if kind in weakref.ProxyTypes:
            return self._weak(weakref.proxy, value.__repr__.__self__)
        if kind is weakref.ReferenceType:
            return _same(value) if value() is None else self._weak(weakref.ref, value())
        if issubclass(kind, getattr(torch.jit, "ScriptModule", ())):  # Torch is dropping TorchScript.
            duplicate = copy.deepcopy(value)
            self._duplicates |= {
                id(a): (a, b) for a, b in zip(value.parameters(), duplicate.parameters(), strict=True)
            }
            return _same(duplicate)
        if kind.__dictoffset__:
            owner = self._names.get(id(value), kind.__name__)
            self._name({f"{owner}.{name}": held for name, held in list(vars(value).items())})
        return _recipe_of_pythons_own(value) or self._instance(value)

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        # A copy that dies would release the file or connection that the original still uses.
        is_finalized = any("__del__" in vars(base) and not is_users(base) for base in kind.__mro__)
        if issubclass(kind, (*_FED_BY_THREADS, _TEMPORARY_FILE)) or (
            is_finalized and not issubclass(kind, nn.Module | Tensor | io.StringIO | io.BytesIO)
        ):
            return self._uncopied(value)
        try:
            reduce = copyreg.dispatch_table.get(kind)
            recipe = reduce(value) if reduce else special_recipe(value) or value.__reduce_ex__(_PROTOCOL)
        except Exception as error:
            if isinstance(value, nn.Module):  # A parametrized one refuses to be saved, and only that.
                return object.__new__, (kind,), nn.Module.__getstate__(value)
            if isinstance(value, Tensor) or ran_out_of_memory(error):
                raise
            is_compiled_function = callable(value) and not kind.__dictoffset__ and not is_users(kind)
            return _same(value) if is_compiled_function else self._uncopied(value)
        return _same(value) if isinstance(recipe, str) else recipe

    def _local(self, local: threading.local) -> Any:
        """The job runs on the thread that makes the copy, which is not the user's."""
        threads = thread_variables.values_by_thread(local)
        if len(threads) > 1:
            name = self._names.get(id(local), "threading.local()")
            return _same(thread_variables.ambiguous_local(local, name, self._refusals))
        return threading.local, (), dict(*threads), None, None, thread_variables.fill_local

    def _uncopied(self, value: Any) -> Any:
        return _same(placeholder(value, self._names.get(id(value), "an object"), self._refusals))

    def _weak(self, refer: Callable[[Any], Any], target: Any) -> Any:
        self.kept.append(target)
        return refer, (target,)

    def _name(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._names.setdefault(id(value), name)

    def _function(self, function: FunctionType) -> Any:
        annotations = _Same(function.__annotations__)
        if not is_users(function):
            names, held = self._reach.enclosed_state(function), variables_of(function)
            copied = {id(held[name]) for name in names}

            def chosen(value: Any) -> Any:
                return value if id(value) in copied else _Same(value)

            cells = [cell if name in names else _Same(cell) for name, cell in cells_of(function).items()]
            defaults = function.__defaults__ and tuple(map(chosen, function.__defaults__))
            keywords = function.__kwdefaults__ and {k: chosen(v) for k, v in function.__kwdefaults__.items()}
            attributes = {k: v if k == "__wrapped__" else chosen(v) for k, v in vars(function).items()}
            state: tuple[Any, ...] = ({}, defaults, keywords, attributes, annotations)
            return closures.reduce_function(
                function, function.__code__, _Same(function.__globals__), cells, state
            )
        used = {name: value for name, value in globals_used_by(function).items() if name != "__name__"}
        self._name(used | enclosed_by(function))
        if takes_its_globals(function):
            source = function.__globals__
            used["__this_module__"] = self._whole.setdefault(id(source), _WholeModule(source))
        for module in filter(self._reach.leads_to_state, looked_up_by(function)):
            raise WorkloadError(
                f"{function.__qualname__} looks up {module.__name__} by name, and would reach your own objects "
                "through it. Import that module at the top of its file, and use that variable."
            )
        for module in filter(self._reach.leads_to_state, imported_by(function)):
            self._imported[id(module)] = function.__qualname__
        # Dynamo keeps what it compiles with the code, and that refers to the globals of its day.
        code = self._codes.setdefault(id(function.__code__), function.__code__.replace())
        state = (used, function.__defaults__, function.__kwdefaults__, vars(function), annotations)
        home = _ModuleFor(function.__globals__)
        return closures.reduce_function(function, code, home, list(function.__closure__ or ()), state)

    def _class(self, cls: type) -> Any:
        own = {name: value for name, value in closures.attributes_of_class(cls).items() if name != "__del__"}
        self._name({f"{cls.__name__}.{name}": value for name, value in own.items()})
        return closures.reduce_class(
            cls,
            {
                name: _Same(v) if is_bookkeeping(name, v) else without_class_wrapper(v)
                for name, v in own.items()
            },
        )

    def _module(self, source: dict[str, Any]) -> Any:
        named, others = {}, {}
        for name, value in list(source.items()):
            if name.startswith("__"):
                continue
            full_name = f"{source.get('__name__')}.{name}"
            self._name({full_name: value})
            if name in self._reach.attribute_names or not self._reach.leads_to_state(value):
                named[name] = value
            else:  # It may be a whole data set.
                others[name] = _Same(placeholder(value, full_name, self._refusals))
        return _identity, (_ModuleFor(source),), (named, others), None, None, _fill_module


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, references: list[Any], built_in: dict[str, Any]) -> None:
        super().__init__(file)
        self.namespaces: dict[int, ModuleType] = {}
        self._references, self._built_in = references, built_in
        self._clones: dict[int, torch.UntypedStorage] = {}

    def persistent_load(self, reference: tuple[int, bool]) -> Any:
        index, is_source = reference
        value = self._references[index]
        if not is_source:
            return value
        if (memory := memory_of(value)) is not None:
            if id(memory) not in self._clones:
                self._clones[id(memory)] = memory.clone()
            return storage_like(value, self._clones[id(memory)])
        if id(value.source) not in self.namespaces:
            basics = basics_of(value.source) | {"__builtins__": self._built_in}
            self.namespaces[id(value.source)] = new_namespace(basics)
        return self.namespaces[id(value.source)]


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


def _fill_module(module: ModuleType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    named, others = state
    vars(module).update(others | vars(module) | named)


def _same(value: Any) -> Any:
    return _identity, (_Same(value),)


def _identity(value: Any) -> Any:
    return value
