"""Keeping chained regions right under CUDA graphs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def with_own_outputs(graph: Callable[..., Any]) -> Callable[..., Any]:
    """Copies a graph's outputs out of the CUDA-graph pool, where the next step would overwrite them.

    A KV cache, or any output that the user keeps, outlives its step. Views of inputs are not in the pool.
    """
    is_in_pool: list[bool] = []

    def run(*inputs: Any) -> Any:
        outputs = graph(*inputs)
        if not is_in_pool:
            given = {value.untyped_storage().data_ptr() for value in inputs if isinstance(value, Tensor)}
            is_in_pool[:] = [
                isinstance(value, Tensor) and value.untyped_storage().data_ptr() not in given
                for value in outputs
            ]
        return tuple(
            value.clone() if pooled else value for value, pooled in zip(outputs, is_in_pool, strict=True)
        )

    return run
