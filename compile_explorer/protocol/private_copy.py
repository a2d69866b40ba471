"""A copy of all that a workload reaches, for a trial in the user's own process."""

import builtins
import io
import pickle
import queue
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.errors import ExplorerError, WorkloadError
from compile_explorer.protocol import closures, thread_variables
from compile_explorer.protocol.copier import Copier, Same, identity, same
from compile_explorer.protocol.failures import ran_out_of_memory, summary
from compile_explorer.protocol.imported_code import module_of
from compile_explorer.protocol.namespaces import basics_of, forget_namespace, new_namespace
from compile_explorer.protocol.patches import Patch, in_force, users_code_in_libraries
from compile_explorer.protocol.reach import (
    SCALARS,
    Reach,
    imported_by,
    is_bookkeeping,
    looked_up_by,
    takes_its_globals,
)
from compile_explorer.protocol.slots import Slot
from compile_explorer.protocol.surroundings import gradient_hooks
from compile_explorer.protocol.transfer import with_tracing_marks
from compile_explorer.protocol.uncopied import Refusals, placeholder
from compile_explorer.protocol.user_code import enclosed_by, globals_used_by, is_users
from compile_explorer.runtime.attaching.method_wrappers import without_class_wrapper
from compile_explorer.structure.pipelines import as_given
from compile_explorer.torch_private.measuring import hook_tables
from compile_explorer.torch_private.measuring.trials import memory_of, storage_like
from compile_explorer.torch_private.modules import method_compiled_in
from compile_explorer.workloads.room import bytes_by_device, require_room_for_copy
from compile_explorer.workloads.workload import Workload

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
        ours = Copier | pickle.Unpickler | Reach | None
        names = [type(owner).__name__ for owner in owners if not isinstance(owner, ours)]
        raise WorkloadError(
            f"{names[-1] if names else workload.name} cannot be copied ({summary(error)}), and a trial never runs "
            "on your own objects. Make copy.deepcopy work for it, or leave it out of the workload."
        ) from error


def _copy(workload: Workload) -> PrivateCopy:
    reach, refusals = Reach(), Refusals()
    tables = {name: table for name, table in hook_tables.global_hooks().items() if isinstance(table, dict)}
    patches: tuple[Patch, ...] | None = None
    while True:
        copier = _WorkloadCopier(workload, reach, refusals)
        changing = tuple(patch for patch in patches or () if reach.leads_to_state(patch.value))
        hooks = {name: table for name, table in tables.items() if reach.leads_to_state(tuple(table.values()))}
        slots = reach.changing_slots()
        values = [patch.value for patch in changing], [slot.original for slot in slots]
        copier.dump((workload, gradient_hooks(workload), values, hooks, copier.kept))
        is_complete = len(reach.changing_slots()) == len(slots) and not reach.has_changed_an_answer()
        if patches is None:
            patches = users_code_in_libraries(copier.module_names())
            is_complete = is_complete and not patches
        if is_complete:
            break
    storages = (memory for memory in map(memory_of, copier.references) if memory is not None)
    require_room_for_copy(workload.name, bytes_by_device(storages))
    try:
        duplicate, on_gradients, (for_patches, for_slots), hooks, kept = copier.load()
    except BaseException:
        for namespace in copier.namespaces.values():
            forget_namespace(namespace)
        raise
    hook_tables.register_again(on_gradients)
    copies = tuple(replace(patch, value=value) for patch, value in zip(changing, for_patches, strict=True))
    filled = tuple(zip(slots, for_slots, strict=True))
    return PrivateCopy(duplicate, refusals, copies, hooks, filled, kept, list(copier.namespaces.values()))


@dataclass(frozen=True)
class _ModuleFor:
    """Unpickles as the new module that takes the place of these globals."""

    source: dict[str, Any]


@dataclass(frozen=True)
class _WholeModule:
    """Like `_ModuleFor`, and with all of its variables."""

    source: dict[str, Any]


