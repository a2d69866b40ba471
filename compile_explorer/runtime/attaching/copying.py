"""Keeping what we have put on a module out of its copies, pickles and scripted forms, so that each runs itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import nn

from compile_explorer.runtime.attaching.forward_wrapper import ForwardWrapper, is_rebound
from compile_explorer.torch_private.modules import REPLICATE, around_scripting

UNDER_HOOK = "_old_forward"
"""Where accelerate keeps the `forward` that its hook wraps, and whence it puts that back."""
_UNDER_AUTOCAST = "_original_forward"
WRAPPER_MARK = "compile_explorer_wrapper"
"""Marks a monitor's wrapper. It holds the wrapper, since `wraps` copies marks, what that hides, and its listeners."""
_NO_MARK: tuple[Any, Any, Any] = (None, None, None)
_COPYING_METHODS = ("__getstate__", REPLICATE)


def keep_out_of_copies(module: nn.Module) -> Callable[[], None]:
    """Gives the function that ends it. A plan and a monitor may each ask."""
    around_scripting(_set_aside)
    attributes, asker = vars(module), object()
    for name in _COPYING_METHODS:
        if type(copier := attributes.setdefault(name, _Copier(module, name))) is _Copier:
            copier.askers.add(asker)

    def release() -> None:
        for name in _COPYING_METHODS:
            if type(copier := attributes.get(name)) is _Copier:
                copier.askers.discard(asker)
                if not copier.askers:
                    del attributes[name]

    return release


class _Copier:
    """Replaces a method that copies the module's attributes."""

    __slots__ = ("_module", "_name", "askers")

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module = module
        self._name = name
        self.askers: set[object] = set()

    def __call__(self) -> Any:
        copied = getattr(type(self._module), self._name)(self._module)
        if isinstance(copied, nn.Module):
            copied.__dict__ = _without_ours(vars(copied))
        return _without_ours(copied) if isinstance(copied, dict) else copied

    def __reduce__(self) -> tuple[Any, ...]:
        """For a class that copies its attributes by other means."""
        return getattr, (self._module, self._name)


def take_out(wrapper: ForwardWrapper, attributes: dict[str, Any]) -> None:
    if is_rebound(attributes.get("forward"), wrapper):
        attributes["forward"] = wrapper
    if attributes.get("forward") is wrapper and wrapper.on_class_change:
        del attributes["forward"]
    for name in ("forward", UNDER_HOOK, _UNDER_AUTOCAST):
        if attributes.get(name) is wrapper:
            attributes[name] = wrapper.__wrapped__


@contextmanager
def _set_aside(model: nn.Module) -> Iterator[None]:
    """TorchScript compiles the source of a module's methods, in the globals of their functions."""
    ours: list[tuple[dict[str, Any], dict[str, Any]]] = []
    try:
        for attributes in map(vars, model.modules()):
            kept = _without_ours(attributes)
            taken = {name: value for name, value in attributes.items() if kept.get(name) is not value}
            ours.append((attributes, taken))
            for name in taken:
                if name in kept:
                    attributes[name] = kept[name]
                else:
                    del attributes[name]
        yield
    finally:
        for attributes, taken in ours:
            attributes.update(taken)


def _without_ours(attributes: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in attributes.items() if type(value) is not _Copier}
    for name in list(kept):
        while True:
            method = kept.get(name)
            function, shadowed, _ = (
                getattr(method, WRAPPER_MARK, _NO_MARK) if type(method) is MethodType else _NO_MARK
            )
            if type(method) is ForwardWrapper and name in ("forward", UNDER_HOOK):
                take_out(method, kept)
            elif function is None or function is not getattr(method, "__func__", None):
                break
            elif shadowed is None:
                del kept[name]
            else:
                kept[name] = shadowed
    return kept
