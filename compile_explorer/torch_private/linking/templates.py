"""One block's trace, kept so that alike blocks get a copy of it and need no trace of their own.

The methods of a KV cache are left out of it. They are traced for every block, so each writes its own layer.
"""

import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, fx, nn
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._subclasses import FakeTensor

from compile_explorer.torch_private.dynamo.variables import peek
from compile_explorer.torch_private.linking import examples, known
from compile_explorer.torch_private.linking.accesses import Accesses
from compile_explorer.torch_private.linking.reusable_guards import BlockSources, GuardsOnBlock, getter
from compile_explorer.torch_private.linking.signals import Misfit, Unrepeatable
from compile_explorer.torch_private.linking.values import Flat, Variable, flatten

OWN_TENSOR = "linked_own_tensor"
"""In the `meta` of a node that stands for a weight of a block that was not traced: the block and an expression."""
_MODELS_ARGUMENT = re.compile(r"L\['\w+'\]\[[\w']+\]")


def _own_tensor() -> None:
    raise AssertionError("Each of these nodes becomes an input before the graph runs.")


@dataclass
class CacheCall:
    method: Variable
    arguments: Flat
    result: Flat


@dataclass
class Template:
    module: nn.Module
    root: BlockSources
    arguments: Flat
    accesses: Accesses
    steps: list[fx.Node | CacheCall] = field(default_factory=list)
    indices: dict[str, int] = field(default_factory=dict)
    """The block's own numbers that it only hands to its cache, by expression."""
    problem: str = ""
    result: Flat = field(init=False)
    guards: GuardsOnBlock = field(init=False)
    _own: dict[fx.Node, str] = field(default_factory=dict)
    _aliases: Iterable[tuple[Any, Any]] = ()

    def call_cache(
        self, translator: Any, method: Variable, args: Any, kwargs: Any, nodes_so_far: Callable[[], Any]
    ) -> Variable:
        """While the block is traced. `nodes_so_far` gives the graph's nodes since it was last asked."""
        try:
            arguments = flatten((tuple(args), kwargs), self._as_index)
            self._require_fresh(arguments, "hands its cache")
        except Unrepeatable as problem:
            self.problem = str(problem)
            return method.call_function(translator, args, kwargs)
        self.steps += nodes_so_far()
        args, kwargs = (
            [self._without_source(arg) for arg in args],
            {name: self._without_source(arg) for name, arg in kwargs.items()},
        )
        result = method.call_function(translator, args, kwargs)
        nodes_so_far()
        try:
            self.steps.append(CacheCall(method, arguments, flatten(result)))
            if not flatten((tuple(args), kwargs)).leaves == arguments.leaves:
                raise Unrepeatable("its cache changes the arguments that it is given")
        except Unrepeatable as problem:
            self.problem = str(problem)
        return result

    def close(self, result: Variable, output: Any, aliases: Iterable[tuple[Any, Any]]) -> None:
        """Raises `Unrepeatable` unless a copy of the steps does all that the block did.

        `aliases` goes on growing with the model's trace.
        """
        if self.problem:
            raise Unrepeatable(self.problem)
        self.accesses.close(self.arguments, output.side_effects, self.root.holds)
        self._require_known_nodes(output.graph)
        self._aliases = aliases
        before = self.arguments.versions
        self.arguments.read_layout()  # The trace may have fixed a size that was symbolic.
        if self.arguments.versions != before:
            raise Unrepeatable("it writes to an argument")
        self.result = flatten(result)
        self._require_fresh(self.result, "returns")
        if any(self.root.holds(each.source) for each in (*self.arguments.leaves, *self.arguments.objects)):
            raise Unrepeatable("it is given a part of itself")
        given = set(self.arguments.nodes)
        made: set[fx.Node] = set()
        for step in self.steps:
            if isinstance(step, fx.Node):
                self._note_own_tensors(step.all_input_nodes, given, made)
                made.add(step)
            else:
                self._require_own_storage(step.arguments, given, made)
                given.update(node for node in step.result.nodes if node not in made)
        self._require_own_storage(self.result, given, made)
        returned = [examples.example(node) for node in dict.fromkeys(self.result.nodes)]
        if len(set(examples.sharing(returned))) < len(examples.sharing(returned)):
            raise Unrepeatable("it returns two views of one tensor")

    def takes(self, arguments: Flat) -> bool:
        if not self.arguments.is_like(arguments) or self.accesses.is_outdated():
            return False
        # Where it may have reached an argument in another way too, its trace does not tell which it used.
        pairs = zip(self.arguments.nodes, arguments.nodes, strict=True)
        changed = [node for old, new in pairs if old is not new for node in (old, new)]
        return not any(map(self._has_other_way_to, changed))

    @cached_property
    def read_indices(self) -> Callable[[nn.Module], tuple[Any, ...]]:
        return getter(self.indices)

    def copy_for(self, translator: Any, module: nn.Module, arguments: Flat) -> Variable:
        """Adds the block's steps to the graph, with another block's arguments, weights and indices."""
        examples.guard_equal(arguments.symbolic, self.arguments.symbolic)
        graph, block = translator.output.graph, weakref.ref(module)
        indices = dict(zip(self.indices, self.read_indices(module), strict=True))
        nodes = dict(zip(self.arguments.nodes, arguments.nodes, strict=True))
        variables = dict(zip(self.arguments.nodes, arguments.leaves, strict=True))
        for node, expression in self._own.items():
            nodes[node] = graph.create_node("call_function", _own_tensor, name="weight")
            nodes[node].meta = {**node.meta, OWN_TENSOR: (block, expression)}
            del nodes[node].meta["grapharg"]

        def rebuilt(flat: Flat) -> Any:
            for node, leaf in zip(flat.nodes, flat.leaves, strict=True):
                if node not in variables:
                    is_new = node in nodes and isinstance(examples.example(node), Tensor)
                    variables[node] = _new_variable(translator, nodes[node]) if is_new else leaf
            leaves = [variables[node] for node in flat.nodes]
            return flat.rebuilt(leaves, lambda expression: ConstantVariable.create(indices[expression]))

        for step in self.steps:
            if isinstance(step, fx.Node):
                nodes[step] = graph.node_copy(step, lambda node: nodes.get(node, node))
                continue
            args, kwargs = rebuilt(step.arguments)
            for old, new in _answers(step, step.method.call_function(translator, list(args), kwargs)):
                if nodes.setdefault(old, new.as_proxy().node) is not new.as_proxy().node:
                    raise Misfit
                variables[old] = new
        return rebuilt(self.result)

    def _has_other_way_to(self, node: fx.Node) -> bool:
        """A block cannot reach the model's own arguments, unless one of them is also kept elsewhere."""
        if not isinstance(fake := examples.example(node), Tensor):
            return False
        if id(fake) in self.accesses.other_ways_to:
            return True
        if node.op != "placeholder":
            return False
        name = getattr(node.meta["grapharg"].source, "name", "")
        is_aliased = any(source.name == name for pair in self._aliases for source in pair)
        return is_aliased or not _MODELS_ARGUMENT.fullmatch(name)

    def _require_known_nodes(self, graph: fx.Graph) -> None:
        for step in self.steps:
            if isinstance(step, fx.Node) and not known.is_node(step):
                raise Unrepeatable(f"it calls {step.target}, which is not known to be safe to copy")
        # What the trace has assumed of a symbolic number is checked for the traced block alone.
        for node in graph.find_nodes(op="placeholder"):
            fake, source = examples.example(node), getattr(node.meta.get("grapharg"), "source", None)
            if self.root.holds(source) and (type(fake) is not FakeTensor or _has_symbolic_size(fake)):
                raise Unrepeatable("one of its own values is no plain tensor of a fixed size")

    def _as_index(self, variable: Variable) -> str | None:
        source = variable._cache.source
        if type(peek(variable)) is not int or not self.root.holds(source):
            return None
        if expression := self.root.expression(source):
            self.indices[expression] = peek(variable)
        return expression

    def _without_source(self, variable: Variable) -> Variable:
        """Dynamo would guard on an index, and then no other block would pass."""
        is_index = flatten(variable, self._as_index).form[0] == "own"
        return ConstantVariable.create(peek(variable)) if is_index else variable

    def _require_fresh(self, flat: Flat, verb: str) -> None:
        """A copy builds lists and dicts anew, and cannot build other objects."""
        is_shared = (
            each.python_type() in (list, dict) and not self.accesses.has_made(each)
            for each in flat.containers
        )
        is_own = (self.accesses.has_made(each) or self.root.holds(each.source) for each in flat.objects)
        if any(is_shared) or any(is_own):
            raise Unrepeatable(f"it {verb} an object that cannot be copied")

    def _note_own_tensors(self, used: list[fx.Node], given: set[fx.Node], made: set[fx.Node]) -> None:
        for node in used:
            found: Any = node.meta.get("grapharg")
            if (
                node in given
                or node in made
                or node in self._own
                or not (found and self.root.holds(found.source))
            ):
                continue
            expression = self.root.expression(found.source)
            if not (expression and getter([expression])(self.module)[0] is found.example):
                raise Unrepeatable("one of its own tensors is not found by attributes and items alone")
            self._own[node] = expression

    def _require_own_storage(self, flat: Flat, given: set[fx.Node], made: set[fx.Node]) -> None:
        """In a copy, each tensor that the block has made gets a storage of its own."""
        others = {used for node in made for used in node.all_input_nodes} - made
        taken = {examples.storage(fake) for fake in _tensors(others | given)}
        for node in flat.nodes:
            is_view = node in made and any(examples.storage(fake) in taken for fake in _tensors([node]))
            source = getattr(node.meta.get("grapharg"), "source", None)
            if is_view or self.root.holds(source):
                raise Unrepeatable("it passes on a weight, or a view of a tensor that it has not made")


def _has_symbolic_size(fake: Tensor) -> bool:
    return any(map(examples.is_symbolic, fake.shape))


def _tensors(nodes: Any) -> Iterator[Tensor]:
    return (fake for fake in map(examples.example, nodes) if isinstance(fake, Tensor))


def _answers(call: CacheCall, result: Variable) -> Iterator[tuple[fx.Node, Variable]]:
    try:
        answer = flatten(result)
    except Unrepeatable:
        raise Misfit from None
    if not answer.is_like(call.result):
        raise Misfit
    examples.guard_equal(answer.symbolic, call.result.symbolic)
    return zip(call.result.nodes, answer.leaves, strict=True)


def _new_variable(translator: Any, node: fx.Node) -> Variable:
    fake = examples.another_like(node.meta.pop("example_value"))
    return wrap_fx_proxy(translator, fx.Proxy(node, translator.output.current_tracer), example_value=fake)