class _WorkloadCopier(Copier):
    """Weights are copied, and so are the user's functions, classes and modules where they lead to state."""

    def __init__(self, workload: Workload, reach: Reach, refusals: Refusals) -> None:
        super().__init__()
        self.namespaces: dict[int, ModuleType] = {}
        self._clones: dict[int, torch.UntypedStorage] = {}
        self._reach, self._refusals = reach, refusals
        modules = [] if isinstance(workload.model, str) else list(workload.skeleton.named_modules())
        self._names = {id(as_given(module)): f"model.{path}".rstrip(".") for path, module in modules}
        self._classes = {base for module in workload.skeleton.modules() for base in type(module).__mro__}
        self._codes: dict[int, CodeType] = {}
        self._imported: dict[int, str] = {}
        self._whole: dict[int, _WholeModule] = {}

    def module_names(self) -> set[str]:
        """The modules that what has been written comes from."""
        shared = (value.value if type(value) is Same else value for value in self.references)
        return set(map(module_of, (*shared, *self._classes, *self._reach.seen_code)))

    def _builtins(self) -> dict[str, Any]:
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

    def is_shared(self, value: Any) -> bool:
        kind = type(value)
        if kind is _ModuleFor or memory_of(value) is not None:
            return True  # Until `resolved`, so that weights never go through the pickle.
        if not method_compiled_in(value) and self._reach.is_shared(value):
            return True
        if kind in (dict, list, tuple) and (name := self._names.get(id(value))):
            entries = value.items() if kind is dict else enumerate(value)
            self._name({f"{name}[{key!r}]": held for key, held in entries if type(held) not in SCALARS})
        self._reach.will_copy(value)
        return False

    def resolved(self, reference: Any) -> Any:
        if (memory := memory_of(reference)) is not None:
            if id(memory) not in self._clones:
                self._clones[id(memory)] = memory.clone()
            return storage_like(reference, self._clones[id(memory)])
        if type(reference) is not _ModuleFor:
            return reference
        if id(reference.source) not in self.namespaces:
            basics = basics_of(reference.source) | {"__builtins__": self._builtins()}
            self.namespaces[id(reference.source)] = new_namespace(basics)
        return self.namespaces[id(reference.source)]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, type):
            return with_tracing_marks(value, self._class(value))
        if issubclass(kind, ModuleType):
            return self._module(vars(value))
        if kind is _WholeModule:
            return self._module(value.source)
        return self._local(value) if kind is threading.local else super().reducer_override(value)

    def instance(self, value: Any) -> Any:
        kind = type(value)
        if kind.__dictoffset__:
            owner = self._names.get(id(value), kind.__name__)
            self._name({f"{owner}.{name}": held for name, held in list(vars(value).items())})
        # A copy that dies would release the file or connection that the original still uses.
        is_finalized = any("__del__" in vars(base) and not is_users(base) for base in kind.__mro__)
        if issubclass(kind, (*_FED_BY_THREADS, _TEMPORARY_FILE)) or (
            is_finalized and not issubclass(kind, nn.Module | Tensor | io.StringIO | io.BytesIO)
        ):
            return self.uncopied(value)
        return super().instance(value)

    def enclosed_state(self, function: FunctionType) -> set[str]:
        return self._reach.enclosed_state(function)

    def _local(self, local: threading.local) -> Any:
        """The job runs on the thread that makes the copy, which is not the user's."""
        threads = thread_variables.values_by_thread(local)
        if len(threads) > 1:
            name = self._names.get(id(local), "threading.local()")
            return same(thread_variables.ambiguous_local(local, name, self._refusals))
        return threading.local, (), dict(*threads), None, None, thread_variables.fill_local

    def uncopied(self, value: Any) -> Any:
        return same(placeholder(value, self._names.get(id(value), "an object"), self._refusals))

    def _name(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._names.setdefault(id(value), name)

    def function(self, function: FunctionType) -> Any:
        if not is_users(function):
            return super().function(function)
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
        state = (
            used,
            function.__defaults__,
            function.__kwdefaults__,
            vars(function),
            Same(function.__annotations__),
        )
        home = _ModuleFor(function.__globals__)
        return closures.reduce_function(function, code, home, list(function.__closure__ or ()), state)

    def _class(self, cls: type) -> Any:
        own = {name: value for name, value in closures.attributes_of_class(cls).items() if name != "__del__"}
        self._name({f"{cls.__name__}.{name}": value for name, value in own.items()})
        return closures.reduce_class(
            cls,
            {
                name: Same(v) if is_bookkeeping(name, v) else without_class_wrapper(v)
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
                others[name] = Same(placeholder(value, full_name, self._refusals))
        return identity, (_ModuleFor(source),), (named, others), None, None, _fill_module


def _fill_module(module: ModuleType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    named, others = state
    vars(module).update(others | vars(module) | named)
