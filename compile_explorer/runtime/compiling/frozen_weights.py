"""`freeze_weights=True`: whether a graph may run on a copy of its weights, and calling one that does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from compile_explorer.runtime.calls import AppliedRegion
from compile_explorer.torch_private import support
from compile_explorer.torch_private.current import current

if TYPE_CHECKING:
    from compile_explorer.torch_private.weights.packing import Packed, Recipe

Boxed = Callable[[list[Any]], Any]
"""Compiled code that takes its inputs as a list, which it may empty."""

NOTHING_TO_PACK = (
    "freeze_weights found nothing to pack in a graph. It packs the float32 weights of 2-d convolutions, and of "
    "matrix products with at most 512 rows, outside autocast."
)


def needs_gradients(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in inputs
    )


def why_no_copy(inputs: Sequence[Any], region: AppliedRegion, device: torch.device) -> str:
    if needs_gradients(inputs):
        return "the call needs gradients. For inference, call the model under torch.no_grad()"
    if device.type != "cpu":
        return f"weights are packed on the CPU only, and not on {device.type}"
    if problem := support.why_unusable("weights.packing"):
        return f"writes to them cannot be seen on torch {torch.__version__} ({problem})"
    return region.why_no_copy


def on_packed_weights(
    build: Callable[[fx.GraphModule, list[Any]], Boxed],
    traced: fx.GraphModule,
    inputs: Sequence[Any],
    is_piece: bool,
) -> "PackedCall | None":
    """Its `run` takes the inputs of `traced`. None, and nothing is built, where that can stay as it is."""
    from compile_explorer.torch_private.weights.packing import with_packed_weights

    packed = with_packed_weights(traced, inputs, is_piece)
    return PackedCall(packed, build(packed.graph, packed.inputs)) if packed else None


class PackedCall:
    def __init__(self, packed: "Packed", compiled: Boxed) -> None:
        from compile_explorer.torch_private.weights.writes import for_reading

        self._compiled, self._for_reading = compiled, for_reading
        self._kept, self._tables, self._recipes = packed.kept, packed.tables, packed.recipes
        self.is_in_vain = packed.is_in_vain
        self.images, self.channels_last_outputs = packed.images, packed.channels_last_outputs
        self._sources = sorted({at for recipe in packed.recipes for at in recipe.sources if at is not None})

    def run(self, given: list[Any]) -> Any:
        weights = [given[at] for at in self._sources]
        copies = current.call.region.context.weight_copies.get(
            self, weights, partial(self._all_copies, given)
        )
        for at in self.images:
            given[at] = given[at].contiguous(memory_format=torch.channels_last)
        inputs = [given[at] for at in self._kept]
        # Inductor's kernel would ask for a writable pointer, which counts as a write.
        for place in self._tables:
            inputs[place] = self._for_reading(inputs[place])
        given.clear()
        return self._compiled(inputs + copies)

    def _all_copies(self, given: list[Any]) -> tuple[list[Tensor], int]:
        """Each is kept by itself too, so that the graphs for other shapes share it."""
        return [self._copy(recipe, given) for recipe in self._recipes], 0

    def _copy(self, recipe: "Recipe", given: list[Any]) -> Tensor:
        sources = [None if at is None else given[at] for at in recipe.sources]

        def make() -> tuple[Tensor, int]:
            readable = [None if source is None else self._for_reading(source) for source in sources]
            copy = recipe.function(*readable, *recipe.constants)
            return copy, 0 if copy is readable[0] else copy.numel() * copy.element_size()

        layouts = tuple(None if source is None else (source.shape, source.stride()) for source in sources)
        weights = [source for source in sources if source is not None]
        copies = current.call.region.context.weight_copies
        return copies.get((recipe.function, recipe.constants, layouts), weights, make)  # type: ignore[no-any-return]
