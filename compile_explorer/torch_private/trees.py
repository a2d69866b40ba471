"""Nested containers, as torch walks them. Hugging Face outputs are registered with it."""

from typing import Any

from torch.utils._pytree import tree_leaves


def leaves(values: Any) -> list[Any]:
    return tree_leaves(values)
