"""Keeping what a compiled backward needs from a later write in place, as in `x += layer(x)`.

A graph may save its input or output where eager saves something that it has computed from them. Whether the caller
writes to these is known only afterwards. So they are copied until the first backward, and from then on only those that
were written to.
This can go when AOTAutograd saves no input or output that eager would not.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.torch_private.checkpoints import saved_tensor_hooks
from compile_explorer.torch_private.linking.examples import storage

_MOST_WATCHED = 4096
"""For a program that never runs a backward."""


class SavedTensors:
    """For the calls of one compiled graph. A position counts through a call's outputs and then its inputs."""

    def __init__(self) -> None:
        self.is_needed = True
        self._has_seen_backward = False
        self._written: set[int] = set()
        self._watched: deque[tuple[int, Tensor, int]] = deque(maxlen=_MOST_WATCHED)

    def around_call(self, inputs: Sequence[Any]) -> AbstractContextManager[Any]:
        """Under a checkpoint or other hooks, what is saved cannot be reached after the call."""
        if (hooks := saved_tensor_hooks(True)) is None:
            return nullcontext()
        pack, unpack = hooks
        weights = {storage(value) for value in inputs if isinstance(value, nn.Parameter) and _is_dense(value)}

        def pack_copy(saved: Tensor) -> Any:
            return pack(_copy(saved) if _is_dense(saved) and storage(saved) not in weights else saved)

        # Torch 2.16's selective checkpointing knows its own hooks by these marks, and raises under any others.
        for mark in ("_checkpoint_internal", "_user_hooks"):
            if hasattr(pack, mark):
                setattr(pack_copy, mark, getattr(pack, mark))
        return torch.autograd.graph.saved_tensors_hooks(pack_copy, unpack)

    def after_call(self, node: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        values = (*outputs, *inputs)
        if self._has_seen_backward:
            exposed = {position: values[position] for position in self._written}
        else:
            exposed = _exposed(outputs, values)
        if saved_tensor_hooks(True) is None:
            addresses, copied = {storage(tensor) for tensor in exposed.values()}, set()
            for tensor, saved in zip(node.saved_tensors, node._raw_saved_tensors, strict=True):
                if _is_dense(tensor) and storage(tensor) in addresses:
                    copied.add(storage(tensor))
                    saved.register_hooks(_copy, _as_it_is)
            exposed = {position: tensor for position, tensor in exposed.items() if storage(tensor) in copied}
        if not self._has_seen_backward:
            self._watched += [
                (at, _version_counter(tensor), tensor._version) for at, tensor in exposed.items()
            ]

    def saw_backward(self) -> None:
        if not self._has_seen_backward:
            self._written |= {at for at, counter, before in list(self._watched) if counter._version != before}
            self._watched.clear()
            self._has_seen_backward, self.is_needed = True, bool(self._written)


def _exposed(outputs: Sequence[Any], values: Sequence[Any]) -> dict[int, Tensor]:
    """Not weights, and no large constants such as an attention mask, of which every layer would keep a copy."""
    largest = max((output.numel() for output in outputs if _is_dense(output)), default=0)
    return {
        position: value
        for position, value in enumerate(values)
        if _is_dense(value)
        and not isinstance(value, nn.Parameter)
        and (value.grad_fn is not None or value.numel() <= largest)
    }


def _is_dense(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided:
        return False
    return not value.is_nested and not value.is_inference() and value.numel() > 0


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, which the compiled backward takes for granted."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((length,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def _version_counter(tensor: Tensor) -> Tensor:
    """An empty tensor that counts the writes to this one, and does not keep its memory."""
    counter = tensor.detach()
    counter.data = counter.new_empty(0)
    return counter
