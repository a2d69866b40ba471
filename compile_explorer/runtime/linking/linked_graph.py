"""The graph of a linked model: each kind of piece is compiled once, and one function calls them in turn."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import fx, nn

from compile_explorer.errors import BackendError
from compile_explorer.runtime import onnx_runtime
from compile_explorer.runtime.backends import (
    as_planned,
    compiler_for,
    compiler_without_cuda_graphs,
    uses_cuda_graphs,
)
from compile_explorer.runtime.calls import AppliedRegion
from compile_explorer.runtime.compiling import compiled_graph
from compile_explorer.runtime.compiling.compiled_graph import CompiledGraph, taking_a_list
from compile_explorer.runtime.compiling.graph_nodes import following_kernels
from compile_explorer.runtime.cuda_graphs import Unrecorded
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.kernels.listing import GraphNode
from compile_explorer.runtime.ledger import Noted
from compile_explorer.torch_private import checkpoints, compilers, support
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.linking.pieces import CutGraph, Variant
from compile_explorer.torch_private.linking.reusable_guards import getter
from compile_explorer.torch_private.linking.signals import Unlinkable
from compile_explorer.torch_private.linking.tracing import BlockCall


@dataclass
class LinkedBlockCall:
    block: "weakref.ref[nn.Module]"
    notes: tuple[str, ...]
    graphs: list[Graph] = field(default_factory=list)
    """Its piece's, unless it computes nothing."""


@dataclass(eq=False)
class Link:
    """What runs when one graph of the model does."""

    whole: Graph
    block_calls: list[LinkedBlockCall]


