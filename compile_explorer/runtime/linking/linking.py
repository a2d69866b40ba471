"""Whether a linked plan can be linked on this model, and what its blocks' statuses say where it is not."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from compile_explorer.plans.plan import Plan, is_linkable
from compile_explorer.plans.regions import Region
from compile_explorer.runtime.backends import as_planned
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.plan_context import PlanContext
from compile_explorer.runtime.status import CudaGraphs, RegionStatus
from compile_explorer.structure.tree import ModuleTree, Node
from compile_explorer.torch_private import support
from compile_explorer.torch_private.dynamo.region_settings import LINKABLE

if TYPE_CHECKING:
    from compile_explorer.runtime.linking.runner import ModelRunner
    from compile_explorer.runtime.region import RegionRunner

_PAST_THE_MODEL = "It was called past the model's forward."
_NO_GRAPH = "Dynamo made no graph of the model's forward."
_MOST_REASONS = 3


class Linking:
    """Each block keeps its own runner, which serves any call that is not linked. Other plans pass through."""

    def __init__(
        self,
        plan: Plan,
        tree: ModuleTree,
        regions: Mapping[str, Region],
        runners: Mapping[str, "RegionRunner"],
        context: PlanContext,
    ) -> None:
        self.runners: dict[ModelRunner, nn.Module] = {}
        """Those of the model, or of each model in a pipeline."""
        self._runners = runners
        self._of_block: dict[str, ModelRunner | str] = {}
        for model in tree.components if plan.is_linked else ():
            inside = set(model.walk())
            blocks = {p: r for p, r in regions.items() if r.node in inside and p not in self._of_block}
            if blocks and (why := _why_never(plan, model)):
                context.log_once(why, "The plan is not linked, and runs block by block.")
                self._of_block |= dict.fromkeys(blocks, why)
            elif blocks:
                from compile_explorer.runtime.linking import runner  # It needs what was just checked.

                linked = runner.ModelRunner(
                    model, {r.node.module: runners[p] for p, r in blocks.items()}, context
                )
                self.runners[linked] = model.module
                self._of_block |= dict.fromkeys(blocks, linked)

    def applied_to(self, status: RegionStatus) -> RegionStatus:
        if (model := self._of_block.get(status.path)) is None:
            return status
        if isinstance(model, str):
            return _with_note(status, f"Not linked. {model}")
        block = self._runners[status.path]
        linked = sum(times for ran, times in dict(block.ledger.calls).items() if ran.how == "linked")
        if linked and model.ledger.cuda_graphs:
            whole = model.ledger.cuda_graphs.status()
            status = replace(status, cuda_graphs=_together(status.cuda_graphs, whole, block is model.first))
        if not (apart := status.calls - linked):
            return status
        reasons = [ran.why_eager or _NO_GRAPH for ran in list(model.ledger.calls) if ran.is_eager]
        why = " ".join(reasons[-_MOST_REASONS:]) or _PAST_THE_MODEL
        return _with_note(
            status, f"Not linked in {apart:,} of its {status.calls:,} calls, which ran block by block. {why}"
        )

    def outer_graphs(self) -> dict[str, list[Graph]]:
        """By the path of each linked model: those that have run around its blocks."""
        return {
            runner.forward.region.path: [
                piece for graph in runner.ledger.graphs for piece in graph.outer_pieces
            ]
            for runner in self.runners
        }

    def artifacts(self, path: str) -> dict[str, str]:
        model = self._of_block.get(path)
        graphs = () if model is None or isinstance(model, str) else model.ledger.graphs
        text = "\n\n".join(f"# Graph {graph.number}\n{graph.fx_code}" for graph in graphs)
        return {"Linked graph": text} if text else {}


def _with_note(status: RegionStatus, note: str) -> RegionStatus:
    return replace(status, notes=(*status.notes, note), not_linked=note)


def _together(block: CudaGraphs | None, model: CudaGraphs, is_first: bool) -> CudaGraphs:
    """The first block alone counts what was recorded for all."""
    own = block or CudaGraphs(0, 0, 0, "")
    return CudaGraphs(
        own.recorded + (model.recorded if is_first else 0),
        own.replays + model.replays,
        own.backward_replays,
        model.why_not or own.why_not,
    )


def _why_never(plan: Plan, model: Node) -> str:
    settings = plan.rules[0].settings
    if settings is None or not is_linkable(plan):
        return "The plan has further rules, and one graph has one setting for the whole model."
    if not model.has_forward:
        return f"{model.class_name} has no forward that calls its blocks."
    if settings.nvtx:
        return "nvtx=True asks for a range around each block's call."
    if settings.dimensions:
        return "dynamic= names arguments of the blocks, which are no inputs of one graph. dynamic=True can be linked."
    if others := [name for name in settings.dynamo or () if name not in LINKABLE]:
        return f"With Dynamo's {others[0]} set, one block's trace may not stand for the others."
    if as_planned(settings).backend == "thunder":
        return "Thunder compiles a graph only when it runs."
    if problem := support.why_unusable("linking.tracing"):
        return f"Linking does not fit torch {torch.__version__} ({problem})."
    return ""
