"""Inductor as far as its generated source, and torch's rules for CUDA graphs as far as the recording.

Nothing of that source is built or launched. The graph's own operators run in its place, on fake tensors.
"""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor import codecache, config, cudagraph_trees, cudagraph_utils
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor

from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.rehearsing.fakes_with_values import forget_values
from compile_explorer.torch_private.rehearsing.graph_lines import (
    float_uses,
    inputs_behind,
    is_wrapped_float,
    stack_traces,
    waiting_operators,
)
from compile_explorer.torch_private.required import require_names

Cause = Literal["host", "written input", "unsafe", "changing shape", "changing int", "float", "waits"]

_NEED_A_CARD = (
    *("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning"),
    *("benchmark_fusion", "benchmark_combo_kernel", "benchmark_kernel"),
    *("shape_padding", "joint_graph_constant_folding", "triton.autotune_at_compile_time"),
)
"""Inductor's options that launch something while it compiles."""
_OPTIONS = dict.fromkeys(_NEED_A_CARD, False) | {"compile_threads": 1}
_CAUSES: dict[Cause, str] = {
    "host": r"\bcpu\b|DeviceCopy|cross-device|multiple devices",
    "written input": r"mutat",
    "changing shape": r"dynamic shape|symbolic shapes",
}
_FOUND_FROM = re.compile(r"\.? Found from ?:")


def check() -> None:
    require_names(
        [
            "torch._inductor.graph:GraphLowering._compile_to_module_lines",
            "torch._inductor.graph:GraphLowering.constant_name",
            "torch._inductor.scheduler:Scheduler.should_partition",
            "torch._inductor.scheduler:Scheduler.graph_partition",
            "torch._inductor.cudagraph_trees:cudagraphify",
            "torch._inductor.cudagraph_utils:check_for_mutation",
            "torch._inductor.cudagraph_utils:get_placeholder_stack_trace",
            *(f"torch._inductor.config:{option}" for option in _OPTIONS),
        ]
    )


@dataclass(frozen=True)
class Refusal:
    """What torch would run without a CUDA graph."""

    reason: str
    """In torch's words."""
    stack_trace: str
    is_partial: bool = False
    is_backward: bool = False
    known_cause: Cause | None = None
    """Where torch's words do not tell it."""

    @property
    def cause(self) -> Cause:
        told = (cause for cause, words in _CAUSES.items() if re.search(words, self.reason))
        return self.known_cause or next(told, "unsafe")


@dataclass(frozen=True)
class Sizes:
    """Of one call of something that torch records."""

    step: int
    integers: tuple[int, ...]
    """Torch keeps a CUDA graph for each value of these."""
    shapes: tuple[tuple[tuple[int, ...], str], ...]
    """Each input's, with the stack trace of its first use."""
    integer_use: str
    """The stack trace of the last integer's first use."""


