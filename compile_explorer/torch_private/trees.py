"""Nested containers, as torch walks them. Hugging Face outputs are registered with it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves


def leaves(values: Any) -> list[Any]:
    return tree_leaves(values)


def storage_addresses(values: Iterable[Any]) -> set[int]:
    """A wrapper, such as a quantised tensor or a DTensor, has no storage but that of the tensors in it."""
    found = set()
    for value in values:
        if is_traceable_wrapper_subclass(value):
            found |= storage_addresses(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Tensor) and value.layout is torch.strided:
            found.add(value.untyped_storage().data_ptr())
    return found
