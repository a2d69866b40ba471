"""A plain function as a region."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from compile_explorer.errors import ModelError, PlanError
from compile_explorer.plans.dimensions import check_names
from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import require_plan
from compile_explorer.runtime.backends import check_settings, default_device
from compile_explorer.runtime.plan_context import PlanContext
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.torch_private.enclosing import never_compile, tell_if_traced
from compile_explorer.torch_private.support import require_frame_hook


class CompiledFunction:
    """Calls the function compiled, with the fallback and the status of a region."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], plan: Plan) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._context = PlanContext(plan)
        self._runner = None
        if (settings := plan.function_settings) is not None:
            require_frame_hook()
            from compile_explorer.runtime.region import RegionRunner  # It imports that hook.

            device = default_device()
            check_settings(settings, device)
            check_names(settings.dimensions, [(self._name, function)])
            owner = function if isinstance(function, FunctionType) else self
            self._runner = RegionRunner(
                self._name, function, settings, self._context, owner=owner, variant="", device=device
            )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._runner is None:
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            tell_if_traced(self._runner)
            return self.__wrapped__(*args, **kwargs)
        return self._runner.run(args, kwargs)

    @property
    def compilations(self) -> int:
        """Grows with each call that compiles."""
        return self._context.compilations

    def status(self) -> RegionStatus:
        if self._runner is None:
            return RegionStatus(self._name, "no_graph", "The plan has no settings for functions.")
        self._context.try_remedies()
        return self._runner.status()

    def __get__(self, instance: object, cls: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        if getattr(sys.modules.get(self.__module__), self._name, None) is self:
            return str(self._name)
        return functools.partial, (self.__wrapped__,)


def compile_function(
    function: Callable[..., Any], plan: Plan | None = None, **settings: Any
) -> CompiledFunction:
    """Compiles with these settings, or with a plan's settings for functions; a plan without any means eager."""
    if isinstance(function, CompiledFunction):
        function = function.__wrapped__
    if isinstance(function, nn.Module):
        raise ModelError("compile_function takes a plain function. For a module, use ce.apply(module, plan).")
    if not callable(function):
        raise ModelError(f"compile_function takes a function, but got a {type(function).__name__}.")
    if plan is None:
        return CompiledFunction(function, Plan().compile_functions(**settings))
    if settings:
        raise PlanError("Give compile_function either a plan or settings, not both.")
    return CompiledFunction(function, require_plan(plan))


never_compile(CompiledFunction.__call__)
