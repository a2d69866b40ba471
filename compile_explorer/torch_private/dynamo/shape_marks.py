"""Marking dimensions as dynamic for one compile."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_WEAK = "_dynamo_weak_dynamic_indices"


@contextmanager
def marked_dynamic(dimensions: Iterable[tuple[Tensor, set[int]]]) -> Iterator[None]:
    """A graph that was traced with these marks also serves tensors without them, so later calls pay nothing.

    They are the weak kind: a size that the code fixes is specialised, and is no error.
    """
    before: dict[int, tuple[Tensor, dict[str, object]]] = {}
    try:
        for tensor, indices in dimensions:
            for part in _with_inner_tensors(tensor):
                attributes = vars(part)
                before.setdefault(id(part), (part, dict(attributes)))
                attributes[_WEAK] = set(attributes.get(_WEAK, ()))  # The guard keeps this set.
            torch._dynamo.maybe_mark_dynamic(tensor, sorted(indices))
        yield
    finally:
        for part, attributes in before.values():
            # Whatever names this torch gives its marks.
            for name in vars(part).keys() - attributes.keys():
                del vars(part)[name]
            vars(part).update(attributes)


def _with_inner_tensors(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor) and inner.ndim == tensor.ndim:
                yield from _with_inner_tensors(inner)
