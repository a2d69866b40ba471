"""Rewriting a graph so that it takes packed weights as inputs.

Inductor's own freezing bakes each weight into its graph, so alike blocks cannot share one, and a write goes unseen.
This can go when Inductor packs a weight that is an input.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch._prims_common import make_contiguous_strides_for
from torch.fx.operator_schemas import normalize_function

from compile_explorer.torch_private import compilers
from compile_explorer.torch_private.linking.examples import example
from compile_explorer.torch_private.memory_formats import (
    convolution_arguments,
    is_float32,
    is_pointwise,
    unfolding,
)
from compile_explorer.torch_private.required import require_names
from compile_explorer.torch_private.weights import operators, writes

_MOST_ROWS = 512
"""Past this, the library's own packing is a small part of a product."""
_MOST_UNFOLDED_PIXELS = 96
_FEWEST_ELEMENTS = 2**14
_STATISTICS = ("running_mean", "running_var", "weight", "bias")
_READS_ANY_LAYOUT = "compile_explorer_reads_any_layout"
_KEEPING_LAYOUT = (
    F.max_pool2d,
    operator.add,
    operator.iadd,
    F.relu,
    torch.relu,
    F.silu,
    F.hardtanh,
    F.hardswish,
    F.leaky_relu,
    F.gelu,
)


@dataclass(frozen=True)
class Recipe:
    """How an input is made from weights."""

    function: Callable[..., Tensor]
    constants: tuple[Any, ...]
    sources: tuple[int | None, ...]
    """The weights' positions among the original inputs. None is for one that the layer lacks."""


@dataclass(frozen=True)
class Packed:
    graph: fx.GraphModule
    inputs: list[Any]
    """Examples: those of `kept`, then one for each of `recipes`."""
    kept: list[int]
    tables: list[int]
    """The places in `kept` of embeddings' tables. One may be tied to a weight that this graph or another packs."""
    recipes: list[Recipe]
    images: list[int]
    """The positions among the original inputs of those that it takes as channels last."""
    channels_last_outputs: list[int]
    """Where eager's are contiguous."""

    @property
    def is_in_vain(self) -> bool:
        return all(recipe.function is as_it_is for recipe in self.recipes)


def check() -> None:
    writes.check()
    operators.check()
    require_names(["torch._guards:TracingContext.get"])


def as_it_is(weight: Tensor) -> Tensor:
    """For a product with too many rows to gain from panels. Inductor asks for a writable pointer to each input, and
    that would cost another graph its copy of this weight. So it gets the same memory as another tensor.
    """
    return weight


def folded_kernel(
    weight: Tensor, variance: Tensor | None, gain: Tensor | None, eps: float, *geometry: Any
) -> Tensor:
    """A convolution's weight, scaled by the batch norm that follows it, in oneDNN's own layout."""
    scaled = weight if variance is None else weight * _scale(variance, gain, eps).view(-1, 1, 1, 1)
    return torch.ops.mkldnn._reorder_convolution_weight(scaled, *geometry)  # type: ignore[no-any-return]


def folded_panels(
    weight: Tensor, bias: Tensor | None, mean: Any, variance: Any, gain: Any, shift: Any, eps: float
) -> Tensor:
    """The same for a convolution that runs as a product, with the pixels as rows."""
    matrix = weight.flatten(1)
    if variance is not None:
        matrix = matrix * _scale(variance, gain, eps)[:, None]
        bias = folded_bias(bias, mean, variance, gain, shift, eps)
    return operators.panels(matrix, bias, is_transposed=True)


def folded_bias(
    bias: Tensor | None, mean: Tensor, variance: Tensor, gain: Tensor | None, shift: Tensor | None, eps: float
) -> Tensor:
    scaled = (-mean if bias is None else bias - mean) * _scale(variance, gain, eps)
    return scaled if shift is None else scaled + shift


