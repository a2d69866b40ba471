"""The private parts of torch and transformers that measuring needs."""

import ctypes
import importlib
import sys
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, NoneType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from compile_explorer.errors import TrialError
from compile_explorer.torch_private.support import TESTED_TORCH

MADE_BY_METACLASS = ("_backward_cls",)
"""Each subclass of `autograd.Function` gets one, which leads back to it."""
CONFIGS = (
    *("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config"),
    *("torch.compiler.config", "torch.fx.experimental._config"),
)
_ADDRESS_MARK, _HAD_ADDRESS_MARK = "_dynamo_static_input_type", "_original_has_static_address"
_MARK_PREFIXES = ("_dynamo_", "_has_dynamo_", "_specialize_on")


def unknown_torch(problem: str) -> TrialError:
    return TrialError(
        f"A trial on torch {torch.__version__} might not run your program as it is ({problem}). Trials work on "
        f"torch {TESTED_TORCH}: install one of those, or a newer compile_explorer."
    )


@contextmanager
def empty_compile_caches() -> Iterator[None]:
    """Or a plan would look cheap because an earlier trial had paid for it. The user's own cache is not touched.

    A new folder is not enough, since Inductor also caches in memory.
    """
    from torch._inductor.utils import fresh_cache

    with tempfile.TemporaryDirectory(prefix="compile-explorer-", ignore_cleanup_errors=True) as folder:
        caches = fresh_cache(dir=folder, delete=False)
        caches.__enter__()
        try:
            yield
        finally:
            # Told of an error, it would log that the folder has been kept.
            caches.__exit__(None, None, None)


def forget_loaded_code() -> None:
    """Empty Inductor's caches in memory, and keep those on disk. Compiled functions go on working."""
    from torch._inductor.utils import clear_caches

    clear_caches()


def reset_compiler() -> None:
    """Drop everything that this process has compiled. Never call it in the user's process."""
    from torch._dynamo.guards import CheckFunctionManager
    from torch._subclasses.fake_tensor import FakeTensorMode

    torch.compiler.reset()
    FakeTensorMode.cache_clear()
    # Each guard waits for the object that it names to die, and a class or function never does.
    for finalizer, info in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        method = getattr(info.func, "func", info.func)
        if isinstance(getattr(method, "__self__", None), CheckFunctionManager):
            finalizer.detach()


def active_modes() -> list[str]:
    """The classes of this thread's function and dispatch modes, but for that of the default device."""
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    modes = (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack())
    return [type(mode).__name__ for mode in modes if not isinstance(mode, DeviceContext)]


def own_shape_history() -> Any:
    """A context in which Dynamo knows of no size that has changed before, and after which it forgets the new ones."""
    from torch._dynamo import pgo

    return patch.multiple(pgo, _CODE_STATE=None, _INIT_CODE_STATE=None)


def changed_compiler_configs() -> dict[str, dict[str, Any]]:
    """What the user has set in this thread, by config module."""
    # One that is not imported, or only just being imported by another thread, has its defaults.
    loaded: list[Any] = [m for m in map(sys.modules.get, CONFIGS) if type(m) not in (NoneType, ModuleType)]
    try:
        changes = {module.__name__: module._get_dict(skip_default=True) for module in loaded}
    except (AttributeError, TypeError) as error:
        raise unknown_torch(f"its compiler settings cannot be read: {error}") from error
    return {name: values for name, values in changes.items() if values}


