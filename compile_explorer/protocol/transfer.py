"""Getting workloads and jobs into the worker, whatever notebook they were defined in."""

import io
import linecache
import marshal
import operator
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, cast

import cloudpickle
import torch
from torch import Tensor, nn

from compile_explorer.errors import TrialError
from compile_explorer.plans.plan import Plan, settings_of
from compile_explorer.protocol.cached_functions import reduce_cached_function
from compile_explorer.protocol.closures import reduce_cell, reduce_function
from compile_explorer.protocol.failures import full_disk, ran_out_of_memory
from compile_explorer.protocol.imported_code import Holder, contents_of, describe, holder_at, module_of
from compile_explorer.protocol.namespaces import Namespace
from compile_explorer.protocol.patches import Patch
from compile_explorer.protocol.surroundings import Surroundings, is_cache_to_send
from compile_explorer.protocol.user_code import globals_used_by, is_users
from compile_explorer.torch_private.measuring import trials as private
from compile_explorer.torch_private.measuring.operators import registered_operators
from compile_explorer.torch_private.modules import method_compiled_in
from compile_explorer.workloads.workload import Workload


class NotTransferable(TrialError):
    """Something cannot be pickled or unpickled. The trial then runs in the caller's process."""


def write_workload(workload: Workload, path: Path, patches: tuple[Patch, ...] = ()) -> None:
    """Every tensor is written by value: a process that could open the user's memory could also write to it."""
    model = workload.skeleton
    cells: dict[str, Any] = {}

    class WithCells(WorkloadPickler):
        patched = patches

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, FunctionType):
                self.globals_ref.setdefault(id(value.__globals__), Namespace(value.__globals__))
            if isinstance(value, CodeType):
                # To quote a graph break, the worker needs a cell's text, and its name, which cloudpickle drops.
                if _is_in_no_file(lines := linecache.cache.get(value.co_filename, ())):
                    cells[value.co_filename] = lines
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    pickle_module = SimpleNamespace(__name__="cloudpickle", Pickler=WithCells)
    with refusing("The workload cannot be sent to another process"), path.open("wb") as file:
        # Pickling the workload fills `cells`.
        content = workload, Surroundings.of(workload, model, code_in_pickle, patches), cells
        torch.save(content, file, pickle_module=pickle_module, pickle_protocol=pickle.HIGHEST_PROTOCOL)


def read_workload(path: Path, device: torch.device | None = None) -> Workload:
    """With `device`, tensors that were written from an accelerator by value go there."""

    def place(storage: Any, location: str) -> Any:
        return storage.to(device=device) if device and location != "cpu" else None

    with refusing("The worker cannot rebuild the workload"):
        workload, surroundings, cells = torch.load(path, map_location=place, mmap=True, weights_only=False)
        surroundings.install()
    if missing := sorted(set(surroundings.operators) - registered_operators()):
        raise NotTransferable(
            f"The operator {missing[0]} is not registered by a module that a new process can import."
        )
    for patch in surroundings.patches:
        if patch.original and describe(patch.value) == patch.original:
            raise NotTransferable(
                f"The patch to {patch} is pickled by that name, so a new process has the original."
            )
    linecache.cache.update(cells)
    if not isinstance(workload.model, str):
        private.register_recordable_outputs(workload.skeleton)
    return cast(Workload, workload)


def code_in_pickle(value: Any, name: str) -> list[Any]:
    """The functions, classes and modules that a pickle of `value` holds. `name` is for the error."""
    found = []

    class Listing(WorkloadPickler):
        def persistent_id(self, value: Any) -> int | None:
            return None if private.memory_of(value) is None else 0

        def reducer_override(self, value: Any) -> Any:
            if issubclass(type(value), FunctionType | type | ModuleType):
                found.append(value)
            return super().reducer_override(value)

    with refusing(f"{name} cannot be pickled"):
        Listing(SimpleNamespace(write=id)).dump(value)
    return found


def special_recipe(value: Any) -> tuple[Any, ...] | None:
    """How to pickle what its library would refuse, or would pickle as something else. None for anything else."""
    kind = type(value)
    if kind.__name__ == "ConvertOutputsToFp32":
        # Accelerate forbids pickling this, to keep mixed precision out of checkpoints. We want it kept.
        return kind, (value.model_forward,)
    if kind.__name__ == "GradientState" and "_dataloader_references_ref" in vars(value):
        # Accelerate's optimizer knows every loader that was left before its end. A trial reads from none.
        return object.__new__, (kind,), vars(value) | {"_dataloader_references_ref": [None]}
    if issubclass(kind, torch.optim.Optimizer) and kind.__getstate__ is torch.optim.Optimizer.__getstate__:
        # Torch would leave out its hooks, and whatever a subclass has added.
        return object.__new__, (kind,), vars(value)
    return _parameter_of_subclass(value)


def with_tracing_marks(code: Any, recipe: Any) -> Any:
    """Dynamo knows what `allow_in_graph` was given by its id, which a rebuilt function or class does not have."""
    if isinstance(recipe, tuple) and len(recipe) == 6 and private.is_allowed_in_graph(code):
        return *recipe[:5], partial(_fill_and_allow, recipe[5])
    return recipe


