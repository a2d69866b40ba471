"""Building one FX graph with a backend, running it, and telling a compiler's fault from a bad input."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from compile_explorer.errors import BackendError
from compile_explorer.runtime.backends import compiler_for, uses_cuda_graphs
from compile_explorer.runtime.calls import AppliedRegion, RegionCall
from compile_explorer.runtime.compiling import explain, static_caches
from compile_explorer.runtime.cuda_graphs import CudaGraphed
from compile_explorer.runtime.graph import Graph, is_out_of_memory
from compile_explorer.runtime.ledger import Compiled
from compile_explorer.runtime.shipping.loaded_file import building
from compile_explorer.runtime.thunder import ThunderGraph
from compile_explorer.torch_private import checkpoints, compilers, modes
from compile_explorer.torch_private.autograd import compiled_backward
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.dynamo import frames

RECORDING_DEVICES = ("cuda",)


class CompiledGraph:
    def __init__(self, traced: fx.GraphModule, inputs: Sequence[Any], region: AppliedRegion) -> None:
        # Read from the inputs, since a model may move after the plan is applied.
        devices = [value.device for value in inputs if isinstance(value, Tensor)] or [region.device]
        device = next((device for device in devices if device.type != "cpu"), devices[0])
        backend, _ = region.context.choose_backend(region.settings, device)
        self._changes_inputs = compilers.changes_its_inputs(traced)
        self.input_sources = compilers.input_sources(traced)
        self._unchanged = compilers.unchanged_parameters(traced)
        # Inductor and aot_eager turn what a mode does into operators; other backends may enter the mode.
        self._is_functional = isinstance(region.settings.backend, str) and backend in (
            "inductor",
            "aot_eager",
        )
        self.enters_modes = compilers.may_change_modes(traced) and not self._is_functional
        compilers.materialize(traced)
        # Backends rewrite the graph that they are given, and may replace its `forward`.
        self._eager = traced.forward
        self.graph = graph = Graph(region.identity, backend, device, traced.code.strip())
        self.traced_code = frames.traced_code()
        self._skips_marks = static_caches.skips_marks(self.traced_code)
        self._is_recorded = device.type in RECORDING_DEVICES and uses_cuda_graphs(region.settings, backend)
        with_eager_gradients = self._backward_wrapper(traced, inputs, region)
        build = partial(self._build, traced, inputs, region)
        with (
            compilers.recording_generated_code(graph.generated_code),
            building(graph, region.context.loaded_file),
        ):
            self._compiled = CudaGraphed(build) if self._is_recorded else build()
        if not callable(self._compiled):
            raise BackendError(f"the backend returned {self._compiled!r:.80}, not a callable")
        if isinstance(self._compiled, ThunderGraph):
            graph.thunder = self._compiled
        self._compiled = with_eager_gradients(self._compiled)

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
        return compiler_for(region.settings, self.graph.backend)(traced, inputs)

    def run(self, *inputs: Any) -> Any:
        call = current.call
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
            failure = call.failure = explain.failure(
                error, "graph_error", "Its compiled graph failed with", call.region.forward_code[-1]
            )
        else:
            call.graphs.append(self.graph)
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
        before, start = thunder.compilations(), time.perf_counter()
        outputs = self._compiled(*inputs)
        if thunder.compilations() > before:
            call.report(Compiled(time.perf_counter() - start))
            call.start_compiling()
        return outputs


def backward_wrapper(
    traced: fx.GraphModule, inputs: Sequence[Any], region: AppliedRegion, *, may_be_written_to: bool
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    if region.settings.backend == "eager":  # Autograd sees each operation, as it does without a plan.
        return lambda compiled: compiled
    return compiled_backward.wrapper_for(traced, inputs, may_be_written_to=may_be_written_to)


def _leaving_modes_on_error(graph: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    restore = modes.snapshot()
    try:
        return graph(*inputs)
    except BaseException:
        restore()
        raise
