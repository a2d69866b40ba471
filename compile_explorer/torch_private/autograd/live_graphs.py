"""Finding autograd's graphs after the fact, and whether a backward has gone through them."""

import gc
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor

from compile_explorer.torch_private.autograd.edges import edges_behind


def live_nodes() -> Iterator[Any]:
    """Those behind any plain tensor that Python holds. Nodes have no weak references, so it searches the heap."""
    tensors, nodes = [each for each in gc.get_referrers(Tensor) if type(each) is Tensor], []
    for tensor in tensors:
        with suppress(RuntimeError):  # A view whose base was written to may have no valid graph any more.
            nodes.append(tensor.grad_fn)
    yield from _behind(nodes)


def is_freed(node: Any) -> bool:
    """Whether the graph behind `node` saved tensors, and a backward has released them all."""
    has_saved = False
    for each in _behind([node]):
        for name in dir(type(each)):
            if name.startswith("_raw_saved_"):
                try:
                    saved = getattr(each, name)
                except RuntimeError:  # A list of tensors says so when it has been released.
                    has_saved = True
                    continue
                # Unlike `_saved_...`, `data` calls no unpack hook, and so recomputes no checkpoint.
                for slot in saved if isinstance(saved, tuple) else [saved]:
                    if slot.data is not None:
                        return False
                    has_saved = True
    return has_saved


def _behind(nodes: list[Any]) -> Iterator[Any]:
    return (node for node, _ in edges_behind([(node, 0) for node in nodes], lambda edge: True))
