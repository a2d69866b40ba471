"""A second model over the same weights, with a plan on it."""

import copy
import inspect
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from compile_explorer.errors import ModelError
from compile_explorer.plans.plan import Plan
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
    modules = dict(held.named_modules())
    shared: dict[int, Any] = {}
    for path, module in modules.items():
        _refuse_closure_over(module, path)
        tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values())
        shared |= {id(tensor): tensor for tensor in tensors if isinstance(tensor, Tensor)}
        # A hook that is some recorder's method must go on reporting to that recorder.
        owners = (hook.__self__ if isinstance(hook, MethodType) else hook for hook in private.hooks(module))
        shared |= {id(owner): owner for owner in owners if not isinstance(owner, nn.Module | partial)}
    try:
        duplicate = copy.deepcopy(model, shared)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ModelError(
            f"The model cannot be copied ({error}). Use ce.apply, which works in place."
        ) from error
    originals[duplicate] = model
    apply(duplicate, plan)
    return duplicate


def _refuse_closure_over(module: nn.Module, path: str) -> None:
    """Copying rebinds methods and partials, but a closure would go on calling the original."""
    forward = vars(module).get("forward")
    if isinstance(forward, FunctionType):
        held = inspect.getclosurevars(forward).nonlocals.values()
        if any(module is value or module is getattr(value, "__self__", None) for value in held):
            raise ModelError(
                f"The forward of {path or 'the model'!r} was replaced by a closure over that module, so a copy "
                "would still run the original. Use ce.apply, which works in place."
            )
