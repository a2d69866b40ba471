"""Cutting a model's graph at its blocks. Alike pieces are compiled once, and one function calls them all in turn."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from compile_explorer.torch_private import compilers
from compile_explorer.torch_private.linking import examples
from compile_explorer.torch_private.linking.examples import example
from compile_explorer.torch_private.linking.leaves import new_leaf
from compile_explorer.torch_private.linking.reusable_guards import BLOCK
from compile_explorer.torch_private.linking.signals import Unlinkable
from compile_explorer.torch_private.linking.templates import OWN_TENSOR
from compile_explorer.torch_private.linking.tracing import BLOCK_CALL

_SIZE_METHODS = ("size", "stride", "numel", "dim", "storage_offset")


@dataclass(eq=False)
class Piece:
    """A run of nodes: one call of a block, or what lies between two."""

    block_call: int | None
    nodes: list[fx.Node] = field(default_factory=list)
    inputs: list[fx.Node] = field(default_factory=list)
    symbolic: list[SymInt] = field(default_factory=list)


@dataclass(eq=False)
class Variant:
    """The pieces that run the same code."""

    pieces: list[Piece] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    """The positions of the nodes that are used after any of the pieces."""
    takes_any_layout: Sequence[int] = ()
    """Once it is compiled: the positions of those inputs of its graph."""
    gives_channels_last: Sequence[int] = ()
    """The same for the outputs that the trace has as contiguous, and that the compiled code has not."""

    @property
    def stays_eager(self) -> bool:
        return self.pieces[0].nodes[0].target is new_leaf

    @property
    def may_be_written_to(self) -> bool:
        """Whether the trace has written in place to any of its inputs or outputs, at any time."""
        nodes = [
            n for piece in self.pieces for n in (*piece.inputs, *(piece.nodes[at] for at in self.outputs))
        ]
        return any(examples.version(fake)[0] for fake in map(example, nodes) if isinstance(fake, Tensor))


class CutGraph:
    def __init__(self, traced: fx.GraphModule) -> None:
        self._traced = traced
        weights = [node for node in traced.graph.nodes if OWN_TENSOR in node.meta]
        self.weights: list[tuple[Any, str]] = [node.meta[OWN_TENSOR] for node in weights]
        """The way to each weight of the blocks that were not traced. These follow Dynamo's own inputs."""
        self.inputs = [*traced.graph.find_nodes(op="placeholder"), *weights]
        # Sizes belong to no piece: each works out those that it needs from the model's symbolic inputs.
        self._sizes = {node for node in traced.graph.nodes if _is_size(node)}
        self.pieces = self._cut()
        variants: dict[Any, Variant] = {}
        self._variant_of = {piece: variants.setdefault(self._key(piece), Variant()) for piece in self.pieces}
        self.variants = list(variants.values())
        for piece, variant in self._variant_of.items():
            variant.pieces.append(piece)
            examples.guard_equal(piece.symbolic, variant.pieces[0].symbolic)
        for variant in self.variants:
            variant.outputs = sorted({at for piece in variant.pieces for at in self._used_later(piece)})
        # Every piece takes all of them, since compiling one may show that two are equal, and replace one.
        used = free_symbols([size for variant in self.variants for size in variant.pieces[0].symbolic])
        self._symbol_inputs = [node for symbol, node in self._symbols().items() if symbol in used]

    def graph_of(self, variant: Variant) -> tuple[fx.GraphModule, list[Any]]:
        """With example inputs for a backend."""
        piece, graph = variant.pieces[0], fx.Graph()
        nodes = {}
        for position, node in enumerate((*self._symbol_inputs, *piece.inputs)):
            nodes[node] = _placeholder(graph, f"input_{position}", node, source=None)
        look_up = self._look_up(graph, nodes)
        for node in piece.nodes:
            nodes[node] = graph.node_copy(node, look_up)
        graph.output(tuple(nodes[piece.nodes[position]] for position in variant.outputs))
        module = fx.GraphModule(self._traced, graph)
        compilers.copy_dynamos_records(self._traced, module)
        mode: Any = torch._guards.TracingContext.get().fake_mode
        return module, [_for_backend(example(node), mode) for node in (*self._symbol_inputs, *piece.inputs)]

    def sources_of(self, variant: Variant) -> list[str]:
        """An expression for each input of `graph_of`, or else the name of the node that gives it."""

        def source(node: fx.Node) -> str:
            if OWN_TENSOR in node.meta:
                return str(node.meta[OWN_TENSOR][1].replace(BLOCK, "self"))
            return str(getattr(getattr(node, "_dynamo_source", None), "name", node.name))

        return [source(node) for node in (*self._symbol_inputs, *variant.pieces[0].inputs)]

    def joined(self, compiled: dict[Variant, Callable[[list[Any]], Sequence[Any]]]) -> fx.GraphModule:
        """Each of `compiled` takes a list, which it may empty."""
        graph = fx.Graph()
        nodes = {n: _placeholder(graph, n.name, n, getattr(n, "_dynamo_source", None)) for n in self.inputs}
        look_up = self._look_up(graph, nodes)
        for piece, variant in self._variant_of.items():
            given = [nodes[node] for node in (*self._symbol_inputs, *piece.inputs)]
            outputs = graph.call_function(compiled[variant], (given,))
            for index, position in enumerate(variant.outputs):
                node = piece.nodes[position]
                nodes[node] = graph.call_function(operator.getitem, (outputs, index))
                if index in variant.gives_channels_last and self._needs_traced_layout(node):
                    nodes[node] = graph.call_method("contiguous", (nodes[node],))
        graph.output(fx.map_arg(self._traced.graph.output_node().args[0], look_up))
        return fx.GraphModule(self._traced, graph)

    def _needs_traced_layout(self, node: fx.Node) -> bool:
        return any(user.op == "output" for user in node.users) or any(
            len(self._symbol_inputs) + piece.inputs.index(node) not in variant.takes_any_layout
            for piece, variant in self._variant_of.items()
            if node in piece.inputs
        )

    def _symbols(self) -> dict[Any, fx.Node]:
        """An input whose symbol was found equal to another has that one's expression."""
        sizes = (node for node in reversed(self.inputs) if examples.is_symbolic(example(node)))
        return {example(node).node.expr: node for node in sizes}

    def _look_up(self, graph: fx.Graph, nodes: dict[fx.Node, fx.Node]) -> Callable[[fx.Node], Any]:
        tracer = fx.proxy.GraphAppendingTracer(graph)
        symbols = {s: fx.Proxy(nodes[node], tracer) for s, node in self._symbols().items() if node in nodes}
        known: dict[Any, Any] = {}

        def size(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(size, value))
            if not examples.is_symbolic(value):
                return int(value)
            if (expression := value.node.expr) not in known:
                known[expression] = sympy_interp(PythonReferenceAnalysis, symbols, expression).node
            return known[expression]

        def look_up(node: fx.Node) -> Any:
            if node in self._sizes:
                return size(example(node))
            if node.op == "get_attr" and node not in nodes:
                nodes[node] = graph.node_copy(node)
            return nodes[node]

        return look_up

    def _cut(self) -> list[Piece]:
        graph = self._traced.graph
        apart = {*self._sizes, *self.inputs}
        nodes = [node for node in graph.nodes if node.op.startswith("call") and node not in apart]
        last_of = {node.meta[BLOCK_CALL]: node for node in nodes if BLOCK_CALL in node.meta}
        pieces: list[Piece] = []
        block_call = None
        for node in nodes:
            # Dynamo may have put nodes of its own among a block's.
            block_call = node.meta.get(BLOCK_CALL, block_call)
            is_apart = pieces and new_leaf in (node.target, pieces[-1].nodes[0].target)
            if not pieces or pieces[-1].block_call != block_call or is_apart:
                pieces.append(Piece(block_call))
            pieces[-1].nodes.append(node)
            if last_of.get(block_call) is node:
                block_call = None
        for piece in pieces:
            own = set(piece.nodes)
            used = (each for node in piece.nodes for each in node.all_input_nodes if each not in own)
            piece.inputs = [n for n in dict.fromkeys(used) if n not in self._sizes and n.op != "get_attr"]
        _require_known_inputs(pieces, nodes)
        return pieces

    def _key(self, piece: Piece) -> Any:
        """Equal for pieces that may run one compiled graph. It also collects the sizes that must then be equal."""
        names = {node: f"%{position}" for position, node in enumerate((*piece.inputs, *piece.nodes))}

        def name(node: fx.Node) -> Any:
            if node in self._sizes:
                return ("size", examples.describe(example(node), piece.symbolic))
            return ("attribute", self._attribute_key(node)) if node.op == "get_attr" else (names[node],)

        fakes = tuple(map(example, piece.inputs))
        steps = [
            (node.op, node.target, repr(fx.map_arg((node.args, node.kwargs), name))) for node in piece.nodes
        ]
        kinds = tuple(isinstance(fake, torch.nn.Parameter) for fake in fakes)
        return tuple(steps), examples.describe(fakes, piece.symbolic), examples.sharing(fakes), kinds

    def _attribute_key(self, node: fx.Node) -> Any:
        """The body of an `autograd.Function` or a checkpoint has another name in each block that was traced."""
        value = operator.attrgetter(str(node.target))(self._traced)
        if not isinstance(value, fx.GraphModule) or value.graph.find_nodes(op="get_attr"):
            return node.target
        names = {each: (f"%{position}",) for position, each in enumerate(value.graph.nodes)}
        targets = [(each.target, id(each.target)) for each in names if each.op == "call_function"]
        methods = [each.target if each.op == "call_method" else each.op for each in names]
        return targets, methods, [fx.map_arg((each.args, each.kwargs), names.__getitem__) for each in names]

    def _used_later(self, piece: Piece) -> Iterable[int]:
        inside = set(piece.nodes)
        for position, node in enumerate(piece.nodes):
            if any(user not in inside and user not in self._sizes for user in node.users):
                yield position


