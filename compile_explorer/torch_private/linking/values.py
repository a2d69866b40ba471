"""Dynamo's variables, taken apart into tensors and sizes and the form around them, and put together again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import SymInt, fx
from torch._dynamo import variables as kinds
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import ValueMutationNew
from torch._subclasses import FakeTensor

from compile_explorer.torch_private.dynamo.variables import is_unread
from compile_explorer.torch_private.linking import examples
from compile_explorer.torch_private.linking.signals import Unrepeatable

Variable = Any
Form = tuple[Any, ...]


@dataclass
class Flat:
    """Code that runs alike for one `Flat` does so for any that it `is_like`."""

    form: Form = ()
    leaves: list[Variable] = field(default_factory=list)
    """The tensors and symbolic sizes."""
    nodes: list[fx.Node] = field(default_factory=list)
    """Theirs at the time. Dynamo may give a variable another node later."""
    containers: list[Variable] = field(default_factory=list)
    objects: list[Variable] = field(default_factory=list)
    """What is not taken apart, and so has to be the very same."""
    layout: Any = None
    symbolic: list[SymInt] = field(default_factory=list)
    versions: list[Any] = field(default_factory=list)
    """They change with a write to one of the tensors."""

    def is_like(self, other: "Flat") -> bool:
        """Provided that `examples.guard_equal` is then given their symbolic sizes."""
        is_same = [*map(id, self.objects)] == [*map(id, other.objects)]
        return is_same and (self.form, self.layout) == (other.form, other.layout)

    def read_layout(self) -> None:
        fakes, self.symbolic = [examples.example(node) for node in self.nodes], []
        self.versions = [examples.version(fake) for fake in fakes if type(fake) is FakeTensor]
        identities = [*map(id, fakes)]
        self.layout = (
            examples.describe(tuple(fakes), self.symbolic),
            [identities.index(id(fake)) for fake in fakes if type(fake) is FakeTensor],
            examples.sharing(fakes),
            [getattr(leaf, "class_type", None) for leaf in self.leaves],
        )

    def rebuilt(self, leaves: list[Variable], own: Callable[[str], Variable]) -> Any:
        return _rebuilt(self.form, iter(leaves), iter(self.objects), own)


def flatten(value: Any, as_own: Callable[[Variable], str | None] = lambda _: None) -> Flat:
    """`value` is a variable, or a tuple or dict of them. `as_own` may give an expression for an unread one."""
    flat = Flat()
    flat.form = _form(value, flat, as_own)
    flat.read_layout()
    return flat


def is_plain_constant(variable: Variable) -> bool:
    """Torch 2.16 has a subclass for each built-in type. Those for the user's types are defined elsewhere."""
    kind = type(variable)
    return issubclass(kind, kinds.ConstantVariable) and kind.__module__ == kinds.ConstantVariable.__module__


def _form(value: Any, flat: Flat, as_own: Callable[[Variable], str | None]) -> Form:
    if type(value) is tuple:
        return tuple, tuple(_form(item, flat, as_own) for item in value)
    if type(value) is dict:
        return dict, tuple((key, repr(key), _form(item, flat, as_own)) for key, item in value.items())
    if is_unread(value) and (expression := as_own(value)):
        return "own", expression
    variable = value.realize()
    kind = type(variable)
    if is_plain_constant(variable):
        return "constant", repr(variable.value), variable.value
    if kind in (kinds.TensorVariable, kinds.SymNodeVariable):
        _require_plain(examples.example(variable.as_proxy().node))
        if InstructionTranslator.current_tx().output.side_effects.store_attr_mutations.get(variable):
            raise Unrepeatable("it takes or gives a tensor on which an attribute has been set")
        flat.leaves.append(variable)
        flat.nodes.append(variable.as_proxy().node)
        return ("leaf",)
    if kind in (kinds.TupleVariable, kinds.ListVariable, kinds.lists.SizeVariable):
        flat.containers.append(variable)
        return kind, _form(tuple(variable.items), flat, as_own)
    if kind is kinds.ConstDictVariable and variable.python_type() is dict:
        if not all(key.vt.is_python_constant() for key in variable.items):
            raise Unrepeatable("it takes or gives a dict whose keys are no constants")
        flat.containers.append(variable)
        return kind, _form(variable.keys_as_python_constant(), flat, as_own)
    if isinstance(variable, kinds.TensorVariable) or not (
        variable.source or isinstance(variable, kinds.UserDefinedObjectVariable)
    ):
        raise Unrepeatable(f"it takes or gives a {variable.python_type_name()}")
    flat.objects.append(variable)
    return ("object",)


def _require_plain(fake: Any) -> None:
    if type(fake) is FakeTensor and str(fake.layout) == "torch.strided" and not fake.is_nested:
        if fake.constant is not None:  # Dynamo may compute with its value.
            raise Unrepeatable("it takes or gives a tensor that is made from a constant")
    elif not isinstance(fake, SymInt) or fake.node.hint is None:
        raise Unrepeatable(f"it takes or gives a {type(fake).__name__} that is no dense tensor or known size")


def _rebuilt(
    form: Form, leaves: Iterator[Variable], objects: Iterator[Variable], own: Callable[[str], Variable]
) -> Any:
    kind, *parts = form
    if kind is tuple:
        return tuple(_rebuilt(item, leaves, objects, own) for item in parts[0])
    if kind is dict:
        return {key: _rebuilt(item, leaves, objects, own) for key, _, item in parts[0]}
    if kind in ("leaf", "object"):
        return next(leaves if kind == "leaf" else objects)
    if kind == "own":
        return own(parts[0])
    if kind == "constant":
        return kinds.ConstantVariable.create(parts[1])
    items = _rebuilt(parts[0], leaves, objects, own)
    if kind is kinds.ConstDictVariable:
        keyed = {kinds.ConstantVariable.create(key): item for key, item in items.items()}
        return kind(keyed, mutation_type=ValueMutationNew())
    return kind(list(items), mutation_type=ValueMutationNew())
