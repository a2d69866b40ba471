"""Putting a stand-in on a module, and taking it off without a trace.

The module keeps its identity, its class, its keys and its hooks.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from torch import nn

from compile_explorer.runtime.attaching.stand_in import Handler, StandIn, leads_to
from compile_explorer.torch_private.modules import REPLICATE

_UNDER_HOOK = "_old_forward"
"""Where accelerate keeps the `forward` that its hook wraps, and whence it puts that back."""
_COPYING_METHODS = ("__getstate__", REPLICATE)

Reach = Literal["reached", "wrapped", "bypassed"]


class Attachment:
    def __init__(
        self,
        module: nn.Module,
        handler: Handler,
        owner: object,
        on_new_forward: Callable[[Callable[..., Any]], None] | None = None,
    ) -> None:
        """With `on_new_forward`, it stands in for `inner_forward(module)`, and follows changes to the class."""
        self.module = module
        self.owner = owner
        """Kept alive for as long as the module runs through us."""
        self._handler = handler
        self._on_new_forward = on_new_forward
        self._copiers = {name: _Copier(self, name) for name in _COPYING_METHODS}
        self._stand_in = self._new_stand_in()

    @property
    def is_on(self) -> bool:
        return self._stand_in.handler is not None

    @property
    def reach(self) -> Reach:
        """Whether a call of the module gets to us now. `"wrapped"` is likely to, but none has shown it yet."""
        stand_in, forward = self._stand_in, vars(self.module).get("forward")
        if forward is not None and (
            forward is stand_in.reached_through or inner_forward(self.module) is stand_in
        ):
            return "reached"
        return "wrapped" if leads_to(forward, stand_in) else "bypassed"

    def attach(self) -> None:
        attributes, stand_in = vars(self.module), self._stand_in
        stand_in.handler = self._handler
        if stand_in.on_class_change:
            attributes.setdefault("forward", stand_in)
        for name in ("forward", _UNDER_HOOK):
            if attributes.get(name) is stand_in.__wrapped__:
                attributes[name] = stand_in
        for name, copier in self._copiers.items():
            attributes.setdefault(name, copier)

    def detach(self) -> None:
        """Where something has wrapped us since, its wrapper stays and we only pass calls on."""
        attributes = vars(self.module)
        self._stand_in.handler = None
        _take_out(self._stand_in, attributes)
        for name, copier in self._copiers.items():
            if attributes.get(name) is copier:
                del attributes[name]

    def _new_stand_in(self) -> StandIn:
        module = self.module
        forward = inner_forward(module) if self._on_new_forward else module.forward
        self._class_forward = _declared_forward(module)
        return StandIn(module, forward, None if "forward" in vars(module) else self._follow_class)

    def _follow_class(self) -> None:
        # A descriptor such as `partialmethod` gives a new function each time without having changed.
        if self._on_new_forward and _declared_forward(self.module) is not self._class_forward:
            self.detach()
            self._stand_in = self._new_stand_in()
            self._on_new_forward(self._stand_in.__wrapped__)
            self.attach()


class _Copier:
    """Stands in for a method that copies the module's attributes, so that the copy has no plan and runs itself."""

    __slots__ = ("_attachment", "_name")

    def __init__(self, attachment: Attachment, name: str) -> None:
        self._attachment = attachment
        self._name = name

    def __call__(self) -> Any:
        module = self._attachment.module
        copied = getattr(type(module), self._name)(module)
        if isinstance(copied, nn.Module):
            copied.__dict__ = _without_plan(vars(copied))
        return _without_plan(copied) if isinstance(copied, dict) else copied

    def __reduce__(self) -> tuple[Any, ...]:
        """For a class that copies its attributes by other means."""
        return getattr, (self._attachment.module, self._name)


def inner_forward(module: nn.Module) -> Callable[..., Any]:
    """The `forward` beneath accelerate's hook, if there is one. Pipelines take that off and on in every run."""
    attributes = vars(module)
    is_hooked = "_hf_hook" in attributes and isinstance(attributes.get("forward"), partial)
    return attributes[_UNDER_HOOK] if is_hooked and _UNDER_HOOK in attributes else module.forward


def _declared_forward(module: nn.Module) -> object:
    return inspect.getattr_static(type(module), "forward", None)


def _take_out(stand_in: StandIn, attributes: dict[str, Any]) -> None:
    if attributes.get("forward") is stand_in and stand_in.on_class_change:
        del attributes["forward"]
    for name in ("forward", _UNDER_HOOK):
        if attributes.get(name) is stand_in:
            attributes[name] = stand_in.__wrapped__


def _without_plan(attributes: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in attributes.items() if type(value) is not _Copier}
    for name in ("forward", _UNDER_HOOK):
        while type(kept.get(name)) is StandIn:
            _take_out(kept[name], kept)
    return kept
