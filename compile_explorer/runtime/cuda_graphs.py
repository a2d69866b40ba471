"""Keeping chained regions right under CUDA graphs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from compile_explorer.torch_private.compilers import cuda_graph_skips

SKIPPED_NOTE = (
    "Inductor ran some of it without a CUDA graph. TORCH_LOGS=cudagraphs,perf_hints gives the cause."
)


class CudaGraphed:
    """Copies a graph's outputs out of the CUDA-graph pool, where the next step would overwrite them.

    A KV cache, or any output that the user keeps, outlives its step. Views of inputs are not in the pool.
    """

    def __init__(self, graph: Callable[..., Any], skips_before_compiling: int) -> None:
        self.was_skipped = cuda_graph_skips() > skips_before_compiling
        self._graph = graph
        self._is_in_pool: list[bool] = []

    def __call__(self, *inputs: Any) -> Any:
        skips = cuda_graph_skips()
        outputs = self._graph(*inputs)
        self.was_skipped |= cuda_graph_skips() > skips
        if not self._is_in_pool:
            given = {value.untyped_storage().data_ptr() for value in inputs if isinstance(value, Tensor)}
            self._is_in_pool = [
                isinstance(value, Tensor) and value.untyped_storage().data_ptr() not in given
                for value in outputs
            ]
        pairs = zip(outputs, self._is_in_pool, strict=True)
        return tuple(value.clone() if is_in_pool else value for value, is_in_pool in pairs)