def _fill_and_allow(fill: Callable[[Any, Any], None], code: Any, state: Any) -> None:
    fill(code, state)
    torch.compiler.allow_in_graph(code)


def _parameter_of_subclass(value: object) -> tuple[Any, ...] | None:
    """How to pickle one, since torch would make a plain parameter of it."""
    kind = type(value)
    if (
        kind is nn.Parameter
        or not issubclass(kind, nn.Parameter)
        or kind.__reduce_ex__ is not nn.Parameter.__reduce_ex__
    ):
        return None
    parameter = cast(nn.Parameter, value)
    arguments = (kind, parameter.data.as_subclass(Tensor), parameter.requires_grad)
    return nn.Parameter.__new__, arguments, vars(parameter) or None, None, None, _fill


class JobPickler:
    """Pickles the messages of one job. A callable backend stays one object on either side.

    Graphs are kept by backend, so without that each switch of a live job would compile everything again.
    """

    def __init__(self, in_worker: bool) -> None:
        self._in_worker = in_worker
        self._backends: dict[int, Callable[..., Any]] = {}

    def dumps(self, value: Any, *plans: Plan) -> bytes:
        backends = [settings.backend for plan in plans for settings in settings_of(plan)]
        named = {
            b: own for b in backends if isinstance(b, str) and (own := private.backend_registered_by_user(b))
        }
        self._backends |= {id(b): b for b in (*backends, *named.values()) if callable(b)}
        tokens, in_worker = {id(b): token for token, b in self._backends.items()}, self._in_worker

        class Sending(WorkloadPickler):
            def persistent_id(self, value: Any) -> Any:
                token = tokens.get(id(value))
                return token and (token, None if in_worker else cloudpickle.dumps(value))

        message = io.BytesIO()
        with refusing("The job's result cannot be pickled" if in_worker else "The plan cannot be pickled"):
            Sending(message).dump((value, named))
        return message.getvalue()

    def loads(self, message: bytes) -> Any:
        backends = self._backends

        class Receiving(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                token, pickled = reference
                if token not in backends:
                    backends[token] = pickle.loads(pickled)
                return backends[token]

        with refusing("The job cannot be unpickled"):
            value, named = Receiving(io.BytesIO(message)).load()
        for name, backend in named.items():
            private.register_backend_again(name, backend)
        return value


class WorkloadPickler(cloudpickle.Pickler):
    patched: tuple[Patch, ...] = ()
    """Until all is unpickled, a new process has the originals in these places."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._originals = {patch.original: patch.place for patch in self.patched if patch.original}
        self._patched_names = {str(patch) for patch in self.patched}

    def reducer_override(self, value: Any) -> Any:
        if method := method_compiled_in(value):
            return operator.getitem, ((method,), 0)
        if isinstance(value, FunctionType | type | BuiltinFunctionType):
            return with_tracing_marks(value, self._reduce_code(value))
        if is_cache_to_send(value):
            return reduce_cached_function(value)
        if type(value) is CellType:
            return reduce_cell(value)
        if isinstance(value, ModuleType) and type(value) is not ModuleType and _is_imported(value):
            return import_module, (value.__name__,)  # Such as torch.backends.cudnn: cloudpickle refuses it.
        if type(value) is weakref.ref and isinstance(value(), nn.Module | torch.optim.Optimizer):
            return weakref.ref, (value(),)  # As a scheduler leaves on its optimizer.
        return special_recipe(value) or super().reducer_override(value)

    def _reduce_code(self, code: Any) -> Any:
        if self._originals and (place := self._originals.get(describe(code))):
            return _original_at, place
        is_misnamed = f"{code.__module__}.{code.__qualname__}" in self._patched_names
        if isinstance(code, type) and is_misnamed:
            return cloudpickle.cloudpickle._dynamic_class_reduce(code)
        recipe = super().reducer_override(code)
        if not isinstance(code, FunctionType) or (recipe is NotImplemented and not is_misnamed):
            return recipe
        home = sys.modules.get(module_of(code))
        if is_users(code) or home is None or vars(home) is not code.__globals__:
            recipe = self._dynamic_function_reduce(code)
            recipe[2][1]["__globals__"].update(
                globals_used_by(code) if "globals" in code.__code__.co_names else {}
            )
            return recipe
        # A library's function has to see its library's own variables, such as a registry or a ContextVar.
        state: tuple[Any, ...] = ({}, code.__defaults__, code.__kwdefaults__, vars(code), {})
        return reduce_function(code, code.__code__, home, list(code.__closure__ or ()), state)


def _original_at(holder: Holder, name: str) -> Any:
    import_module(holder[0])
    return contents_of(holder_at(holder))[name]


def _is_in_no_file(cached_lines: tuple[Any, ...]) -> bool:
    return len(cached_lines) == 4 and cached_lines[1] is None  # It has no modification time.


def _is_imported(module: ModuleType) -> bool:
    return sys.modules.get(module.__name__) is module


def _fill(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, NotTransferable) or ran_out_of_memory(error):
            raise
        raise full_disk(error) or NotTransferable(f"{problem} ({type(error).__name__}: {error}).") from error
