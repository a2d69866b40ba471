"""One compiled graph. Status rests on these: each tells the current call that it has run."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from compile_explorer.runtime import explain
from compile_explorer.runtime.calls import Call, Failure, current
from compile_explorer.runtime.cuda_graphs import CudaGraphed
from compile_explorer.runtime.thunder import ThunderGraph
from compile_explorer.torch_private import compilers, frames

_numbers = itertools.count(1)


class Graph:
    def __init__(
        self, traced: fx.GraphModule, inputs: Sequence[Any], compiler: compilers.Compiler, cuda_graphs: bool
    ) -> None:
        self.builder = current.call.history.identity
        self.is_whole = False
        """Whether it covers a region's `forward` from start to end."""
        self._changes_inputs = compilers.changes_its_inputs(traced)
        self.may_change_modes = compilers.may_change_modes(traced)
        compilers.materialize(traced)
        self._fx_code = traced.code.strip()
        # Backends rewrite the graph that they are given, and may replace its `forward`.
        self._eager = traced.forward
        self._generated: list[str] = []
        skips = compilers.cuda_graph_skips()
        with compilers.recording_generated_code(self._generated):
            self._compiled = compiler(traced, inputs)
        if not callable(self._compiled):
            raise TypeError(f"the backend returned {self._compiled!r:.80}, not a callable")
        self.thunder = self._compiled if isinstance(self._compiled, ThunderGraph) else None
        if cuda_graphs:
            self._compiled = CudaGraphed(self._compiled, skips)
        self.number = next(_numbers)

    @property
    def skipped_cuda_graph(self) -> bool:
        return isinstance(self._compiled, CudaGraphed) and self._compiled.was_skipped

    def run(self, *inputs: Any) -> Any:
        call = current.call
        try:
            thunder = self.thunder
            outputs = self._run_thunder(thunder, call, inputs) if thunder else self._compiled(*inputs)
        except frames.CHECKPOINT_SIGNALS:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = explain.describe_error(error, call.history.forward_code[-1])
            call.failure = Failure(f"Its compiled graph failed with {reason}", error)
            if self._changes_inputs:
                call.failure_is_certain = True
                raise
        else:
            call.graphs.append(self)
            return outputs
        return self._eager(*inputs)

    def artifacts(self) -> dict[str, str]:
        texts = {
            "FX graph": self._fx_code,
            "Inductor code": "\n\n".join(dict.fromkeys(self._generated)),
            "Thunder trace": self.thunder.trace_text() if self.thunder else "",
        }
        return {title: text for title, text in texts.items() if text}

    def _run_thunder(self, thunder: ThunderGraph, call: Call, inputs: Sequence[Any]) -> Any:
        before, start = thunder.compilations(), time.perf_counter()
        outputs = self._compiled(*inputs)
        if thunder.compilations() > before:
            call.history.compile_s += time.perf_counter() - start
            call.start_compiling()
        return outputs


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA and XPU raise an error of its own kind.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(phrase in str(error) for phrase in ("DefaultCPUAllocator", "out of memory"))
    )
