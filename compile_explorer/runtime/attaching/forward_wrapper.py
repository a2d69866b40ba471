"""The wrapper around a module's `forward`. It behaves as the bound method that it replaces would."""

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


class ForwardWrapper:
    """Like a bound method, it stays with one function. Where the class gets another, it has itself replaced."""

    # No `__dict__`, which `functools.wraps` would copy onto whatever wraps us later.
    __slots__ = (
        *("__name__", "__weakref__", "__wrapped__"),
        *("class_forward", "handler", "module", "on_class_change", "on_unbinding", "reached_through"),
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
        self.reached_through: object = None
        """What the module's `forward` was in the last call, if that was something that wraps this."""
        self.on_unbinding: Callable[[ForwardWrapper], None] = lambda wrapper: None
        """Told when `__func__` is taken, which refers to this only weakly."""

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
        forward = module.__dict__.get("forward")
        self.reached_through = None if forward is self else forward
        if is_outdated and forward is self and self.on_class_change:
            self.on_class_change()
        return handler.run(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        is_method = isinstance(self.__wrapped__, MethodType) and self.__wrapped__.__self__ is self.module
        if name == "__func__" and is_method:
            self.on_unbinding(self)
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
    """A `ForwardWrapper`'s `__func__`. Accelerate wraps and rebinds that, so a copy of the module runs itself.

    While the plan is on it has no `__wrapped__`, so that taking such wrappers off again stops here.
    """

    __slots__ = ("__name__", "_function", "_wrapper")

    def __init__(self, wrapper: ForwardWrapper) -> None:
        self.__name__ = "forward"
        self._function = wrapper.__wrapped__.__func__  # type: ignore[attr-defined]
        self._wrapper = weakref.ref(wrapper)  # Copies hold us too, and must not keep the original alive.

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        wrapper = self._wrapper()
        if wrapper is not None and wrapper.module is module:
            return wrapper(*args, **kwargs)
        return self._function(module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        wrapper = self._wrapper()
        if name == "__wrapped__" and (wrapper is None or wrapper.handler is None):
            return self._function
        raise AttributeError(f"A module's forward has no attribute {name!r}")

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._function,), 0)


def is_rebound(forward: Any, wrapper: ForwardWrapper) -> bool:
    """Whether `forward` is what accelerate leaves of `wrapper` when it takes its own off."""
    return isinstance(forward, MethodType) and wrapper_behind(forward.__func__) is wrapper


def wrapper_behind(function: Any) -> ForwardWrapper | None:
    """The one whose `__func__` this is."""
    return function._wrapper() if isinstance(function, _Unbound) else None


def leads_to(forward: Any, wrapper: ForwardWrapper) -> bool:
    """Whether `forward` claims to wrap `wrapper`."""
    inner = forward.__func__ if isinstance(forward, MethodType) else forward
    inner = inspect.unwrap(inner, stop=lambda link: link is wrapper)
    return inner is wrapper or wrapper_behind(inner) is wrapper


never_compile(ForwardWrapper.__call__)
never_compile(_Unbound.__call__)
