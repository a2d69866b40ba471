"""Hearing of the calls of one method of one module, without changing what they do."""

import weakref
from collections.abc import Callable
from functools import wraps
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import nn

from compile_explorer.runtime.attaching.copying import GATE_MARK, keep_out_of_copies
from compile_explorer.torch_private.enclosing import never_compile
from compile_explorer.torch_private.modules import BASE_CALL, CALL_IMPLS


class Listener(Protocol):
    """Its methods never raise, and are passed to `never_compile`."""

    def enter(self, module: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def leave(self, entered: Any, output: Any) -> None:
        """`entered` is what `enter` gave. `output` is None where the call raised."""


def open_gate(module: nn.Module, name: str, listener: Listener) -> Callable[[], None]:
    """Gives the function that closes it. A gate that has been wrapped since then stays, and passes calls on."""
    attributes = vars(module)
    shadowed = attributes.get(name)
    inner = getattr(module, name)
    listening: list[Listener] = [listener]

    # A method, so that a copy which we never hear of binds it to itself.
    @wraps(shadowed or getattr(type(module), name))
    def gate(called: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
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

    never_compile(gate, callees_too=False)
    setattr(gate, GATE_MARK, (gate, shadowed, listening))
    attributes[name] = method = MethodType(gate, module)
    release = keep_out_of_copies(module)

    def close() -> None:
        listening.clear()
        release()
        if attributes.get(name) is method:
            if (earlier := _without_closed_gates(shadowed)) is None:
                del attributes[name]
            else:
                attributes[name] = earlier

    return close


def _without_closed_gates(method: Any) -> Any:
    while type(method) is MethodType and (mark := getattr(method, GATE_MARK, None)):
        function, shadowed, listening = mark
        if listening or function is not method.__func__:
            break
        method = shadowed
    return method


def open_class_gate(owner: object, name: str, listener: Listener) -> Callable[[], None]:
    """The same for a pipeline's `__call__`, which Python looks up on the class."""
    cls = type(owner)
    shadowed, inner = vars(cls).get(name), getattr(cls, name)
    watched, heard_by = [id(owner)], weakref.ref(listener)  # The class must keep no model alive.

    @wraps(inner)
    def gate(called: object, /, *args: Any, **kwargs: Any) -> Any:
        if id(called) not in watched or (listener := heard_by()) is None:
            return inner(called, *args, **kwargs)
        output, entered = None, listener.enter(called, name, args, kwargs)
        try:
            output = inner(called, *args, **kwargs)
            return output
        finally:
            listener.leave(entered, output)

    setattr(cls, name, gate)

    def close() -> None:
        watched.clear()
        if vars(cls).get(name) is gate:
            if shadowed is None:
                delattr(cls, name)
            else:
                setattr(cls, name, shadowed)

    return close


def without_class_gate(attribute: Any) -> Any:
    """A copy of the class has no use for the monitor's wrapper."""
    while type(attribute) is FunctionType and attribute.__globals__ is globals():
        attribute = vars(attribute)["__wrapped__"]
    return attribute
