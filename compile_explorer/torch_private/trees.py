"""What values hold: the leaves of containers, Hugging Face outputs among them, and the memory of tensors."""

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


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """Whether no other tensor or array can write to it. Where torch does not tell, the answer is no."""
    use_count = getattr(torch._C, "_storage_Use_Count", None)
    if use_count is None or type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return False
    storage = tensor.untyped_storage()
    return bool(storage.resizable() and use_count(storage._cdata) == 2)  # The tensor, and `storage` here.
