"""Compiling a graph's backward together with its forward, so that a failure comes in time to fall back.

Buffers are not donated, since torch cannot take that back for `retain_graph`:
https://github.com/pytorch/pytorch/pull/130580. The patch can go when `donated_buffer=False` alone gets through that
check.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch._functorch.config
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta


@contextmanager
def compiled_with_forward() -> Iterator[None]:
    """So early, nobody knows whether `retain_graph` will need the saved tensors again: none may be overwritten."""
    usual = ViewAndMutationMeta.__post_init__

    def with_nothing_donated(metadata: Any) -> None:
        usual(metadata)
        # Torch leaves None here, which its check in `.backward()` takes for a list of donated tensors.
        metadata.bw_donated_idxs = []

    # Inductor's disk cache does not tell a backward that overwrites from one that does not.
    tag = f"{torch.compiler.config.cache_key_tag} without donated buffers"
    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True, donated_buffer=False),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        patch.object(ViewAndMutationMeta, "__post_init__", with_nothing_donated),
    ):
        yield
