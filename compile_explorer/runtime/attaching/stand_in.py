"""What stands in for a module's `forward`, and behaves as the bound method that it replaces would."""

import inspect
import operator
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, Protocol

import torch
from torch import nn

from compile_explorer.torch_private.enclosing import never_compile, tell_if_traced

_FUNCTION_ATTRIBUTES = {
    "__annotations__",
    "__code__",
    "__defaults__",
    "__globals__",
    "__kwdefaults__",
    "__qualname__",
}


class Handler(Protocol):
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def traced(self) -> None:
        """An enclosing `torch.compile` has taken the module into its own graph."""


class StandIn:
    """Like a bound method, it stays with one function. Where the class gets another, it has itself replaced."""

    # No `__dict__`, which `functools.wraps` would copy onto whatever wraps us later.
    __slots__ = (
        *("__name__", "__weakref__", "__wrapped__"),
        *("class_forward", "handler", "module", "on_class_change", "reached_through"),
    )

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], on_class_change: Callable[[], None] | None
    ) -> None:
        """`on_class_change` is for a `forward` that came from the class."""
        self.__name__ = "forward"
        self.__wrapped__ = forward
        self.module = module
        self.handler: Handler | None = None
        """Without one, calls are only passed on."""
        self.on_class_change = on_class_change
        self.class_forward = type(module).forward if on_class_change else None
        self.reached_through: object = self
        """What the module's `forward` was in the last call: this, or something that wraps it."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        handler, module = self.handler, self.module
        if handler is None:
            return self.__wrapped__(*args, **kwargs)
        is_outdated = self.class_forward is not None and type(module).forward is not self.class_forward
        if torch.compiler.is_dynamo_compiling():
            tell_if_traced(handler)
            if is_outdated and module.forward is self:
                return type(module).forward(module, *args, **kwargs)
            return self.__wrapped__(*args, **kwargs)
        self.reached_through = module.__dict__.get("forward")
        if is_outdated and self.reached_through is self and self.on_class_change:
            self.on_class_change()
        return handler.run(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        is_method = isinstance(self.__wrapped__, MethodType) and self.__wrapped__.__self__ is self.module
        if name == "__func__" and is_method:
            return _Unbound(self)
        if name in _FUNCTION_ATTRIBUTES or name == "__self__":
            return getattr(self.__wrapped__, name)
        raise AttributeError(f"A module's forward has no attribute {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are eager, and load without this package."""
        if self.on_class_change is None:
            return operator.getitem, ((self.__wrapped__,), 0)
        # The new module has no attributes yet at that point, so this finds its class's method.
        return getattr, (self.module, "forward")


class _Unbound:
    """A stand-in's `__func__`. Accelerate wraps that and binds it anew, so that a copy of the module runs itself.

    While the plan is on it has no `__wrapped__`, so that taking such wrappers off again stops here.
    """

    __slots__ = ("__name__", "_function", "_stand_in")

    def __init__(self, stand_in: StandIn) -> None:
        self.__name__ = "forward"
        self._function = stand_in.__wrapped__.__func__  # type: ignore[attr-defined]
        self._stand_in = weakref.ref(stand_in)  # Copies hold us too, and must not keep the original alive.

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        stand_in = self._stand_in()
        if stand_in is not None and stand_in.module is module:
            return stand_in(*args, **kwargs)
        return self._function(module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        stand_in = self._stand_in()
        if name == "__wrapped__" and (stand_in is None or stand_in.handler is None):
            return self._function
        raise AttributeError(f"A module's forward has no attribute {name!r}")

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._function,), 0)


def is_rebound(forward: Any, stand_in: StandIn) -> bool:
    """Whether `forward` is what accelerate leaves of the stand-in when it takes its wrappers off."""
    inner = getattr(forward, "__func__", None) if isinstance(forward, MethodType) else None
    return isinstance(inner, _Unbound) and inner._stand_in() is stand_in


def leads_to(forward: Any, stand_in: StandIn) -> bool:
    """Whether `forward` claims to wrap the stand-in."""
    inner = forward.__func__ if isinstance(forward, MethodType) else forward
    inner = inspect.unwrap(inner, stop=lambda link: link is stand_in)
    return inner is stand_in or (isinstance(inner, _Unbound) and inner._stand_in() is stand_in)


never_compile(StandIn.__call__)
never_compile(_Unbound.__call__)
