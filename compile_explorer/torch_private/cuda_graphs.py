"""Seeing whether a CUDA graph replayed, which torch does not tell.

Torch hands each piece of generated code to a function that records it. From then on, a call that does not reach
that code has replayed, and one that reaches it under stream capture is being recorded.
"""

import ast
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch._dynamo.mutation_guard import GenerationTracker
from torch._inductor import compile_fx, cudagraph_trees, cudagraph_utils, output_code

from compile_explorer.torch_private import support

Outcome = Literal["replayed", "recorded", "ran"]
_KERNEL_CALLS = ("triton_", "cpp_fused", "extern_kernels.", "torch.ops.")


class _Outcomes(threading.local):
    def __init__(self) -> None:
        self.by_direction: dict[bool, list[Outcome]] = {False: [], True: []}


class Watch:
    """Over the pieces of one graph, forward and backward."""

    def __init__(self) -> None:
        self.refusals: dict[str, None] = {}
        """Torch's reasons for running something without a CUDA graph."""
        self.is_partial = {False: False, True: False}
        """By whether it is the backward: some operations run between or beside the recorded pieces."""
        self._outcomes = _Outcomes()

    def take_outcomes(self, is_backward: bool) -> list[Outcome]:
        """Of the pieces that this thread has run since it last asked."""
        taken, self._outcomes.by_direction[is_backward] = self._outcomes.by_direction[is_backward], []
        return taken

    @contextmanager
    def compiling(self) -> Iterator[None]:
        def partition(inputs: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
            self._read_partitions(compiled)
            return usual(inputs, compiled, *args, **kwargs)

        usual = output_code.cudagraph_partition_post_compile
        with (
            patch.object(output_code, "cudagraph_partition_post_compile", partition),
            patch.object(
                cudagraph_trees, "cudagraphify_impl", self._watched(cudagraph_trees.cudagraphify_impl)
            ),
            patch.object(compile_fx, "cudagraphify_impl", self._watched(compile_fx.cudagraphify_impl)),
            self._hearing_refusals(),
        ):
            yield

    def _read_partitions(self, compiled: Any) -> None:
        """Here torch gives up without a word."""
        if reasons := compiled.cudagraph_info.cudagraph_fail_reasons:
            self.refusals.update(dict.fromkeys(reasons))
        elif not compiled.partition_maps:
            self.refusals["none of its operations can be recorded"] = None
        else:
            is_backward = bool(compiled.fx_kwargs["is_backward"])
            self.is_partial[is_backward] |= runs_kernels_outside_partitions(compiled.source_code)

    @contextmanager
    def _hearing_refusals(self) -> Iterator[None]:
        def hear(record: logging.LogRecord) -> bool:
            if record.levelno >= logging.WARNING:
                reason = record.getMessage().partition("Found from")[0].rpartition("cudagraphs due to")[2]
                self.refusals[" ".join(reason.split()).rstrip(".")] = None
            return True

        cudagraph_utils.cudagraphs_log.addFilter(hear)
        try:
            yield
        finally:
            cudagraph_utils.cudagraphs_log.removeFilter(hear)

    def _watched(self, record: Callable[..., Any]) -> Callable[..., Any]:
        def record_watched(code: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
            piece = _Piece(self, is_backward=kwargs.get("is_backward", False))
            piece.recorded_form = record(
                functools.wraps(code)(lambda inputs: piece.reach(code, inputs)), *args, **kwargs
            )
            return lambda inputs: piece.run(inputs)

        return record_watched


class _Piece:
    recorded_form: Callable[..., Any]

    def __init__(self, watch: Watch, is_backward: bool) -> None:
        self._watch = watch
        self._is_backward = is_backward
        self._outcome: Outcome = "ran"

    def reach(self, code: Callable[..., Any], inputs: list[Any]) -> Any:
        self._outcome = "recorded" if torch.cuda.is_current_stream_capturing() else "ran"
        return code(inputs)

    def run(self, inputs: list[Any]) -> Any:
        with self._watch._hearing_refusals():
            self._outcome = "replayed"
            outputs = self.recorded_form(inputs)
        self._watch._outcomes.by_direction[self._is_backward].append(self._outcome)
        return outputs


def runs_kernels_outside_partitions(source: str) -> bool:
    """Inductor's `call` runs its partitions, and itself whatever cannot be recorded."""
    functions = [node for node in ast.walk(ast.parse(source)) if getattr(node, "name", "") == "call"]
    calls = (node for function in functions for node in ast.walk(function) if isinstance(node, ast.Call))
    return any(ast.unparse(call.func).startswith(_KERNEL_CALLS) for call in calls)


def begin_step() -> None:
    """As any call of a compiled function does. Torch's public mark would switch that off for the whole process."""
    if torch._C._current_graph_task_id() == -1:  # A checkpoint's recomputation belongs to the step under way.
        GenerationTracker.generation += 1


def check() -> None:
    support.require_names(
        ["torch._C:_current_graph_task_id", "torch._dynamo.mutation_guard:GenerationTracker.generation"]
    )
    with Watch().compiling():
        pass