class Decisions:
    """By the path of each region."""

    def __init__(self) -> None:
        self.step = 0
        self.refusals: dict[str, dict[Refusal, list[Any]]] = defaultdict(lambda: defaultdict(list))
        """Each with the calls that met it: None for a backward."""
        self.sizes: dict[str, dict[int, list[Sizes]]] = defaultdict(lambda: defaultdict(list))
        """Within a region, by the graph or the part of one that is recorded."""
        self._last_forward: _Unbuilt | None = None
        self._running: _Unbuilt | None = None
        self._unrecorded: list[Refusal] = []
        self._float_traces: list[str] = []
        """Of the graph that is being compiled."""
        self._is_recording = False
        self._writes: dict[torch.UntypedStorage, str] = {}
        """The stack trace of the first write to each input. In a linked step, only the pieces know it."""
        self._reads: dict[torch.UntypedStorage, str] = {}
        """The same for the first use of each input whose shape may vary."""

    def end_step(self) -> None:
        self.step += 1
        self._writes.clear()
        self._reads.clear()

    @contextmanager
    def following(self) -> Iterator[None]:
        """For the whole process, so the backward has to run on the caller's thread too."""
        with ExitStack() as stack:
            for each in self._patches():
                stack.enter_context(each)
            for noise in (".*data pointer of FakeTensor", "TensorFloat32"):
                warnings.filterwarnings("ignore", noise)
            yield

    def _patches(self) -> Iterator[Any]:
        compile_graph = torch._TorchCompileInductorWrapper.__call__
        to_module, constant_name = GraphLowering._compile_to_module_lines, GraphLowering.constant_name
        partition, post_compile = Scheduler.graph_partition, CompiledFxGraph.post_compile

        def compile_without_launches(wrapper: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            self._float_traces = float_uses(module.graph)
            wrapper = copy.copy(wrapper)
            wrapper.config = wrapper.config | _OPTIONS
            return compile_graph(wrapper, module, *args, **kwargs)

        def to_unbuilt_module(lowering: Any, code: Any) -> Any:
            def load_nothing(key: str, path: str, *_: Any, **__: Any) -> Any:
                unbuilt = _Unbuilt(self, lowering)
                return SimpleNamespace(
                    __file__=path,
                    call=unbuilt,
                    runner=unbuilt,
                    recursively_apply_fns=unbuilt.recursively_apply_fns,
                )

            with patch.object(PyCodeCache, "load_by_key_path", staticmethod(load_nothing)):
                return to_module(lowering, code)

        def fake_constant_name(lowering: Any, name: str, device: torch.device | None) -> str:
            if device is None or device.type != "cuda":
                return constant_name(lowering, name, device)
            host, moved = lowering.constants[name], f"{name}_{device.type}{device.index or 0}"
            with V.fake_mode:
                lowering.constants[moved] = torch.empty_strided(
                    host.shape, host.stride(), dtype=host.dtype, device=device
                )
            lowering.constant_reprs[moved] = lowering.constant_reprs[name]
            return moved

        def noting_partitions(scheduler: Any) -> Any:
            parts, signatures = partition(scheduler)
            left_out = (part for part, each in zip(parts, signatures, strict=True) if each.skip_cudagraph)
            for node in (node for part in left_out if config.triton.cudagraphs for node in part):
                self._unrecorded += _left_out(scheduler, node, self._float_traces)
            return parts, signatures

        def noting_refusals(compiled: Any, *args: Any, **kwargs: Any) -> None:
            reasons = compiled.cudagraph_info.cudagraph_fail_reasons if compiled.cudagraph_info else []
            if whole := compiled.disabled_cudagraphs_reason or ", ".join(reasons):
                unbuilt, refusal = (
                    compiled.current_callable,
                    _refusal(whole, compiled.fx_kwargs["is_backward"]),
                )
                floats = self._float_traces if any(f"({name})" in whole for name in unbuilt.floats) else ()
                unbuilt.refusals = [replace(refusal, stack_trace=t, known_cause="float") for t in floats] or [
                    refusal
                ]
            post_compile(compiled, *args, **kwargs)

        yield warnings.catch_warnings()
        yield torch.autograd.set_multithreading_enabled(False)
        # Not by torch's settings, which environment variables overrule.
        yield patch.object(codecache, "compiled_fx_graph_hash", _raising(codecache.BypassFxGraphCache))
        yield patch.object(autograd_cache, "check_cacheable", _raising(autograd_cache.BypassAOTAutogradCache))
        yield config.patch(_OPTIONS)
        yield config.patch({"triton.cudagraph_dynamic_shape_warn_limit": None})  # The report says it.
        yield patch.object(torch._TorchCompileInductorWrapper, "__call__", compile_without_launches)
        yield patch.object(GraphLowering, "_compile_to_module_lines", to_unbuilt_module)
        yield patch.object(GraphLowering, "constant_name", fake_constant_name)
        yield patch.object(Scheduler, "graph_partition", noting_partitions)
        yield patch.object(CompiledFxGraph, "post_compile", noting_refusals)
        yield patch.object(cudagraph_trees, "cudagraphify", self._record)
        yield patch.object(cudagraph_trees, "get_manager", _manager)
        # Torch asks only whether an address is aligned, which a new allocation is.
        yield patch.object(FakeTensor, "data_ptr", lambda t: t.storage_offset() * t.element_size())

    def _record(
        self, code: Any, inputs: list[Any], static: Sequence[int] = (), **kind: Any
    ) -> tuple[Callable[..., Any], Any]:
        """In place of torch's recorder, which is asked once for each value of the integer inputs."""
        placeholders, written = kind.get("placeholders", ()), kind.get("mutated_input_idxs", ())
        function: Any = SimpleNamespace(
            static_input_idxs=static, mutated_input_idxs=written, placeholders=placeholders
        )
        # No input lies in the pool, since the outputs of each graph are copied out of it.
        why_not = cudagraph_utils.check_for_mutation(function, inputs, lambda tensor: False)
        if why_not:
            cudagraph_utils.log_cudagraph_skip_and_bump_counter(why_not)
        traces = [cudagraph_utils.get_placeholder_stack_trace(each) or "" for each in placeholders]

        def run(given: list[Any]) -> Any:
            held = list(given)
            # A replay does not reach the code that was handed over.
            with patch.object(self, "_is_recording", not why_not):
                outputs = (code if why_not else getattr(code, "__wrapped__", code))(given)
            if why_not:
                refusal = _refusal(why_not, kind["is_backward"])
                lines = filter(None, (_line(self._writes, held[at]) for at in written if at not in static))
                self._refuse([replace(refusal, stack_trace=line) for line in lines] or [refusal])
            elif current.call and not kind["is_backward"]:
                uses = list(zip(held, traces, strict=False))
                sizes = Sizes(
                    self.step,
                    tuple(value for value in held if isinstance(value, int)),
                    tuple(
                        (tuple(t.shape), _line(self._reads, t) or use)
                        for t, use in uses
                        if isinstance(t, Tensor)
                    ),
                    next((use for value, use in reversed(uses) if isinstance(value, int) and use), "")
                    or (self._running.integer_use if self._running else ""),
                )
                self.sizes[current.call.region.path][id(code)].append(sizes)
            return outputs

        return run, run(inputs)

    def _refuse(self, refusals: Sequence[Refusal]) -> None:
        paths = self._running.paths if self._running else set()
        for path in [current.call.region.path] if current.call else paths:
            for refusal in dict.fromkeys(refusals):
                self.refusals[path][refusal].append(current.call)


class _Unbuilt:
    """In place of the `call` that Inductor has generated."""

    _boxed_call = True

    def __init__(self, decisions: Decisions, lowering: Any) -> None:
        self._decisions, self._graph = decisions, lowering.module
        self._inputs_of = [each.input_index_mapping for each in lowering.partition_maps or ()]
        self.partitions: list[Callable[..., Any]] = [lambda inputs: () for _ in self._inputs_of]
        self.refusals, decisions._unrecorded = decisions._unrecorded, []
        if not self.partitions:
            self.refusals = [replace(each, is_partial=False) for each in self.refusals]
        placeholders = cudagraph_utils.get_placeholder_info(self._graph.graph)
        self._written = {at: placeholders[at].mutating_use_stack_trace for at in lowering.mutated_input_idxs}
        left_out = {each.stack_trace for each in self.refusals if each.cause == "unsafe"}
        self._waits = [
            Refusal(operator, trace, is_backward=lowering.is_backward, known_cause="waits")
            for operator, trace in waiting_operators(self._graph.graph)
            if trace not in left_out
        ]
        self._records_parts = bool(self.partitions and config.triton.cudagraphs)
        nodes = self._graph.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("val") for node in nodes]
        self.floats = [node.name for node in nodes if is_wrapped_float(node)]
        integers = (node for node in nodes if isinstance(node.meta.get("val"), torch.SymInt) and node.users)
        self.integer_use = stack_traces([user for node in list(integers)[-1:] for user in node.users])[0]
        self._varying = {
            at: cudagraph_utils.get_placeholder_stack_trace(placeholders[at])
            for at, example in enumerate(examples)
            if isinstance(example, Tensor) and any(isinstance(size, torch.SymInt) for size in example.shape)
        }
        if not lowering.is_backward:
            decisions._last_forward = self
        forward = decisions._last_forward
        self.paths: set[str] = forward.paths if lowering.is_backward and forward else set()
        """The regions that have run it. A backward is compiled right after its forward, and shares that one's."""

    def recursively_apply_fns(self, functions: Sequence[Callable[..., Any]]) -> None:
        self.partitions = [wrap(each) for wrap, each in zip(functions, self.partitions, strict=True)]

    def __call__(self, inputs: list[Any]) -> Any:
        decisions, given = self._decisions, list(inputs)
        inputs.clear()
        if current.call:
            self.paths.add(current.call.region.path)
        for known, lines in ((decisions._writes, self._written), (decisions._reads, self._varying)):
            for at in filter(lines.get, lines):
                known.setdefault(given[at].untyped_storage(), lines[at] or "")
        decisions._running = self
        decisions._refuse(
            self.refusals + (self._waits if self._records_parts or decisions._is_recording else [])
        )
        integers = [value for value in given if isinstance(value, int)]
        for partition, positions in zip(self.partitions, self._inputs_of, strict=True):
            partition([None if at is None else given[at] for at in positions] + integers)
        return _Running(self._graph).run(*given, enable_io_processing=False)