def _for_backend(fake: Any, mode: Any) -> Any:
    if isinstance(fake, Tensor):
        return mode.from_tensor(fake)
    # Inductor names an input after the symbol that it was made with, and not after the one that has replaced that.
    return mode.shape_env.create_symintnode(fake.node.expr, hint=fake.node.hint)


def _placeholder(graph: fx.Graph, name: str, like: fx.Node, source: Any) -> fx.Node:
    node = graph.placeholder(name)
    node.meta = {key: like.meta[key] for key in ("example_value", "tensor_dict") if key in like.meta}
    node._dynamo_source = source
    return node


def _is_size(node: fx.Node) -> bool:
    value = example(node)
    if not all(type(each) in (int, SymInt) for each in (value if isinstance(value, tuple) else [value])):
        return False
    if node.op != "call_function":
        return node.op == "placeholder" or (node.op == "call_method" and node.target in _SIZE_METHODS)
    name, module = getattr(node.target, "__name__", ""), getattr(node.target, "__module__", None)
    return module in ("_operator", "builtins", math.__name__) or name.startswith("sym_")


def _changes_more_than_values(node: fx.Node) -> bool:
    """Whether it changes its first argument's shape, strides, storage or need for a gradient."""
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and name[0] != "_" else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name == "requires_grad_" or any(torch.Tag.inplace_view in each.tags for each in overloads)


def _require_known_inputs(pieces: list[Piece], nodes: list[fx.Node]) -> None:
    """A piece is compiled for the fake tensors that the trace ended with, and not for those that it is given."""
    crossing = [node for piece in pieces for node in piece.inputs]
    for node in crossing:
        if type(fake := example(node)).__name__ != "FakeTensor" or fake.layout != torch.strided:
            raise Unlinkable(
                f"a {type(fake).__name__}, which is no plain tensor, passes into or out of a block"
            )
    identities = {id(example(node)) for node in crossing}
    for node in nodes:
        if node.meta.get("unbacked_bindings"):
            raise Unlinkable("it has a size or a number that depends on a tensor's values")
        if _changes_more_than_values(node) and any(
            id(example(used)) in identities for used in node.all_input_nodes[:1]
        ):
            raise Unlinkable(f"it calls {node.target} on a tensor that passes into or out of a block")
    for piece in pieces:
        fakes = [example(node) for node in piece.inputs]
        for position, first in enumerate(examples.sharing(fakes)):
            if position != first and (fakes[first].is_inference() or fakes[first]._version):
                raise Unlinkable("two views of a tensor that is written to pass into a block or out of it")