class LinkedGraph(CompiledGraph):
    def __init__(
        self, traced: fx.GraphModule, inputs: Sequence[Any], region: AppliedRegion, calls: Sequence[BlockCall]
    ) -> None:
        cut, read = CutGraph(traced), cache(getter)
        # The first block of a variant has to be traced anyway.
        later = {piece.block_call for variant in cut.variants for piece in variant.pieces[1:]}
        self._calls = [
            LinkedBlockCall(call.block, _notes(call) if number in later else ())
            for number, call in enumerate(calls)
        ]
        self._weights = [
            (block, read(tuple(expression for _, expression in ways)))
            for block, ways in groupby(cut.weights, key=lambda way: way[0])
        ]
        pieces = {variant: cut.graph_of(variant) for variant in cut.variants}
        self._parts = traced, cut, pieces
        eager = {
            variant: taking_a_list(checkpoints.with_random_state(module).forward)
            for variant, (module, _) in pieces.items()
        }
        super().__init__(cut.joined(eager), inputs, region)
        del self._parts  # They hold the trace, and with it the model.
        self._changes_inputs |= compilers.changes_its_inputs(traced)
        self.enters_modes = compilers.may_change_modes(traced) and not self._is_functional
        whole = self.graph
        for graph in (*whole.outer_pieces, *(graph for call in self._calls for graph in call.graphs)):
            # `save_compiled` finds every piece through the blocks.
            if not graph.onnx:
                graph.build = whole.build
                graph.is_from_file, graph.file_note = whole.is_from_file, whole.file_note
        self._link = Link(self.graph, self._calls)

    def run(self, *inputs: Any) -> Any:
        current.call.link = self._link
        weights: list[Any] = []
        for block, read in self._weights:
            weights += read(block())
        return super().run(*inputs, *weights)

    def _backward_wrapper(
        self, traced: fx.GraphModule, inputs: Sequence[Any], region: AppliedRegion
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        return lambda compiled: compiled  # Each piece has a backward of its own.

    def _build(
        self, traced: fx.GraphModule, inputs: Sequence[Any], region: AppliedRegion
    ) -> Callable[..., Any]:
        whole, cut, pieces = self._parts
        why_not = self._why_unrecordable(whole, pieces.values(), region)
        # The call that makes a static cache moves its lengths from the host. The later ones can be recorded.
        if why_not and not self._skips_marks:
            raise Unlinkable(why_not)
        choose = compiler_without_cuda_graphs if self._is_recorded else compiler_for
        compiler = choose(region.settings, self.graph.backend)
        joined = cut.joined({v: self._compile(compiler, v, *piece, region) for v, piece in pieces.items()})
        if not self._is_recorded:
            return joined.forward
        if why_not:
            return Unrecorded(joined.forward, f"it made a static cache, and {why_not}")
        from compile_explorer.torch_private.linking import recording

        return recording.recorded(joined, self.graph.device)

    def _why_unrecordable(
        self, whole: fx.GraphModule, pieces: Iterable[tuple[fx.GraphModule, list[Any]]], region: AppliedRegion
    ) -> str:
        """Empty too where no CUDA graph is wanted."""
        device, settings = self.graph.device, as_planned(region.settings)
        backend = self.graph.backend if settings is region.settings else settings.backend_name
        backend = "inductor" if backend == "auto" else backend
        if device.type not in compiled_graph.RECORDING_DEVICES or not uses_cuda_graphs(settings, backend):
            return ""
        if problem := support.why_unusable("linking.recording"):
            raise Unlinkable(f"its CUDA graph cannot be recorded on torch {torch.__version__} ({problem})")
        from compile_explorer.torch_private.linking import recording

        return recording.why_unrecordable(
            whole, pieces, device, inlines_scalars=backend == "inductor", place=_place
        )

    def _compile(
        self,
        compiler: compilers.Compiler,
        variant: Variant,
        module: fx.GraphModule,
        inputs: list[Any],
        region: AppliedRegion,
    ) -> Callable[[list[Any]], Any]:
        if variant.stays_eager:
            return taking_a_list(module.forward)
        calls = [self._calls[piece.block_call] for piece in variant.pieces if piece.block_call is not None]
        builder = calls[0].block if calls else region.identity
        graph = Graph(builder, self.graph.backend, self.graph.device, module.code.strip(), is_whole=True)
        for call in calls:
            call.graphs.append(graph)
        if len(calls) < len(variant.pieces):
            self.graph.outer_pieces.append(graph)
        compiler = self._adapted(compiler, graph, module, region)

        def build(module: fx.GraphModule, inputs: list[Any]) -> Callable[[list[Any]], Any]:
            direct = None
            with_eager_gradients = compiled_graph.backward_wrapper(
                module, inputs, region, may_be_written_to=variant.may_be_written_to
            )
            # Another backend may wrap AOTAutograd's code in work of its own.
            if (self._is_functional or graph.backend == onnx_runtime.NAME) and _may_call_directly(region):
                from compile_explorer.torch_private.linking.direct_calls import compile_for_direct_calls

                compiled, direct = compile_for_direct_calls(partial(compiler, module, inputs), inputs)
            else:
                compiled = compiler(module, inputs)
            if not callable(compiled):
                raise BackendError(f"the backend returned {compiled!r:.80}, not a callable")
            return direct or taking_a_list(with_eager_gradients(compiled))

        first = variant.pieces[0]
        block = None if first.block_call is None else self._calls[first.block_call].block()
        path = next((name for name, part in region.identity().named_modules() if part is block), "")
        with following_kernels(graph, module, region, self._parts[1].sources_of(variant), path):
            packed = self._packed(build, module, inputs, is_piece=True)
            piece_code = packed.run if packed else build(module, inputs)
        if packed:
            variant.takes_any_layout = packed.images
            variant.gives_channels_last = packed.channels_last_outputs
        graph.has_other_lines = len({tuple(map(_last_line, piece.nodes)) for piece in variant.pieces}) > 1
        return piece_code


def _may_call_directly(region: AppliedRegion) -> bool:
    if region.context.why_off("shortcut"):
        return False  # The blocks' notes say so already.
    if problem := support.why_unusable("linking.direct_calls"):
        note = f"Linked blocks are called through torch's wrappers, on torch {torch.__version__} ({problem})."
        current.call.report(Noted(note))
    return not problem


def _last_line(node: fx.Node) -> object:
    return GraphNode(node.name, "", node.stack_trace or "").stack[-1:]


def _place(stack_trace: str) -> str:
    return "".join(f", at {line}" for line in GraphNode("", "", stack_trace).stack[-1:])


def _notes(call: BlockCall) -> tuple[str, ...]:
    if not call.why_traced:
        return ()
    return (f"It needed a trace of its own, which makes the first call longer: {call.why_traced}.",)