class _Running(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = super().call_function(target, args, kwargs)
        # On fake tensors, a branch or a user's Triton kernel gives only shapes.
        if isinstance(target, torch._ops.HigherOrderOperator):
            forget_values((result, kwargs if "mutation" in target.name() else ()))
        return result


def _line(known: dict[torch.UntypedStorage, str], tensor: Tensor) -> str:
    return known.get(tensor.untyped_storage(), "")


def _manager(*_: Any, **__: Any) -> Any:
    return SimpleNamespace(set_to_running_backward=lambda: None, can_start_new_generation=lambda: False)


def _refusal(message: str, is_backward: bool) -> Refusal:
    reason, stack_trace, *_ = *_FOUND_FROM.split(message), ""
    return Refusal(reason.rpartition("cudagraphs due to ")[2].strip(), stack_trace, is_backward=is_backward)


def _left_out(scheduler: Any, node: Any, float_traces: Sequence[str]) -> Iterator[Refusal]:
    reason = scheduler.should_partition(node) or "too few kernels between those that cannot be recorded"
    if reason.startswith("partition includes all ops"):
        return  # A backward whose forward gets no CUDA graph, for a cause that is named there.
    parts = [part.node for part in node.get_nodes()]
    own = [part.get_origin_node() for part in parts if part.get_origin_node()]
    if operator := getattr(parts[0], "op_overload", None):
        # One without a device has no output, and its origins are all that it is ordered after.
        reason = f"{reason}, {operator}" if node.get_device() else str(operator)
        own = own if node.get_device() else [parts[0].fx_node]
    origins = own or [origin for part in parts for origin in part.get_origins()]
    refusal = Refusal(reason, "", True, V.graph.is_backward)
    inputs = inputs_behind(origins) if float_traces and refusal.cause == "host" else []
    floats = float_traces if any(map(is_wrapped_float, inputs)) else ()
    yield from (replace(refusal, stack_trace=trace, known_cause="float") for trace in floats)
    if not (floats and all(map(is_wrapped_float, inputs))):
        yield from (
            replace(refusal, stack_trace=trace) for trace in stack_traces(origins) if trace not in floats
        )


def _raising(error: type[Exception]) -> Callable[..., None]:
    def bypass(*_: Any, **__: Any) -> None:
        raise error("a rehearsal builds nothing that could be kept")

    return bypass
