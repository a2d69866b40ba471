"""Hooks that the user puts on activations while a plan is on.

Autograd keeps them where Python cannot reach them once their tensor is gone, so they are wrapped as they are
registered. This can go when a node lists its tensors' hooks.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from compile_explorer.torch_private.autograd import edges
from compile_explorer.torch_private.patching import SharedPatches, replaced

Hook = Callable[..., Any]

VISITED = "compile_explorer_backward"
"""In a node's metadata: the last backward in which it came before a dropped gradient."""
HOOKED = "compile_explorer_hooked"
"""In a compiled node's metadata: the numbers of the outputs that have had a hook."""

wrapped = SharedPatches(lambda: [replaced(Tensor, "register_hook", _wrapping(Tensor.register_hook))]).held


def expects_none(hook: Hook) -> bool:
    """Torch's own hooks do, and FSDP needs its own to run."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith(("torch.autograd", "torch.distributed", "compile_explorer."))


def _wrapping(register: Hook) -> Hook:
    from compile_explorer.torch_private.dynamo.frames import never_compile

    @wraps(register)
    def register_hook(self: Tensor, hook: Hook) -> Any:
        node: Any = self.grad_fn if type(self) is Tensor else None
        if node is None or expects_none(hook):
            return register(self, hook)
        if edges.is_compiled(node):
            node.metadata.setdefault(HOOKED, set()).add(self.output_nr)
        return register(self, partial(_unless_unreached, hook))

    never_compile(register_hook)
    return register_hook


def _unless_unreached(hook: Hook, gradient: Tensor | None) -> Any:
    """Eager would not have come to this tensor. It does pass None itself, as for an unused part of a `split`."""
    node: Any = None if gradient is not None else torch._C._current_autograd_node()
    if node is None:
        return hook(gradient)
    is_unreached = edges.is_compiled(node) or node.metadata.get(VISITED) == torch._C._current_graph_task_id()
    return None if is_unreached else hook(gradient)
