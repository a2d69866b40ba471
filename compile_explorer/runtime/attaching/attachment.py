"""Putting a wrapper around a module's `forward`, and taking it off without a trace.

The module keeps its identity, its class, its keys and its hooks.
"""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from torch import nn

from compile_explorer.runtime.attaching import autocast_wrapper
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
        on_lost: Callable[[], None] = lambda: None,
    ) -> None:
        """With `on_new_forward`, it wraps `inner_forward(module)`, and follows changes to the class.

        `on_lost` is told when other code has replaced the wrapper and kept no way back to it.
        """
        self.module = module
        self.owner = owner
        """Kept alive for as long as the module runs through us."""
        self._handler = handler
        self._on_new_forward = on_new_forward
        self._allow_copies: Callable[[], None] | None = None
        self._on_lost = on_lost
        self._held: ForwardWrapper | None = None
        """The wrapper, except while it is on the module."""
        self._unbound: set[ForwardWrapper] = set()
        self._read_forward()

    @property
    def _wrapper(self) -> ForwardWrapper:
        return self._reference() or self._new_wrapper()

    @property
    def is_on(self) -> bool:
        return self._wrapper.handler is not None

    @property
    def reach(self) -> Reach:
        """Whether a call of the module gets to us now. `"wrapped"` is likely to, but none has shown it yet."""
        wrapper, forward = self._wrapper, vars(self.module).get("forward")
        if forward is not None and (
            forward is wrapper or forward is wrapper.reached_through or inner_forward(self.module) is wrapper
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
        if self._on_new_forward:
            autocast_wrapper.put_beneath(wrapper)
        self._allow_copies = self._allow_copies or keep_out_of_copies(self.module)
        self._held = None  # So that we hear when the module lets go of it.

    def detach(self) -> None:
        """Where something has wrapped us since, its wrapper stays and we only pass calls on."""
        self._held = wrapper = self._wrapper
        wrapper.handler = None
        take_out(wrapper, vars(self.module))
        autocast_wrapper.take_from_beneath(wrapper)
        if self._allow_copies:
            self._allow_copies()
            self._allow_copies = None

    def _read_forward(self) -> None:
        module = self.module
        self._forward = inner_forward(module) if self._on_new_forward else module.forward
        self._class_forward, self._is_from_class = _declared_forward(module), "forward" not in vars(module)
        self._new_wrapper()

    def _new_wrapper(self) -> ForwardWrapper:
        wrapper = ForwardWrapper(
            self.module, self._forward, self._follow_class if self._is_from_class else None
        )
        wrapper.on_unbinding = self._unbound.add
        self._reference = weakref.ref(wrapper, self._on_dropped)
        self._held = wrapper
        return wrapper

    def _on_dropped(self, reference: object) -> None:
        """A library that takes its hook off puts back the `forward` that it found, which drops our wrapper too."""
        if self._on_new_forward and not self._is_from_class:
            self._follow()
        else:
            self._new_wrapper().handler = self._handler
            self._on_lost()

    def _follow_class(self) -> None:
        # A descriptor such as `partialmethod` gives a new function each time without having changed.
        if self._on_new_forward and _declared_forward(self.module) is not self._class_forward:
            self.detach()
            self._follow()

    def _follow(self) -> None:
        assert self._on_new_forward
        self._read_forward()
        self._on_new_forward(self._forward)
        self.attach()


def inner_forward(module: nn.Module) -> Callable[..., Any]:
    """The `forward` beneath accelerate's hook, which pipelines take off and on in every run, or its autocast."""
    attributes = vars(module)
    is_hooked = "_hf_hook" in attributes and isinstance(attributes.get("forward"), partial)
    if is_hooked and UNDER_HOOK in attributes:
        return attributes[UNDER_HOOK]  # type: ignore[no-any-return]
    return autocast_wrapper.forward_beneath(module) or module.forward


def _declared_forward(module: nn.Module) -> object:
    return inspect.getattr_static(type(module), "forward", None)
