"""Seeing whether a CUDA graph replayed, which torch does not tell.

Torch hands each piece of generated code to a function that records it. From then on, a call that does not reach
that code has replayed, and one that reaches it under stream capture is being recorded.
The patches can go when torch counts replays for each graph.
"""

import ast
import functools
import logging
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import SymInt, Tensor
from torch._dynamo.mutation_guard import GenerationTracker
from torch._inductor import compile_fx, cudagraph_trees, cudagraph_utils, output_code
from torch._inductor.utils import align_inputs_from_check_idxs, clone_preserve_strides
from torch.utils._ordered_set import OrderedSet

from compile_explorer.torch_private.required import require_names
from compile_explorer.torch_private.trees import storage_addresses

Outcome = Literal["replayed", "recorded", "ran"]
_KERNEL_CALL = re.compile(r"triton_|cpp_fused|extern_kernels\.|torch\.ops\.|aten\.|\w+\.(copy_|item)$")
MOST_SIZES, MOST_COUNTS = 64, 3
"""Of one graph's recordings without gradients: in all, and for the same shapes."""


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
            self._noting_refusals(),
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
    def _noting_refusals(self) -> Iterator[None]:
        def note(record: logging.LogRecord) -> bool:
            if record.levelno >= logging.WARNING:
                reason = record.getMessage().partition("Found from")[0].rpartition("cudagraphs due to")[2]
                self.refusals[" ".join(reason.split()).rstrip(".")] = None
            return True

        cudagraph_utils.cudagraphs_log.addFilter(note)
        try:
            yield
        finally:
            cudagraph_utils.cudagraphs_log.removeFilter(note)

    def _watched(self, record: Callable[..., Any]) -> Callable[..., Any]:
        def record_watched(code: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
            piece = _Piece(self, code, is_backward=kwargs.get("is_backward", False))
            # A backward's recording leans on its forward's, so the two could not be limited apart.
            if kwargs.get("is_inference") and any(isinstance(value, int | SymInt) for value in args[0]):
                piece.limit = _Limit(args[0], kwargs.get("mutated_input_idxs", ()))
            piece.recorded_form = record(
                functools.wraps(code)(lambda inputs: piece.reach(inputs)), *args, **kwargs
            )
            return lambda inputs: piece.run(inputs)

        return record_watched


class _Limit:
    """Torch keeps a CUDA graph for each value of the integer inputs, without end."""

    def __init__(self, inputs: Sequence[Any], written: Sequence[int]) -> None:
        self._integers = [at for at, value in enumerate(inputs) if isinstance(value, int | SymInt)]
        self._tensors = [at for at, value in enumerate(inputs) if isinstance(value, Tensor)]
        self._written = OrderedSet(written)
        self._admitted: set[tuple[int, ...]] = set()
        self._by_shapes: Counter[tuple[torch.Size, ...]] = Counter()

    def why_refused(self, inputs: Sequence[Any]) -> str:
        if (key := tuple(inputs[at] for at in self._integers)) in self._admitted:
            return ""
        if len(self._admitted) >= MOST_SIZES:
            return f"it has met {MOST_SIZES} sizes, and further ones run without a CUDA graph"
        if self._by_shapes[shapes := tuple(inputs[at].shape for at in self._tensors)] >= MOST_COUNTS:
            return (
                "it reads a Python int that keeps changing, as a sliding-window cache's does with each token. "
                f"Each value needs its own CUDA graph, so only the first {MOST_COUNTS} get one"
            )
        self._admitted.add(key)
        self._by_shapes[shapes] += 1
        return ""

    def run_unrecorded(self, code: Callable[..., Any], inputs: list[Any]) -> Any:
        """Inductor leaves it to the recorder to align what its kernels take for aligned."""
        return align_inputs_from_check_idxs(code, self._tensors, self._written)(inputs)


class _Piece:
    recorded_form: Callable[..., Any]
    limit: _Limit | None = None

    def __init__(self, watch: Watch, code: Callable[..., Any], is_backward: bool) -> None:
        self._watch = watch
        self._code = code
        self._is_backward = is_backward
        self._outcome: Outcome = "ran"

    def reach(self, inputs: list[Any]) -> Any:
        self._outcome = "recorded" if torch.cuda.is_current_stream_capturing() else "ran"
        return self._code(inputs)

    def run(self, inputs: list[Any]) -> Any:
        if self.limit and (why := self.limit.why_refused(inputs)):
            self._watch.refusals[why], self._outcome = None, "ran"
            outputs = self.limit.run_unrecorded(self._code, inputs)
        else:
            with self._watch._noting_refusals():
                self._outcome = "replayed"
                outputs = self.recorded_form(inputs)
        self._watch._outcomes.by_direction[self._is_backward].append(self._outcome)
        return outputs


def copied_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Of tensors that share memory. So do the copies, so that a write to one still shows in the others."""
    if len(tensors) == 1 or any(type(t) is not Tensor or t.is_conj() or t.is_neg() for t in tensors):
        return [tensor.clone() for tensor in tensors]
    memory = tensors[0].untyped_storage().clone()

    def over_memory(like: Tensor) -> Tensor:
        return like.new_empty(0).set_(memory, like.storage_offset(), like.shape, like.stride())

    copies: dict[int, Tensor] = {}

    def copy_of(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            if not tensor.requires_grad:
                copies[id(tensor)] = over_memory(tensor)
            elif tensor._base is not None:
                copies[id(tensor)] = tensor._view_func(copy_of(tensor._base))  # type: ignore[attr-defined]
            else:
                copies[id(tensor)] = copy = tensor.clone()
                copy.data = over_memory(tensor)
        return copies[id(tensor)]

    return list(map(copy_of, tensors))


def runs_kernels_outside_partitions(source: str) -> bool:
    """Inductor's `call` runs its partitions, and itself whatever cannot be recorded."""
    functions = [node for node in ast.walk(ast.parse(source)) if getattr(node, "name", "") == "call"]
    calls = (node for function in functions for node in ast.walk(function) if isinstance(node, ast.Call))
    return any(_KERNEL_CALL.match(ast.unparse(call.func)) for call in calls)


def begin_step() -> None:
    """As any call of a compiled function does. Torch's public mark would switch that off for the whole process."""
    if torch._C._current_graph_task_id() == -1:  # A checkpoint's recomputation belongs to the step under way.
        GenerationTracker.generation += 1


def will_reuse_pool(device: torch.device) -> bool:
    """Whether torch takes the next CUDA graph for the start of a step, and so lets it overwrite earlier outputs."""
    manager = cudagraph_trees.get_manager(device.index or 0, create_if_none_exists=False)
    return manager is not None and manager.can_start_new_generation()


def copy_saved_tensors(node: Any, kept: set[int]) -> None:
    """Gives the backward of a compiled graph its own copies of what the forward saved, but for the storages `kept`."""

    def copied(tensor: Tensor) -> Tensor:
        return tensor if storage_addresses([tensor]) <= kept else clone_preserve_strides(tensor.detach())

    for saved in node._raw_saved_tensors:
        # Without hooks, autograd goes on checking that nobody writes to a weight.
        if saved.data is not None and not storage_addresses([saved.data]) <= kept:
            saved.register_hooks(copied, lambda tensor: tensor)
    node._tensors_no_vc_check = list(map(copied, node._tensors_no_vc_check))


def check() -> None:
    require_names(
        [
            "torch:Tensor._view_func",
            "torch:_C._autograd.SavedTensor.data",
            "torch._inductor.cudagraph_trees:CUDAGraphTreeManager.can_start_new_generation",
            "torch._inductor.cudagraph_trees:get_manager",
            "torch._C:_current_graph_task_id",
            "torch._dynamo.mutation_guard:GenerationTracker.generation",
        ]
    )
    with Watch().compiling():
        pass
