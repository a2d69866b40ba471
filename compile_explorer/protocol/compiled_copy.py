"""A second model over the same weights, with a plan on it."""

import copy
import weakref
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from compile_explorer.errors import ModelError
from compile_explorer.plans.plan import Plan
from compile_explorer.protocol.cached_functions import is_cached_function
from compile_explorer.protocol.copier import Copier, same
from compile_explorer.protocol.reach import is_never_copied, variables_of
from compile_explorer.runtime.apply import apply, originals
from compile_explorer.structure.pipelines import Pipeline, as_module
from compile_explorer.torch_private import modules as private


def compiled_copy(model: nn.Module, plan: Plan) -> nn.Module:
    """The original stays as it is. `ce.applied_to(copy)` has the copy's `status()` and its `original`."""
    if isinstance(held := as_module(model), Pipeline):
        raise ModelError(
            f"compiled_copy takes one module. This {held.in_words()}: "
            "copy one of them, or use ce.apply, which takes the whole of it."
        )
    copier = _ModuleCopier(held)
    copier.dump(model)
    duplicate: nn.Module = copier.load()
    originals[duplicate] = model
    apply(duplicate, plan)
    return duplicate


class _ModuleCopier(Copier):
    """Tensors, classes and globals are shared. A function is copied only to make it call the copy's modules."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._modules = set(map(id, model.modules()))
        hooks = (hook for module in model.modules() for hook in private.hooks(module))
        owners = (hook.__self__ if isinstance(hook, MethodType) else hook for hook in hooks)
        # A hook that is some recorder's method must go on reporting to that recorder.
        self._recorders = {id(o) for o in owners if not isinstance(o, nn.Module | partial | FunctionType)}

    def is_shared(self, value: Any) -> bool:
        kind: Any = type(value)
        if kind in (FunctionType, weakref.ReferenceType, *weakref.ProxyTypes):
            return not self._leads_to_a_module(value, set())
        # The weights of a scripted module cannot be shared with a copy of it.
        is_scripted = issubclass(kind, getattr(torch.jit, "ScriptModule", ()))
        is_code = issubclass(kind, type | ModuleType | CodeType) or is_cached_function(value)
        is_constant = is_code or is_never_copied(kind)
        return issubclass(kind, Tensor) or is_scripted or is_constant or id(value) in self._recorders

    def instance(self, value: Any) -> Any:
        if not isinstance(value, fx.GraphModule):
            return super().instance(value)
        # A pickle of one is traced again from its source, which an exported graph does not survive.
        held = (*value.parameters(), *value.buffers())
        return same(copy.deepcopy(value, {id(tensor): tensor for tensor in held}))

    def enclosed_state(self, function: FunctionType) -> set[str]:
        held = variables_of(function, with_globals=False)
        return {name for name, value in held.items() if self._leads_to_a_module(value, {id(function)})}

    def uncopied(self, value: Any) -> NoReturn:
        raise ModelError(
            f"The model holds a {type(value).__name__}, which cannot be copied. Use ce.apply, which works in place."
        )

    def _leads_to_a_module(self, value: Any, seen: set[int]) -> bool:
        if id(value) in self._modules or id(value) in seen:
            return id(value) in self._modules
        seen.add(id(value))
        return any(self._leads_to_a_module(part, seen) for part in _parts(value))


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        return list(variables_of(value, with_globals=False).values())
    if kind is MethodType:
        return [value.__self__, value.__func__]
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind in weakref.ProxyTypes:
        return [value.__repr__.__self__]
    return [value()] if kind is weakref.ReferenceType else []
