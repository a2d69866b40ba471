"""Building one FX graph with a backend, running it, and telling a compiler's fault from a bad input."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, fx

from compile_explorer.errors import BackendError
from compile_explorer.runtime import onnx_runtime
from compile_explorer.runtime.backends import STOCK_BACKENDS, compiler_for, copies_weights, uses_cuda_graphs
from compile_explorer.runtime.calls import AppliedRegion, RegionCall
from compile_explorer.runtime.compiling import explain, frozen_weights, static_caches
from compile_explorer.runtime.compiling.frozen_weights import Boxed
from compile_explorer.runtime.compiling.graph_nodes import following_kernels
from compile_explorer.runtime.cuda_graphs import CudaGraphed
from compile_explorer.runtime.graph import Graph, is_out_of_memory
from compile_explorer.runtime.kernels.listing import KernelSource
from compile_explorer.runtime.ledger import Compiled
from compile_explorer.runtime.reproducer import CapturedCall
from compile_explorer.runtime.shipping.loaded_file import building, note_onnx_model
from compile_explorer.runtime.thunder import ThunderGraph
from compile_explorer.torch_private import checkpoints, compilers, memory_formats, modes
from compile_explorer.torch_private.autograd import compiled_backward
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.dynamo import frames
from compile_explorer.torch_private.graph_source import GraphSource

RECORDING_DEVICES = ("cuda",)


class CompiledGraph:
    _is_packed = False

    def __init__(self, traced: fx.GraphModule, inputs: Sequence[Any], region: AppliedRegion) -> None:
        # Read from the inputs, since a model may move after the plan is applied.
        devices = [value.device for value in inputs if isinstance(value, Tensor)] or [region.device]
        device = next((device for device in devices if device.type != "cpu"), devices[0])
        backend, _ = region.context.choose_backend(region.settings, device)
        self._wants_copy = copies_weights(region.settings, backend)
        self._why_no_copy = frozen_weights.why_no_copy(inputs, region, device) if self._wants_copy else ""
        if backend == onnx_runtime.NAME and frozen_weights.needs_gradients(inputs):
            backend = "eager"
        # ONNX Runtime writes to no input, and AOTAutograd only does so once that has succeeded.
        self._changes_inputs = backend != onnx_runtime.NAME and compilers.changes_its_inputs(traced)
        self.input_sources = compilers.input_sources(traced)
        self._unchanged = compilers.unchanged_parameters(traced)
        # Inductor and aot_eager turn what a mode does into operators; other backends may enter the mode.
        self._is_functional = isinstance(region.settings.backend, str) and backend in (
            "inductor",
            "aot_eager",
        )
        self.enters_modes = compilers.may_change_modes(traced) and not self._is_functional
        compilers.materialize(traced)
        self._source = GraphSource.of(traced)
        # Backends rewrite the graph that they are given, and may replace its `forward`.
        self._eager = checkpoints.with_random_state(traced).forward
        self.graph = graph = Graph(region.identity, backend, device, traced.code.strip())
        self.traced_code = frames.traced_code()
        self._skips_marks = static_caches.skips_marks(self.traced_code)
        self._is_recorded = device.type in RECORDING_DEVICES and uses_cuda_graphs(region.settings, backend)
        with_eager_gradients = self._backward_wrapper(traced, inputs, region)
        build = partial(self._build, traced, inputs, region)
        with (
            self._capturing_a_failure(inputs),
            following_kernels(graph, traced, region, self.input_sources),
            building(graph, region.context.loaded_file),
        ):
            self._compiled = CudaGraphed(build) if self._is_recorded else build()
            if not callable(self._compiled):
                raise BackendError(f"the backend returned {self._compiled!r:.80}, not a callable")
        if isinstance(self._compiled, ThunderGraph):
            graph.thunder = self._compiled
        if isinstance(self._compiled, KernelSource):
            graph.kernel_source = self._compiled
        self._compiled = with_eager_gradients(self._compiled)
        if self._why_no_copy:
            how = (
                "eager, as ONNX Runtime has no backward"
                if backend == "eager"
                else "on no copy of its weights"
            )
            graph.notes += (f"A graph runs {how}: {self._why_no_copy}.",)
        elif self._wants_copy and backend == "inductor" and not self._is_packed:
            graph.notes += (frozen_weights.NOTHING_TO_PACK,)

    @contextmanager
    def _capturing_a_failure(self, inputs: Sequence[Any]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (isinstance(error, frames.RESTART_SIGNALS) or is_out_of_memory(frames.root_cause(error))):
                current.call.captured = CapturedCall(self._source, inputs)
            raise

    def _backward_wrapper(
        self, traced: fx.GraphModule, inputs: Sequence[Any], region: AppliedRegion
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        # Tensors saved for the backward may need copies, in case later code writes to them. But a CUDA graph
        # saves copies anyway, and a whole model's outputs, such as logits, are too large to copy as a precaution.
        is_exposed = not (self._is_recorded or region.is_root)
        return backward_wrapper(traced, inputs, region, may_be_written_to=is_exposed)

    def _build(
        self, traced: fx.GraphModule, inputs: Sequence[Any], region: AppliedRegion
    ) -> Callable[..., Any]:
        compiler = self._adapted(
            compiler_for(region.settings, self.graph.backend), self.graph, traced, region
        )
        packed = self._packed(lambda *graph: taking_a_list(compiler(*graph)), traced, inputs)
        return (lambda *given: packed.run(list(given))) if packed else compiler(traced, inputs)

    def _adapted(
        self, compiler: compilers.Compiler, graph: Graph, traced: fx.GraphModule, region: AppliedRegion
    ) -> compilers.Compiler:
        """To one graph. ONNX Runtime's backend leaves its model with `graph`."""
        is_inference = graph.device.type == "cpu" and not torch.is_grad_enabled()
        if graph.backend == "inductor" and self._is_functional and is_inference and not region.is_root:
            return memory_formats.keeping_them(compiler, traced)
        if graph.backend == "eager" or region.settings.backend not in STOCK_BACKENDS:
            return lambda module, inputs: compiler(checkpoints.with_random_state(module), inputs)
        if compiler is not onnx_runtime.compile_graph:
            return compiler
        file = region.context.loaded_file

        def keep(exported: onnx_runtime.OnnxGraph) -> None:
            graph.onnx = graph.kernel_source = exported
            note_onnx_model(graph, file)

        saved = file.onnx_models if file else {}
        return partial(compiler, copies_weights=not self._why_no_copy, saved=saved, on_export=keep)

    def _packed(
        self,
        build: Callable[[fx.GraphModule, list[Any]], Boxed],
        traced: fx.GraphModule,
        inputs: Sequence[Any],
        is_piece: bool = False,
    ) -> frozen_weights.PackedCall | None:
        if not self._wants_copy or self._why_no_copy or self.graph.backend != "inductor":
            return None
        packed = frozen_weights.on_packed_weights(build, traced, inputs, is_piece)
        self._is_packed |= bool(packed and not packed.is_in_vain)
        return packed

    def run(self, *inputs: Any) -> Any:
        call, start = current.call, 0.0 if self.graph.is_whole else perf_counter()
        try:
            if self.graph.thunder:
                outputs = self._run_thunder(self.graph.thunder, call, inputs)
            elif self.enters_modes:
                outputs = _leaving_modes_on_error(self._compiled, inputs)
            else:
                outputs = self._compiled(*inputs)
        except checkpoints.SIGNALS:
            raise
        except Exception as error:
            if is_out_of_memory(error) or call.forward:
                raise
            call.captured = CapturedCall(self._source, inputs)
            failure = call.failure = explain.failure(
                error, "graph_error", "Its compiled graph failed with", call.region.forward_code[-1]
            )
        else:
            call.graphs.append(self.graph)
            if start and self.graph.device.type == "cpu":  # A card's work outlasts the call that launches it.
                call.in_pieces_s += perf_counter() - start
            if self._skips_marks:
                call.skipped_marks = True
            return outputs
        if not self._changes_inputs:
            return _leaving_modes_on_error(self._eager, inputs)
        self._raise_if_eager_does(inputs)
        call.failure_is_certain = True
        raise failure.error  # type: ignore[misc]

    def _raise_if_eager_does(self, inputs: Sequence[Any]) -> None:
        """The graph may have written to its inputs already, so the eager graph is run on copies of them."""
        with torch.no_grad():
            copies = [
                value.clone() if isinstance(value, Tensor) and position not in self._unchanged else value
                for position, value in enumerate(inputs)
            ]
            _leaving_modes_on_error(self._eager, copies)

    def _run_thunder(self, thunder: ThunderGraph, call: RegionCall, inputs: Sequence[Any]) -> Any:
        before, start = thunder.compilations(), perf_counter()
        outputs = self._compiled(*inputs)
        if thunder.compilations() > before:
            call.report(Compiled(perf_counter() - start))
            call.start_compiling()
        return outputs


def backward_wrapper(
    traced: fx.GraphModule, inputs: Sequence[Any], region: AppliedRegion, *, may_be_written_to: bool
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    # Autograd sees each operation, as it does without a plan. ONNX Runtime leaves gradients to eager.
    if region.settings.backend in ("eager", onnx_runtime.NAME):
        return lambda compiled: compiled
    return compiled_backward.wrapper_for(traced, inputs, may_be_written_to=may_be_written_to)


def taking_a_list(function: Callable[..., Any]) -> Boxed:
    def piece(given: list[Any]) -> Any:
        return function(*given)

    return piece


def _leaving_modes_on_error(graph: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    restore = modes.snapshot()
    try:
        return graph(*inputs)
    except BaseException:
        restore()
        raise
