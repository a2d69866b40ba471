"""The parts of a model that `generate` calls by themselves, past the model's own `forward`."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from compile_explorer.runtime.status import INLINED_NOTE, RegionStatus
from compile_explorer.structure.tree import Node

_MODALITIES = ("image", "audio")


def side_entrances(region: Node) -> list[Node]:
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


def with_side_calls(status: RegionStatus, sides: Iterable[RegionStatus]) -> RegionStatus:
    """A region's status, with what ran through its side entrances."""
    for side in sides:
        if side.calls:
            how = "compiled" if side.state in ("compiled", "reused") else f"as {side.state}. {side.reason}"
            note = f"{side.path!r} is called past the region's forward, and ran by itself, {how}"
            status = replace(
                status,
                notes=tuple(
                    dict.fromkeys(
                        (*status.notes, f"{note.rstrip('.')}.", *(n for n in side.notes if n != INLINED_NOTE))
                    )
                ),
                compile_s=status.compile_s + side.compile_s,
                graphs=(*status.graphs, *side.graphs),
                graphs_built=status.graphs_built + side.graphs_built,
                recompiles=(*status.recompiles, *side.recompiles),
            )
            if status.state in ("compiled", "reused") and side.state not in ("compiled", "reused"):
                status = replace(
                    status, state="partial", reason=f"In {side.path!r}: {side.reason}", breaks=side.breaks
                )
    return status