@contextmanager
def compiler_configs(changes: dict[str, dict[str, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, values in changes.items():
            stack.enter_context(importlib.import_module(name).patch(values))
        yield


def eager_random_numbers() -> Any:
    """A context in which Inductor's graphs draw eager's random numbers, and Dynamo leaves NumPy's to NumPy."""
    return compiler_configs(
        {
            "torch._inductor.config": {"fallback_random": True},
            "torch._dynamo.config": {"use_numpy_random_stream": True},
        }
    )


def backend_registered_by_user(name: str) -> Callable[..., Any] | None:
    """The backend of that name, unless a new process would know it too."""
    registry = sys.modules.get("torch._dynamo.backends.registry")
    if registry is None or registry._BACKENDS.get(name) is not None:
        return None
    backend: Callable[..., Any] | None = registry._COMPILER_FNS.get(name)
    built_in = ("eager", "inductor", "cudagraphs", "ts", "tvm", "openxla", "aot_ts")
    return None if name in built_in else backend


def register_backend_again(name: str, backend: Callable[..., Any]) -> None:
    from torch._dynamo.backends import registry

    # Loading the built-in backends later would find their names taken.
    registry._lazy_import()
    registry._BACKENDS[name] = None
    registry._COMPILER_FNS[name] = backend


def is_allowed_in_graph(code: object) -> bool:
    rules = sys.modules.get("torch._dynamo.trace_rules")
    return rules is not None and id(code) in rules._allowed_callable_ids


def allow_cuda_graphs_in_this_thread() -> None:
    """In torch 2.11 they only work in the thread that first imported them. 2.13 does this by itself."""
    from torch._inductor import cudagraph_trees

    for name, empty in (("tree_manager_containers", {}), ("tree_manager_locks", defaultdict(threading.Lock))):
        if not hasattr(cudagraph_trees.local, name):
            setattr(cudagraph_trees.local, name, empty)
            _share_with_autograds_threads(name, empty)


def _share_with_autograds_threads(name: str, value: object) -> None:
    references = sys.getrefcount(value)
    torch._C._stash_obj_in_tls(name, value)
    if sys.getrefcount(value) == references:  # Torch 2.11 takes none, yet drops one when the thread ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def memory_of(value: object) -> torch.UntypedStorage | None:
    """For what a tensor gives a pickler in place of its values; None for anything else."""
    if type(value) is torch.TypedStorage:
        return value._untyped_storage
    return value if type(value) is torch.UntypedStorage else None


def storage_like(original: Any, memory: torch.UntypedStorage) -> Any:
    if isinstance(original, torch.UntypedStorage):
        return memory
    return torch.TypedStorage(wrap_storage=memory, dtype=original.dtype, _internal=True)


def with_shape_marks_of(source: Tensor, copy: Tensor) -> Tensor:
    """`mark_dynamic` and its kin leave attributes on a tensor. One that promises an address is only noted."""
    if copy is not source:
        if not vars(source).keys().isdisjoint((_ADDRESS_MARK, _HAD_ADDRESS_MARK)):
            setattr(copy, _HAD_ADDRESS_MARK, True)
        for name, value in vars(source).items():
            if name.startswith(_MARK_PREFIXES) and name != _ADDRESS_MARK:
                setattr(copy, name, value.copy() if isinstance(value, set | dict) else value)
    return copy


def with_address_mark_of(source: Tensor, fake: Tensor) -> Tensor:
    """A fake tensor stands for the user's own, so it is marked if that one is, of which `source` may be a copy."""
    if mark := vars(source).get(_ADDRESS_MARK, _HAD_ADDRESS_MARK in vars(source) and "unguarded"):
        setattr(fake, _ADDRESS_MARK, mark)
    return fake


class WriteGuard(TorchDispatchMode):
    """Calls `before_write(tensor)` ahead of each operator that writes to an argument."""

    supports_higher_order_operators = True

    def __init__(self, before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments if hasattr(func, "_schema") else ()):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                for held in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(held, Tensor):
                        self._before_write(held)
        return func(*args, **kwargs)


def cpu_allocations(work: Callable[[], object]) -> list[int]:
    """The bytes that `work` allocates (positive) and frees (negative) for CPU tensors, in order."""
    if hasattr(torch.autograd, "_enable_profiler_legacy"):
        return _legacy_cpu_allocations(work)
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        work()
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def _legacy_cpu_allocations(work: Callable[[], object]) -> list[int]:
    """The older profiler is deprecated, but unlike Kineto it prints nothing into the user's notebook."""
    from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

    only_memory = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(only_memory)
    try:
        work()
    finally:
        threads: Any = torch.autograd._disable_profiler_legacy()
    return [
        event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc"
    ]


def register_recordable_outputs(model: nn.Module) -> None:
    """transformers does this in `__init__`, so an unpickled model would return no hidden states."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    registry: Any = getattr(capturing, "_CAN_RECORD_REGISTRY", None)
    for module in model.modules() if registry is not None else ():
        if hasattr(module, "_can_record_outputs"):
            dict.__setitem__(registry, str(type(module)), module._can_record_outputs)
