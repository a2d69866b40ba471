"""The private parts of `nn.Module` and of the wrappers that torch puts around one."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from itertools import chain
from types import FunctionType, MethodType
from typing import Any, cast

from torch import Tensor, nn

_MARK = "_dynamo_static_input_type"
REPLICATE = "_replicate_for_data_parallel"
"""The method that makes `DataParallel`'s shallow copies."""
CALL_IMPLS = ("_call_impl", "_compiled_call_impl")
"""Where a call of a module goes before its hooks run: to the second, if `Module.compile()` has set that."""
BASE_CALL = "_wrapped_call_impl"
"""The method that chooses between them, after a class's own `__call__`."""


class ComputedChildren(nn.Module):
    """A module that registers no children, and is asked for them each time."""

    def present_children(self) -> dict[str, nn.Module]:
        raise NotImplementedError

    @property
    def _modules(self) -> Any:
        return self.present_children()

    @_modules.setter
    def _modules(self, _: object) -> None:
        vars(self)["_modules"] = {}  # Torch reads this one when an attribute is set.

    def __getattr__(self, name: str) -> Any:
        is_built = "_modules" in vars(self) and not name.startswith("__")
        found = self.present_children().get(name) if is_built else None
        return super().__getattr__(name) if found is None else found


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Like `named_children()`, but a child held under two names appears under both."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def child(module: nn.Module, name: str) -> nn.Module | None:
    """Without the wrapper of `torch.compile`, as in a path."""
    found = module._modules[name] if name in module._modules else None  # noqa: SIM401 - a scripted one has no `get`
    return None if found is None else without_compile_wrapper(found)


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's own parameters and buffers, several times faster than the public iterators."""
    slots = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in slots if tensor is not None]


def saved_tensors_of(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Those of `own_tensors` that belong in a state dict. The others are often caches, which grow with the inputs."""
    return [(name, t) for name, t in own_tensors(module) if name not in module._non_persistent_buffers_set]


def is_compile_wrapper(module: nn.Module) -> bool:
    # Importing Dynamo takes seconds, and no wrapper can exist before it is imported.
    wrapper_class = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return isinstance(module, wrapper_class)


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    while is_compile_wrapper(module):
        module = cast(Any, module)._orig_mod
    return module


def is_compiled(module: nn.Module) -> bool:
    """Whether this is what `torch.compile(module)` returns, or had `Module.compile()` called."""
    return is_compile_wrapper(module) or module._compiled_call_impl is not None


def is_suspended(module: nn.Module) -> bool:
    """Whether `compile_suspended` is making this wrapper of `torch.compile` run eager."""
    return is_compile_wrapper(module) and vars(module).get("forward") == cast(Any, module)._orig_mod.__call__


def without_monitor_wrappers(compiled: Any) -> Any:
    """What `Module.compile()` has set is a function. A monitor puts methods around it."""
    while type(compiled) is MethodType and hasattr(compiled, "__wrapped__"):
        compiled = compiled.__wrapped__
    return compiled


def method_compiled_in(value: object) -> Any:
    """The module's method inside `model.forward = torch.compile(model.forward)`; None for anything else."""
    marks = vars(value) if type(value) is FunctionType else {}
    # `functools.wraps` copies these marks onto whatever wraps the compiled function.
    if marks.get("_torchdynamo_disable") or marks.get("_torchdynamo_wrapper_id", id(value)) != id(value):
        return None
    method = marks.get("_torchdynamo_orig_callable")
    if type(method) is FunctionType and method.__globals__.get("__name__") == "torch._dynamo.external_utils":
        method = inspect.getclosurevars(method).nonlocals.get(
            "fn"
        )  # A stock layer's gets a frame of its own.
    return method if isinstance(getattr(method, "__self__", None), nn.Module) else None


def inside_torch_wrapper(module: nn.Module) -> nn.Module | None:
    """The module inside a checkpoint or FSDP1 wrapper."""
    # A scripted module's `_modules` has no `get`.
    for name in ("_checkpoint_wrapped_module", "_fsdp_wrapped_module"):
        if name in module._modules:
            return module._modules[name]
    return None


@contextmanager
def compile_suspended(module: nn.Module) -> Iterator[None]:
    """Makes a module for which `is_compiled` holds run eager."""
    attributes = vars(module)
    if is_compile_wrapper(module):
        name, eager = "forward", cast(Any, module)._orig_mod.__call__
    else:
        name, eager = "_compiled_call_impl", None
    compiled, attributes[name] = attributes[name], eager
    compiled = without_monitor_wrappers(compiled) if eager is None else compiled
    try:
        yield
    finally:
        if attributes.get(name) is eager:
            attributes[name] = compiled


def compiled_methods(module: nn.Module) -> list[str]:
    """As after `vae.decode = torch.compile(vae.decode)`. A plan wraps `forward`, so that is left out."""
    names = (name for name, value in vars(module).items() if method_compiled_in(value))
    return [name for name in names if name not in ("forward", "_forward", *CALL_IMPLS)]


@contextmanager
def method_compile_suspended(module: nn.Module, name: str) -> Iterator[None]:
    attributes = vars(module)
    compiled = attributes[name]
    eager = attributes[name] = method_compiled_in(compiled)
    try:
        yield
    finally:
        if attributes.get(name) is eager:
            attributes[name] = compiled


def around_scripting(context: Callable[[nn.Module], AbstractContextManager[Any]]) -> None:
    """From now on, TorchScript reads each model inside `context(model)`.

    `__prepare_scriptable__` would not do: torch puts what that returns into the user's own model. The patch goes
    with TorchScript.
    """
    recursive: Any = sys.modules.get("torch.jit._recursive")
    usual = getattr(recursive, "create_script_module", None)
    if usual is None or getattr(usual, "compile_explorer_context", None) is context:
        return  # Torch is dropping TorchScript. One that scripts in another way raises on a plan's `forward`.

    @wraps(usual)
    def create_script_module(nn_module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with context(nn_module):
            return usual(nn_module, *args, **kwargs)

    vars(create_script_module)["compile_explorer_context"] = context
    recursive.create_script_module = create_script_module


def hooks(module: nn.Module) -> Iterator[Any]:
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return chain.from_iterable(table.values() for table in tables)


@contextmanager
def without_lasting_marks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Dynamo marks the parameters and buffers that it traces, and a pickle would keep that mark."""
    parts = [part for module in modules for part in module.modules()]
    marked = {id(tensor) for part in parts for _, tensor in own_tensors(part) if _MARK in vars(tensor)}
    try:
        yield
    finally:
        for part in parts:
            for _, tensor in own_tensors(part):
                if id(tensor) not in marked:
                    vars(tensor).pop(_MARK, None)


def hooked_parts(module: object) -> tuple[str, ...]:
    """The paths of the modules below it that have hooks on their calls."""
    parts = module.named_modules() if isinstance(module, nn.Module) else ()
    return tuple(path for path, part in parts if path and _has_hooks(part))


def has_hooks_at(module: nn.Module, paths: Iterable[str]) -> bool:
    try:
        return all(_has_hooks(module.get_submodule(path)) for path in paths)
    except AttributeError:  # That part has been removed.
        return False


def _has_hooks(module: nn.Module) -> bool:
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return any(tables)
