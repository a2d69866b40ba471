"""Making the dimensions that `dynamic={...}` names symbolic in a region's first graph."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from compile_explorer.runtime.calls import RegionCall
from compile_explorer.runtime.compiling.inlined_methods import arguments
from compile_explorer.runtime.ledger import Noted
from compile_explorer.structure.arguments import by_name, signature_of, tensors_in
from compile_explorer.torch_private.dynamo.shape_marks import marked_dynamic


def with_dimensions_marked(call: RegionCall, frame_locals: dict[str, Any]) -> AbstractContextManager[None]:
    if call.arguments is None:
        return nullcontext()
    return marked_dynamic([(t, indices) for t, indices in _dimensions(call, frame_locals) if indices])


def _dimensions(call: RegionCall, frame_locals: dict[str, Any]) -> Iterator[tuple[Tensor, set[int]]]:
    """Other tensors follow in their dimensions of the same size.

    A mask or a position table of static length would pin the named dimension again, and after a graph break
    the frame holds only what was computed from the arguments.
    """
    assert call.arguments is not None
    forward, args, kwargs = call.arguments
    wanted, given = call.region.settings.dimensions, by_name(signature_of(forward), args, kwargs)
    named: dict[int, Tensor] = {}
    sizes: set[int] = set()
    for name in wanted.keys() & given.keys():
        tensors = [tensor for _, tensor in tensors_in(given[name]) if _has_sizes(tensor)]
        for tensor in tensors:
            indices = {index % tensor.ndim for index in wanted[name] if -tensor.ndim <= index < tensor.ndim}
            named[id(tensor)] = tensor
            sizes.update(tensor.shape[index] for index in indices)
            yield tensor, indices
        if isinstance(value := given[name], Tensor):
            for index in (index for index in wanted[name] if not -value.ndim <= index < value.ndim):
                note = f"dynamic= names dimension {index} of {name}, which has only {value.ndim}."
                call.report(Noted(note))
    others = (*(tensor for _, tensor in tensors_in(given)), *arguments(frame_locals))
    for tensor in others:
        if _has_sizes(tensor) and id(tensor) not in named:
            yield tensor, {index for index, size in enumerate(tensor.shape) if size > 1 and size in sizes}


def _has_sizes(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and not value.is_nested
