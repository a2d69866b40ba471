"""Putting a wrapper around a module's `forward`, and taking it off without a trace.

The module keeps its identity, its class, its keys and its hooks.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from torch import nn

from compile_explorer.runtime.attaching.copying import UNDER_HOOK, keep_out_of_copies, take_out
from compile_explorer.runtime.attaching.forward_wrapper import ForwardWrapper, Handler, leads_to

Reach = Literal["reached", "wrapped", "bypassed"]


class Attachment:
    def __init__(
        self,
        module: nn.Module,
        handler: Handler,
        owner: object,
        on_new_forward: Callable[[Callable[..., Any]], None] | None = None,
    ) -> None:
        """With `on_new_forward`, it wraps `inner_forward(module)`, and follows changes to the class."""
        self.module = module
        self.owner = owner
        """Kept alive for as long as the module runs through us."""
        self._handler = handler
        self._on_new_forward = on_new_forward
        self._allow_copies: Callable[[], None] | None = None
        self._wrapper = self._new_wrapper()

    @property
    def is_on(self) -> bool:
        return self._wrapper.handler is not None

    @property
    def reach(self) -> Reach:
        """Whether a call of the module gets to us now. `"wrapped"` is likely to, but none has shown it yet."""
        wrapper, forward = self._wrapper, vars(self.module).get("forward")
        if forward is not None and (
            forward is wrapper.reached_through or inner_forward(self.module) is wrapper
        ):
            return "reached"
        return "wrapped" if leads_to(forward, wrapper) else "bypassed"

    def attach(self) -> None:
        attributes, wrapper = vars(self.module), self._wrapper
        wrapper.handler = self._handler
        if wrapper.on_class_change:
            attributes.setdefault("forward", wrapper)
        for name in ("forward", UNDER_HOOK):
            if attributes.get(name) is wrapper.__wrapped__:
                attributes[name] = wrapper
        self._allow_copies = self._allow_copies or keep_out_of_copies(self.module)

    def detach(self) -> None:
        """Where something has wrapped us since, its wrapper stays and we only pass calls on."""
        self._wrapper.handler = None
        take_out(self._wrapper, vars(self.module))
        if self._allow_copies:
            self._allow_copies()
            self._allow_copies = None

    def _new_wrapper(self) -> ForwardWrapper:
        module = self.module
        forward = inner_forward(module) if self._on_new_forward else module.forward
        self._class_forward = _declared_forward(module)
        return ForwardWrapper(module, forward, None if "forward" in vars(module) else self._follow_class)

    def _follow_class(self) -> None:
        # A descriptor such as `partialmethod` gives a new function each time without having changed.
        if self._on_new_forward and _declared_forward(self.module) is not self._class_forward:
            self.detach()
            self._wrapper = self._new_wrapper()
            self._on_new_forward(self._wrapper.__wrapped__)
            self.attach()


def inner_forward(module: nn.Module) -> Callable[..., Any]:
    """The `forward` beneath accelerate's hook, if there is one. Pipelines take that off and on in every run."""
    attributes = vars(module)
    is_hooked = "_hf_hook" in attributes and isinstance(attributes.get("forward"), partial)
    return attributes[UNDER_HOOK] if is_hooked and UNDER_HOOK in attributes else module.forward


def _declared_forward(module: nn.Module) -> object:
    return inspect.getattr_static(type(module), "forward", None)
