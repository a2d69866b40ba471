"""Hearing of the calls of one method of one module, without changing what they do."""

import weakref
from collections.abc import Callable
from functools import wraps
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import nn

from compile_explorer.runtime.attaching.copying import WRAPPER_MARK, keep_out_of_copies
from compile_explorer.torch_private.enclosing import never_compile
from compile_explorer.torch_private.modules import BASE_CALL, CALL_IMPLS


class Listener(Protocol):
    """Its methods never raise, and are passed to `never_compile`."""

    def enter(self, module: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def leave(self, entered: Any, output: Any) -> None:
        """`entered` is what `enter` gave. `output` is None where the call raised."""


def wrap_method(module: nn.Module, name: str, listener: Listener) -> Callable[[], None]:
    """Gives the function that takes the wrapper off. If that has been wrapped since, it stays and passes calls on."""
    attributes = vars(module)
    shadowed = attributes.get(name)
    inner = getattr(module, name)
    listening: list[Listener] = [listener]

    # A method, so that a copy which we never hear of binds it to itself.
    @wraps(shadowed or getattr(type(module), name))
    def wrapper(called: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if called is not module:
            return getattr(type(called), name)(called, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or not listening:
            return inner(*args, **kwargs)
        output, entered = None, listener.enter(module, name, args, kwargs)
        try:
            # A change of plan may just have set the user's `Module.compile()` aside, or brought it back.
            is_outdated = not listening and name in CALL_IMPLS
            output = (getattr(module, BASE_CALL) if is_outdated else inner)(*args, **kwargs)
            return output
        finally:
            listener.leave(entered, output)

    never_compile(wrapper, callees_too=False)
    setattr(wrapper, WRAPPER_MARK, (wrapper, shadowed, listening))
    attributes[name] = method = MethodType(wrapper, module)
    release = keep_out_of_copies(module)

    def close() -> None:
        listening.clear()
        release()
        if attributes.get(name) is method:
            if (earlier := _without_unused_wrappers(shadowed)) is None:
                del attributes[name]
            else:
                attributes[name] = earlier

    return close


def _without_unused_wrappers(method: Any) -> Any:
    while type(method) is MethodType and (mark := getattr(method, WRAPPER_MARK, None)):
        function, shadowed, listening = mark
        if listening or function is not method.__func__:
            break
        method = shadowed
    return method


def wrap_on_class(owner: object, name: str, listener: Listener) -> Callable[[], None]:
    """The same for a pipeline's `__call__`, which Python looks up on the class."""
    cls = type(owner)
    shadowed, inner = vars(cls).get(name), getattr(cls, name)
    watched, heard_by = [id(owner)], weakref.ref(listener)  # The class must keep no model alive.

    @wraps(inner)
    def wrapper(called: object, /, *args: Any, **kwargs: Any) -> Any:
        if id(called) not in watched or (listener := heard_by()) is None:
            return inner(called, *args, **kwargs)
        output, entered = None, listener.enter(called, name, args, kwargs)
        try:
            output = inner(called, *args, **kwargs)
            return output
        finally:
            listener.leave(entered, output)

    setattr(cls, name, wrapper)

    def close() -> None:
        watched.clear()
        if vars(cls).get(name) is wrapper:
            if shadowed is None:
                delattr(cls, name)
            else:
                setattr(cls, name, shadowed)

    return close


def without_class_wrapper(attribute: Any) -> Any:
    """A copy of the class has no use for the monitor's wrapper."""
    while type(attribute) is FunctionType and attribute.__globals__ is globals():
        attribute = vars(attribute)["__wrapped__"]
    return attribute
