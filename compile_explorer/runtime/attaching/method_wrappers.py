"""Seeing the calls of a method, without changing what they do.

The wrapper is a real function, unlike a plan's `ForwardWrapper`: `torch.compile` skips a function's frame, and would
trace any other callable into its graph.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import nn

from compile_explorer.runtime.attaching.copying import WRAPPER_MARK, keep_out_of_copies
from compile_explorer.torch_private.enclosing import never_compile
from compile_explorer.torch_private.modules import BASE_CALL, CALL_IMPLS
from compile_explorer.torch_private.patching import replaced


class Listener(Protocol):
    """Its methods never raise, and are passed to `never_compile`."""

    def enter(self, module: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def leave(self, entered: Any, output: Any) -> None:
        """`entered` is what `enter` gave. `output` is None where the call raised."""


def listened_to(
    function: Callable[..., Any],
    name: str,
    listeners: Mapping[int, Listener | None],
    for_others: Listener | None = None,
) -> Callable[..., Any]:
    """`function` as the method `name`. `listeners` go by the id of the object that it is called on."""

    @wraps(function)
    def wrapper(called: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_dynamo_compiling()
            or (listener := listeners.get(id(called), for_others)) is None
        ):
            return function(called, *args, **kwargs)
        output, entered = None, listener.enter(called, name, args, kwargs)
        try:
            if not listeners and name in CALL_IMPLS:
                # A change of plan has just taken this wrapper off, and may have set `Module.compile()` aside.
                output = getattr(called, BASE_CALL)(*args, **kwargs)
            else:
                output = function(called, *args, **kwargs)
            return output
        finally:
            listener.leave(entered, output)

    never_compile(wrapper, callees_too=False)
    return wrapper


def wrap_method(module: nn.Module, name: str, listener: Listener) -> Callable[[], None]:
    """Gives the function that takes the wrapper off. If that has been wrapped since, it stays and passes calls on."""
    attributes, listeners = vars(module), {id(module): listener}
    shadowed: Any = attributes.get(name)

    def of_instance(called: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if called is module:
            return shadowed(*args, **kwargs)
        return getattr(type(called), name)(called, *args, **kwargs)

    never_compile(of_instance, callees_too=False)
    function = wraps(shadowed)(of_instance) if shadowed else getattr(type(module), name)
    wrapper = listened_to(function, name, listeners)
    vars(wrapper).update({"__wrapped__": shadowed or function, WRAPPER_MARK: (wrapper, shadowed, listeners)})
    # A method, so that any copy of the module binds it to itself.
    attributes[name] = method = MethodType(wrapper, module)
    release = keep_out_of_copies(module)

    def close() -> None:
        listeners.clear()
        release()
        if attributes.get(name) is method:
            if (earlier := _without_unused_wrappers(shadowed)) is None:
                del attributes[name]
            else:
                attributes[name] = earlier

    return close


def _without_unused_wrappers(method: Any) -> Any:
    while type(method) is MethodType and (mark := getattr(method, WRAPPER_MARK, None)):
        function, shadowed, listeners = mark
        if listeners or function is not method.__func__:
            break
        method = shadowed
    return method


@contextmanager
def wrapped_on_class(owner: object, name: str, listener: Listener) -> Iterator[None]:
    """For a pipeline's `__call__`, which Python looks up on the class."""
    listeners = weakref.WeakValueDictionary({id(owner): listener})  # The class must keep no model alive.
    with replaced(type(owner), name, listened_to(getattr(type(owner), name), name, listeners)):
        try:
            yield
        finally:
            listeners.clear()


def without_class_wrapper(attribute: Any) -> Any:
    """A copy of the class has no use for the monitor's wrapper."""
    while type(attribute) is FunctionType and attribute.__globals__ is globals():
        attribute = vars(attribute)["__wrapped__"]
    return attribute
