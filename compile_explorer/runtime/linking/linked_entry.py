"""The entry through which Dynamo compiles a linked model, and the guard on the blocks that it did not trace."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx, nn

from compile_explorer.runtime.calls import AppliedRegion, Failure, RegionCall
from compile_explorer.runtime.compiling.compiled_graph import CompiledGraph
from compile_explorer.runtime.compiling.entry import Entry
from compile_explorer.runtime.compiling.optimised_compile import Outcome
from compile_explorer.runtime.linking.linked_graph import Link, LinkedGraph
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.dynamo import frames
from compile_explorer.torch_private.linking.block_guard import BlockGuard
from compile_explorer.torch_private.linking.signals import Unlinkable
from compile_explorer.torch_private.linking.tracing import Tracer


class LinkedCall(RegionCall):
    blocks: Mapping[nn.Module, Any]
    """Each one's runner."""
    link: Link | None = None
    """Set by the graph that it has reached."""
    tracer: Tracer | None = None

    def links(self, runner: object) -> bool:
        if self.tracer is None or runner not in self.blocks.values():
            return False
        if not (self.tracer.trace and self.tracer.trace.is_in_block):
            raise Unlinkable("it calls a block's forward directly, and not the block")
        return True


class LinkedEntry(Entry):
    def _compile(self, frame: frames.Frame, call: RegionCall) -> None:
        try:
            super()._compile(frame, call)
        except Unlinkable as problem:
            call.failure = Failure("graph_break", f"The model cannot be one graph, since {problem}.")

    def _trace(self, frame: frames.Frame, region: AppliedRegion) -> Outcome:
        call = current.call
        for runner in call.blocks.values():
            attachment = runner.attachment
            if attachment.reach == "bypassed":
                raise Unlinkable(f"the forward of {runner.path!r} was replaced after the plan was applied")
        if missing := call.blocks.keys() - set(region.identity().modules()):
            path = min(call.blocks[block].path for block in missing)
            raise Unlinkable(f"{path!r} was replaced or removed after the plan was applied")
        call.tracer = tracer = Tracer(frame.code, call.blocks)
        try:
            outcome = tracer.run(partial(super()._trace, frame, region))
        finally:
            call.tracer = None
        if not outcome.code or not tracer.trace:
            return outcome  # type: ignore[no-any-return]
        paths = {id(block): runner.path for block, runner in call.blocks.items()}
        guard = BlockGuard(tracer.trace, paths)
        if unmet := guard(frame.locals):
            raise Unlinkable(f"a guard on its blocks fails in the very call that was traced ({unmet:.200})")
        return replace(outcome, bind=guard)  # type: ignore[no-any-return]

    def _new_graph(
        self, traced: fx.GraphModule, inputs: Sequence[Any], region: AppliedRegion
    ) -> CompiledGraph:
        trace = current.call.tracer.trace
        if not trace or not trace.calls:
            raise Unlinkable("it calls none of its repeated blocks")
        return LinkedGraph(traced, inputs, region, trace.calls)
