"""A copy of all that a workload reaches, for a trial in the user's own process.

It is a pickle that never leaves the process, so whatever has no copy can stand in it by reference.
"""

import copy
import copyreg
import io
import pickle
import weakref
from dataclasses import dataclass
from enum import Enum
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.errors import TrialError, WorkloadError
from compile_explorer.protocol import closures
from compile_explorer.protocol.failures import ran_out_of_memory, summary
from compile_explorer.protocol.surroundings import gradient_hooks
from compile_explorer.protocol.transfer import parameter_of_subclass
from compile_explorer.protocol.user_code import cells_of, globals_used_by, is_users
from compile_explorer.torch_private.measuring import hook_tables
from compile_explorer.torch_private.measuring.trials import memory_of, storage_like
from compile_explorer.torch_private.modules import method_compiled_in
from compile_explorer.workloads.room import bytes_by_device, require_room_for_copy
from compile_explorer.workloads.workload import Workload

_PROTOCOL = 4
_BY_REFERENCE = (type, ModuleType, CodeType, Enum)
_NAMED = 6


class NeedsConsent(TrialError):
    """A trial could change something of the user's, and its caller wants to ask first."""


@dataclass(frozen=True)
class PrivateCopy:
    workload: Workload
    remarks: tuple[str, ...] = ()
    risks: tuple[str, ...] = ()
    """What of the user's may change all the same."""


def private_copy(workload: Workload) -> PrivateCopy:
    """Where no copy can be made at all, it holds `workload` itself, and a risk that says why."""
    try:
        return _copy(workload)
    except Exception as error:
        if isinstance(error, WorkloadError) or ran_out_of_memory(error):
            raise
        risk = (
            f"The workload cannot be copied ({summary(error)}), so the trial runs on your own objects. Weights, "
            "buffers and attributes that its first step writes are put back; anything else may change."
        )
        return PrivateCopy(workload, risks=(risk,))


def _copy(workload: Workload) -> PrivateCopy:
    content = (workload, gradient_hooks(workload))
    known: dict[int, Any] = {}
    while True:
        # A closure has to follow what is copied, and what it then brings along may concern another.
        file = io.BytesIO()
        writer = _Writer(file, known)
        writer.dump(content)
        if not writer.has_missed_a_closure():
            break
        known = writer.copied
    storages = (memory for memory in map(memory_of, writer.references) if memory is not None)
    require_room_for_copy(workload.name, bytes_by_device(storages))
    file.seek(0)
    twin, hooks = _Reader(file, writer.references).load()
    hook_tables.register_again(hooks)
    risks = []
    if left_open := _open_variables(writer):
        risks.append(
            f"Your code reaches {_listed(left_open)} through a closure, a global or a class, where the trial "
            "shares your own objects. They may change."
        )
    return PrivateCopy(twin, _remarks(writer, workload, left_open), tuple(risks))


