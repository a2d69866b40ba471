"""The parts of a model that `generate`, `decode` and their like call by themselves, past the model's own `forward`."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from compile_explorer.runtime.ledger import INLINED
from compile_explorer.runtime.status import RegionStatus, State
from compile_explorer.structure.entry_methods import other_methods
from compile_explorer.structure.tree import Node

_MODALITIES = ("image", "audio")


def directly_called(region: Node) -> list[Node]:
    """A Hugging Face model's encoders, and what stands beside them but for the decoder: a projector, say."""
    model: Any = region.module
    if not (hasattr(type(model), "generate") and hasattr(type(model), "get_encoder")):
        return []
    takes_modality = "modality" in inspect.signature(model.get_encoder).parameters
    encoders = {model.get_encoder(), *(model.get_encoder(kind) for kind in _MODALITIES if takes_modality)}
    decoder = model.get_decoder() if hasattr(type(model), "get_decoder") else None
    found: dict[Node, None] = {}
    inside: set[Node] = set()
    for parent in region.walk():
        if parent not in inside and any(child.module in encoders for child in parent.children.values()):
            for child in parent.children.values():
                holds_decoder = any(node.module is decoder for node in child.walk())
                if child.has_forward and not holds_decoder and not isinstance(child.module, nn.Embedding):
                    found[child] = None
                    inside.update(child.walk())
    return list(found)


def with_side_calls(status: RegionStatus, sides: Sequence[RegionStatus]) -> RegionStatus:
    """A region's status, with what ran in its directly called parts."""
    if not status.calls and not status.reason and (called := [side for side in sides if side.calls]):
        return _from_sides_alone(status, called)
    if not status.calls and not status.reason and any(side.cause == "enclosing_compile" for side in sides):
        return replace(status, reason=INLINED, cause="enclosing_compile")
    for side in sides:
        if side.calls:
            how = "compiled" if side.state in ("compiled", "reused") else f"as {side.state}. {side.reason}"
            note = f"{side.path!r} is called past the region's forward, and ran by itself, {how}"
            status = replace(
                status,
                notes=tuple(dict.fromkeys((*status.notes, f"{note.rstrip('.')}.", *side.notes))),
                compile_s=status.compile_s + side.compile_s,
                graphs=(*status.graphs, *side.graphs),
                graphs_from_file=(*status.graphs_from_file, *side.graphs_from_file),
                graphs_built=status.graphs_built + side.graphs_built,
                recompiles=(*status.recompiles, *side.recompiles),
            )
            if status.state in ("compiled", "reused") and side.state not in ("compiled", "reused"):
                status = replace(
                    status,
                    state="partial",
                    reason=f"In {side.path!r}: {side.reason}",
                    cause=side.cause,
                    refused=side.refused,
                    breaks=side.breaks,
                )
    return status


def with_other_methods(status: RegionStatus, module: nn.Module, has_sides: bool) -> RegionStatus:
    """Says why a region may read as never called although the program uses it."""
    if status.state != "pending" or status.reason or not (methods := other_methods(type(module))):
        return status
    name, named = type(module).__name__, " or ".join(methods[:3])
    if has_sides:
        note = (
            f"Neither {name} nor a child of it has been called. What {named} computes by itself stays eager."
        )
    else:
        note = (
            f"The forward of {name} has not been called. If the program enters by {named}, that code stays "
            "eager: select the submodules that it calls, or wrap it with ce.compile_function."
        )
    return replace(status, notes=(*status.notes, note))


def _from_sides_alone(status: RegionStatus, sides: Sequence[RegionStatus]) -> RegionStatus:
    """For a region whose own `forward` has never run, as in a VAE that only decodes."""
    lagging = [side for side in sides if side.state not in ("compiled", "reused")]
    state: State = "compiled" if any(side.state == "compiled" for side in sides) else "reused"
    if lagging:
        state = "partial" if any(side.ran_compiled for side in sides) else lagging[0].state
    busiest = max(sides, key=lambda side: side.calls)
    first, *others = (repr(side.path) for side in sides)
    note = (
        f"{status.path or 'The model'} is entered past its forward. That method's own code runs eager, and "
        f"{', '.join([first, *others[:3]])}{' and others' * (len(others) > 3)} in it each run as a region."
    )
    return replace(
        busiest,
        path=status.path,
        state=state,
        cause=lagging[0].cause if lagging else None,
        refused=lagging[0].refused if lagging else None,
        reason=" ".join(f"In {side.path!r}: {side.reason}" for side in lagging or sides if side.reason),
        notes=tuple(dict.fromkeys([note, *(text for side in sides for text in side.notes)])),
        compile_s=sum(side.compile_s for side in sides),
        graphs=tuple(dict.fromkeys(graph for side in sides for graph in side.graphs)),
        graphs_built=sum(side.graphs_built for side in sides),
        breaks=tuple(dict.fromkeys(found for side in sides for found in side.breaks)),
        recompiles=tuple(found for side in sides for found in side.recompiles),
    )