def _scale(variance: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return (variance + eps).rsqrt() * (1 if gain is None else gain)


def with_packed_weights(traced: fx.GraphModule, inputs: Sequence[Any], is_piece: bool) -> Packed | None:
    """None where it has no weight to pack, and no table. `traced` stays as it is.

    The pieces of a linked graph may pass each other images as channels last, since no code of the user's sees those.
    """
    rewriter = _Rewriter(traced, is_piece)
    graph, originals = rewriter.graph, rewriter.originals
    used = {at for recipe in rewriter.recipes.values() for at in recipe.sources if at is not None}
    kept = [at for at, node in enumerate(originals) if node.users or at not in used]
    for at in used - set(kept):
        graph.erase_node(originals[at])
    tables = [place for place, at in enumerate(kept) if _is_embedding_table(originals[at])]
    if not (rewriter.recipes or tables):
        return None
    images = [at for at in kept if is_piece and _is_image_in_any_layout(originals[at])]
    examples = list(inputs)
    for at in images:
        with torch._guards.TracingContext.get().fake_mode:  # type: ignore[union-attr]
            examples[at] = torch.empty_like(inputs[at], memory_format=torch.channels_last)
        originals[at].meta["example_value"] = examples[at]
    module = fx.GraphModule(traced, graph)
    compilers.copy_dynamos_records(traced, module)
    examples = [*(examples[at] for at in kept), *(example(node) for node in rewriter.recipes)]
    recipes = list(rewriter.recipes.values())
    return Packed(module, examples, kept, tables, recipes, images, rewriter.channels_last_outputs)


class _Rewriter:
    def __init__(self, traced: fx.GraphModule, is_piece: bool) -> None:
        self.graph, self.recipes = fx.Graph(), dict[fx.Node, Recipe]()
        self._is_piece, self.channels_last_outputs = is_piece, list[int]()
        copies: dict[fx.Node, fx.Node] = {}
        for node in traced.graph.nodes:
            copies[node] = self.graph.node_copy(node, copies.__getitem__)
            if node.op == "placeholder":
                copies[node]._dynamo_source = getattr(node, "_dynamo_source", None)
        self.originals = list(self.graph.find_nodes(op="placeholder"))
        self._last_input = self.originals[-1] if self.originals else None
        self._read_only = {
            node: at for at, node in enumerate(self.originals) if all(map(_only_reads, node.users))
        }
        self._convolutions: list[fx.Node] = []
        rewrites: dict[Any, Callable[[fx.Node], None]] = {F.linear: self._linear, torch.addmm: self._addmm}
        if torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
            rewrites[torch.conv2d] = self._convolution
        for node in list(self.graph.nodes):
            if node.op == "call_function" and node.target in rewrites and is_float32(node):
                rewrites[node.target](node)
        for node in self._convolutions:
            self._restore_layout_after(node)

    def _linear(self, node: fx.Node) -> None:
        given = dict(zip(("input", "weight", "bias"), node.args, strict=False)) | node.kwargs
        self._product(node, given["input"], given["weight"], given.get("bias"), is_transposed=True)

    def _addmm(self, node: fx.Node) -> None:
        """As in GPT-2's `Conv1D`."""
        if not node.kwargs:
            bias, rows, weight = node.args
            self._product(node, rows, weight, bias, is_transposed=False)

    def _product(self, node: fx.Node, given: Any, weight: Any, bias: Any, *, is_transposed: bool) -> None:
        if not (self._is_weight(weight) and example(weight).ndim == 2 and is_float32(given)):
            return
        columns, depth = example(weight).shape[:: 1 if is_transposed else -1]
        *leading, _ = map(_hint, example(given).shape)
        if columns * depth < _FEWEST_ELEMENTS:
            return
        if not 0 < math.prod(leading) <= _MOST_ROWS:
            layout = example(weight).shape, example(weight).stride()
            node.replace_input_with(weight, self._input(as_it_is, (), [weight], *layout))
            return
        is_bias_packed = self._is_fixed(bias) and example(bias).shape == (columns,)
        sources, shape = [weight, bias if is_bias_packed else None], operators.panels_shape(columns, depth)
        packed = self._input(operators.panels, (is_transposed,), sources, shape)
        with self.graph.inserting_before(node):
            previous, result = node.prev, self._own(operators.packed_linear, given, packed, columns)
            if bias is not None and not is_bias_packed:
                result = self.graph.call_function(operator.iadd, (result, bias))
        self._replace(node, result, previous)

    def _convolution(self, node: fx.Node) -> None:
        given = convolution_arguments(node)
        image, weight, bias, groups = given["input"], given["weight"], given["bias"], given["groups"]
        geometry = [given[name] for name in ("padding", "stride", "dilation")]
        is_known = all(type(size) is int for size in (*chain(*geometry), groups))
        if not (is_known and self._is_weight(weight) and is_float32(image) and example(image).ndim == 4):
            return
        last, norm = self._norm_after(node, bias)
        statistics = mean, variance, gain, shift = [norm.get(name) for name in _STATISTICS]
        eps, shape, previous = norm.get("eps", 0.0), example(weight).shape, node.prev
        call: Any = self.graph.call_function
        if _is_quicker_as_product(node) and groups == 1 and (bias is None or self._is_fixed(bias)):
            size = operators.panels_shape(shape[0], shape[1:].numel())
            packed = self._input(folded_panels, (eps,), [weight, bias, *statistics], size)
            with self.graph.inserting_before(node):
                if is_pointwise(node):
                    entry = rows = call(torch.permute, (image, (0, 2, 3, 1)))
                else:
                    entry = call(F.unfold, unfolding(node))
                    by_pixel = call(torch.unflatten, (entry, 2, tuple(example(node).shape[2:])))
                    rows = call(torch.permute, (by_pixel, (0, 2, 3, 1)))
                product = self._own(operators.packed_linear, rows, packed, shape[0])
                result = call(torch.permute, (product, (0, 3, 1, 2)))
        else:
            constants = eps, *geometry, groups, tuple(map(_hint, example(image).shape))
            # These strides are those that oneDNN's tensors report.
            kernel = self._input(folded_kernel, constants, [weight, variance, gain], shape, (1, 0, 0, 0))
            if norm:
                bias = self._input(folded_bias, (eps,), [bias, mean, variance, gain, shift], shape[:1])
            with self.graph.inserting_before(node):
                entry = self._own(operators.barrier, image)
                arguments: Any = entry, kernel, bias, *geometry, groups, "none", [], ""
                convolved = self.graph.call_function(
                    torch.ops.mkldnn._convolution_pointwise.default, arguments
                )
                result = self._own(operators.barrier, convolved)
        if last is not node:
            last.replace_all_uses_with(node)
            self.graph.erase_node(last)
        self._replace(node, result, previous)
        entry.meta[_READS_ANY_LAYOUT] = True
        self._convolutions.append(result)

    def _own(self, target: Any, *arguments: Any) -> fx.Node:
        return self.graph.call_function(target, (*arguments, operators.REVISION))

    def _restore_layout_after(self, node: fx.Node) -> None:
        """It gives channels last. Its sum, activation and pooling are let through, so that one copy is enough."""
        while (
            len(node.users) == 1
            and (user := next(iter(node.users))).target in _KEEPING_LAYOUT
            and user.args[:1] == (node,)
            and is_float32(user)
        ):
            node = user
        needing = [user for user in node.users if not _takes_any_layout(user, node)]
        if not (needing and example(node).is_contiguous()):
            return
        if self._is_piece and needing == [end := self.graph.output_node()]:
            outputs: Any = end.args[0]
            self.channels_last_outputs.append(outputs.index(node))
        else:
            with self.graph.inserting_after(node):
                restored = self.graph.call_method("contiguous", (node,))
            restored.meta = dict(node.meta)
            # All uses or none, since one of them may write to it.
            node.replace_all_uses_with(restored, lambda user: user is not restored)

    def _norm_after(self, node: fx.Node, bias: Any) -> tuple[fx.Node, dict[str, Any]]:
        """The batch norm that is the only use of a convolution, if its statistics are fixed. Else `node` alone."""
        norm = next(iter(node.users), node)
        if len(node.users) == 1 and norm.target is F.batch_norm and is_float32(norm):
            found = normalize_function(F.batch_norm, norm.args, norm.kwargs, None, None, True)
            given = found.kwargs if found else {}
            weights = [bias, *map(given.get, _STATISTICS)]
            if (
                given.get("input") is node
                and _only_reads(norm)
                and type(given["eps"]) is float
                and all(each is None or self._is_fixed(each) for each in weights)
            ):
                return norm, given
        return node, {}

    def _is_weight(self, node: Any) -> bool:
        return self._is_fixed(node) and isinstance(example(node), nn.Parameter)

    def _is_fixed(self, node: Any) -> bool:
        is_input = node in self._read_only and is_float32(node)
        return is_input and all(type(size) is int for size in example(node).shape)

    def _input(
        self,
        function: Callable[..., Tensor],
        constants: tuple[Any, ...],
        sources: Sequence[fx.Node | None],
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> fx.Node:
        with self.graph.inserting_after(self._last_input):
            node = self._last_input = self.graph.placeholder(f"{function.__name__}_{len(self.recipes)}")
        with torch._guards.TracingContext.get().fake_mode:  # type: ignore[union-attr]
            strides = strides or make_contiguous_strides_for(tuple(shape))
            fake = torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")
        node.meta["example_value"], node._dynamo_source = fake, None
        positions = tuple(None if source is None else self._read_only[source] for source in sources)
        self.recipes[node] = Recipe(function, constants, positions)
        return node

    def _replace(self, node: fx.Node, result: fx.Node, previous: fx.Node) -> None:
        """The nodes between `previous` and `node` take its place, and its line of source."""
        new = node.prev
        while new is not previous and new.op != "placeholder":
            new.meta |= {key: value for key, value in node.meta.items() if key != "example_value"}
            new = new.prev
        result.meta["example_value"] = example(node)
        node.replace_all_uses_with(result)
        self.graph.erase_node(node)


def _is_quicker_as_product(convolution: fx.Node) -> bool:
    """Where few pixels meet a large weight, and so most time goes to waiting for that."""
    batch, channels, *sides = shape = example(convolution).shape
    pixels = math.prod(map(_hint, (batch, *sides)))
    if is_pointwise(convolution):
        return channels > operators.WIDTH and 0 < pixels <= _MOST_ROWS
    return all(type(size) is int for size in shape) and 0 < pixels <= min(
        _MOST_UNFOLDED_PIXELS, channels // 2
    )


def _takes_any_layout(user: fx.Node, node: fx.Node) -> bool:
    """And gives the same one as it would have."""
    is_added_in_place = user.target is operator.iadd and user.args[0] is not node
    return is_added_in_place or _READS_ANY_LAYOUT in user.meta


def _is_image_in_any_layout(node: fx.Node) -> bool:
    is_image = is_float32(node) and example(node).ndim == 4 and not isinstance(example(node), nn.Parameter)
    return is_image and bool(node.users) and all(_takes_any_layout(user, node) for user in node.users)


def _is_embedding_table(node: fx.Node) -> bool:
    looks_up = all(user.target is F.embedding and _only_reads(user) for user in node.users)
    return looks_up and isinstance(example(node), nn.Parameter) and is_float32(node)


def _only_reads(node: fx.Node) -> bool:
    """Any other use of a weight might write to it between two of these, or would be taken for a write."""
    if node.target in (F.batch_norm, F.embedding):
        found = normalize_function(node.target, node.args, node.kwargs, None, None, True)
        return found is not None and not (found.kwargs.get("training") or found.kwargs.get("max_norm"))
    return node.target in (F.linear, torch.addmm, torch.conv2d) and "out" not in node.kwargs


def _hint(size: Any) -> int:
    """A size that depends on data counts as 0."""
    return size if type(size) is int else size.node.hint or 0