@dataclass(frozen=True)
class _Same:
    """Unpickles as `value` itself."""

    value: Any


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, known: dict[int, Any]) -> None:
        """`known` holds what an earlier pass has copied, by id."""
        super().__init__(file, _PROTOCOL)
        self.references: list[Any] = []
        self.copied = dict(known)
        self.uncopyable: list[Any] = []
        self.replaced: dict[FunctionType, dict[str, Any]] = {}
        """For each function, the variables in whose place it gets a copy."""
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        self._globals: dict[int, dict[str, Any]] = {}

    def has_missed_a_closure(self) -> bool:
        return any(self._to_replace(f).keys() - names.keys() for f, names in self.replaced.items())

    def persistent_id(self, value: Any) -> tuple[int, bool] | None:
        """A place in `references`, and whether that is a tensor's memory, which the reader copies."""
        kind = type(value)
        is_memory = memory_of(value) is not None
        if kind is FunctionType:
            if method_compiled_in(value):
                return None
            if value not in self.replaced:
                self.replaced[value] = self._to_replace(value)
            if self.replaced[value]:
                return None
        elif kind is _Same:
            value = value.value
        elif id(value) in self._twins:
            value = self._twins[id(value)][1]
        elif not (is_memory or kind is object or issubclass(kind, _BY_REFERENCE)):
            if closures.is_mutable(value):
                self.copied[id(value)] = value
            return None
        self.references.append(value)
        return len(self.references) - 1, is_memory

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            method = method_compiled_in(value)
            return (_identity, (method,)) if method else self._function(value)
        if kind is CellType:
            return CellType, (), (value.cell_contents,), None, None, closures.fill_cell
        if kind is MethodType:
            return MethodType, (value.__func__, value.__self__)
        if kind is weakref.ReferenceType:
            is_inside = id(value()) in self.copied or isinstance(value(), nn.Module | torch.optim.Optimizer)
            return (weakref.ref, (value(),)) if is_inside else _same(value)
        if issubclass(kind, getattr(torch.jit, "ScriptModule", ())):  # Torch is dropping TorchScript.
            twin = copy.deepcopy(value)
            self._twins |= {id(a): (a, b) for a, b in zip(value.parameters(), twin.parameters(), strict=True)}
            return _same(twin)
        # A copy that dies would release the file or connection that the original still uses.
        if kind in weakref.ProxyTypes or (
            hasattr(kind, "__del__") and not issubclass(kind, nn.Module | Tensor)
        ):
            return self._shared(value)
        try:
            reduce = copyreg.dispatch_table.get(kind)
            recipe = (
                reduce(value) if reduce else parameter_of_subclass(value) or value.__reduce_ex__(_PROTOCOL)
            )
        except Exception:
            if isinstance(value, nn.Module):  # A parametrized one refuses to be saved, and only that.
                return kind.__new__, (kind,), nn.Module.__getstate__(value)
            if isinstance(value, Tensor):
                raise
            return self._shared(value)
        return _same(value) if isinstance(recipe, str) else recipe

    def _shared(self, value: Any) -> Any:
        self.uncopyable.append(value)
        return _same(value)

    def _to_replace(self, function: FunctionType) -> dict[str, Any]:
        variables, of_user = closures.variables_of(function), is_users(function)
        return {name: v for name, v in variables.items() if closures.belongs_in_copy(v, self.copied, of_user)}

    def _function(self, function: FunctionType) -> Any:
        replaced, used = self.replaced[function], globals_used_by(function)
        replaced_ids = set(map(id, replaced.values()))

        def chosen(value: Any) -> Any:
            return value if id(value) in replaced_ids else _Same(value)

        own_globals = function.__globals__
        new_values = {
            name: value for name, value in used.items() if name in replaced and replaced[name] is value
        }
        if new_values:
            # Without a name, or Dynamo would read the globals of the module that has it.
            nameless = {name: value for name, value in list(own_globals.items()) if name != "__name__"}
            own_globals = self._globals.setdefault(id(own_globals), nameless)
        cells = [cell if name in replaced else _Same(cell) for name, cell in cells_of(function).items()]
        state = (
            new_values,
            function.__defaults__ and tuple(map(chosen, function.__defaults__)),
            function.__kwdefaults__
            and {name: chosen(value) for name, value in function.__kwdefaults__.items()},
            {name: chosen(value) for name, value in vars(function).items()},
        )
        arguments = (_Same(function), _Same(own_globals), *cells)
        return closures.new_function, arguments, state, None, None, closures.fill_function


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, references: list[Any]) -> None:
        super().__init__(file)
        self._references = references
        self._clones: dict[int, torch.UntypedStorage] = {}

    def persistent_load(self, reference: tuple[int, bool]) -> Any:
        index, is_memory = reference
        value = self._references[index]
        memory = memory_of(value) if is_memory else None
        if memory is None:
            return value
        if id(memory) not in self._clones:
            self._clones[id(memory)] = memory.clone()
        return storage_like(value, self._clones[id(memory)])


def _same(value: Any) -> Any:
    return _identity, (_Same(value),)


def _identity(value: Any) -> Any:
    return value


def _remarks(writer: _Writer, workload: Workload, left_open: list[str]) -> tuple[str, ...]:
    modules = () if isinstance(workload.model, str) else workload.skeleton.named_modules()
    names = {id(held): f"{path}.{name}".lstrip(".") for path, m in modules for name, held in vars(m).items()}
    shared = [f"{names.get(id(held), 'one')} ({type(held).__name__})" for held in writer.uncopyable]
    replaced = [
        name
        for function, variables in writer.replaced.items()
        for name, value in variables.items()
        if is_users(function) and not isinstance(value, Tensor | FunctionType) and name not in left_open
    ]
    sentences = {
        "The trial runs on a copy, but shares what cannot be copied: {}.": shared,
        "The step reaches {} through a closure or a global. The trial gives it a copy in place of yours.": replaced,
    }
    return tuple(sentence.format(_listed(found)) for sentence, found in sentences.items() if found)


def _open_variables(writer: _Writer) -> list[str]:
    tables = [table for table in hook_tables.global_hooks().values() if isinstance(table, dict)]
    hooks = [hook for table in tables for hook in table.values()]
    names = [
        f"the owner of a global hook ({type(h).__name__})"
        for h in hooks
        if not isinstance(h, FunctionType | bool)
    ]
    for code in [*hooks, *dict.fromkeys(held for held in writer.references if isinstance(held, type))]:
        names += closures.left_open(code)
    for function, replaced in writer.replaced.items():
        names += closures.left_open(function, replaced)
    return names


def _listed(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:_NAMED]) + (
        f" and {len(distinct) - _NAMED} more" if len(distinct) > _NAMED else ""
    )
