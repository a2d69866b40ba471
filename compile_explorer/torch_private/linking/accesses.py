"""Which Python objects a block's trace has touched, and whether any of them has been written to since."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch._dynamo import variables as kinds
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew, VariableTracker

from compile_explorer.torch_private.dynamo.variables import is_unread, peek
from compile_explorer.torch_private.linking import examples, known
from compile_explorer.torch_private.linking.signals import Unrepeatable
from compile_explorer.torch_private.linking.values import Flat, Variable, is_plain_constant

NEW = (AttributeMutationNew, ValueMutationNew)
"""Each object that traced code makes gets one of these."""


@dataclass(frozen=True)
class Write:
    target: Variable
    is_by_cache: bool
    attribute: str | None = None
    before: str | None = None
    """As `constant_in` gives it."""


def constant_in(target: Variable, attribute: str, side_effects: Any) -> str | None:
    """The `repr` of an attribute's value at this point of the trace, if that is a constant."""
    pending = side_effects.store_attr_mutations.get(target, {})
    if attribute in pending:
        if not is_unread(pending[attribute]) and not is_plain_constant(pending[attribute].unwrap()):
            return None
        value = peek(pending[attribute])
    elif type(target) is kinds.UserDefinedObjectVariable and target.source:
        value = getattr(target.value, "__dict__", {}).get(attribute, ...)
    else:
        return None
    return repr(value) if type(value) in (bool, int, str, type(None)) else None


class Accesses:
    """Of the block's own code. What its cache's methods do is traced for every block, and so kept apart."""

    def __init__(self, writes: list[Write]) -> None:
        """`writes` goes on growing with the model's trace."""
        self.is_in_cache = False
        self._made: dict[int, Any] = {}
        self._tensor_attributes: list[tuple[Variable, str]] = []
        self._seen: dict[bool, list[Variable]] = {False: [], True: []}
        self._touched: dict[int, Variable] = {}
        self._writes = writes
        self._first_write = self._next_write = len(writes)
        self._is_outdated = False

    def saw(self, variable: Variable) -> None:
        self._seen[self.is_in_cache].append(variable)

    def saw_made(self, made: Any) -> None:
        """An iterator's variable, or the mutation type of any other."""
        if not self.is_in_cache:
            self._made[id(made)] = made

    def saw_tensor_attribute(self, tensor: Variable, name: str) -> None:
        if not self.is_in_cache and not known.is_tensor_attribute(name):
            self._tensor_attributes.append((tensor, name))

    def has_made(self, variable: Variable) -> bool:
        return id(variable.mutation_type) in self._made

    def close(self, arguments: Flat, side_effects: Any, is_own: Callable[[Any], bool]) -> None:
        """Raises `Unrepeatable` if the block has done more than compute its result.

        `is_own` tells whether a source lies in the block.
        """
        self._require_known_kinds(arguments)
        self._drop_undone_writes(side_effects)
        given = {*map(id, arguments.containers), *map(id, arguments.objects)}
        touched = [each for each in self._mutable(False) if id(each) not in given]
        if shared := {*map(id, touched)} & {*map(id, filter(_is_container, self._mutable(True)))}:
            first = next(each for each in touched if id(each) in shared)
            raise Unrepeatable(f"it reads {_name(first)} past its cache's methods")
        reachable = list(_reachable(touched))
        self._touched = {id(each): each for each in (*reachable, *arguments.objects)}
        pending = side_effects.store_attr_mutations
        stored = _reachable(values for owner, values in pending.items() if not self.has_made(owner))
        self.other_ways_to: set[int] = {
            id(examples.example(each.as_proxy().node))
            for each in (*reachable, *stored)
            if isinstance(each, kinds.TensorVariable)
        }
        """The ids of the fake tensors that the block may have found elsewhere than among its arguments."""
        self._require_no_other_way_to_block([*touched, *arguments.objects], pending, is_own)
        if self.is_outdated():
            raise Unrepeatable("it reads what its cache's methods write")

    def is_outdated(self) -> bool:
        for write in self._writes[self._next_write :]:
            is_global = isinstance(write.target, kinds.NewGlobalVariable)
            is_anyones = write.target.source is not None and not write.is_by_cache
            self._is_outdated |= is_global or is_anyones or id(write.target) in self._touched
        self._next_write = len(self._writes)
        return self._is_outdated

    def _require_known_kinds(self, arguments: Flat) -> None:
        for variable in self._read(is_in_cache=False):
            if not (id(variable) in self._made if known.is_iterator(variable) else known.is_value(variable)):
                kind = type(variable).__name__
                raise Unrepeatable(f"it uses a value that is not known to be safe to copy ({kind})")
        for tensor, name in self._tensor_attributes:
            # There is a guard on what it reads of a weight or a global.
            if not tensor.source or any(tensor is leaf for leaf in arguments.leaves):
                raise Unrepeatable(f"it reads .{name} of a tensor")

    def _require_no_other_way_to_block(
        self, holders: list[Variable], pending: dict[Variable, Any], is_own: Callable[[Any], bool]
    ) -> None:
        """Refuses a block that finds one of its own parts in an outside object, as after `state.first = layers[0]`.

        The copied trace would read each later block's own part there, where eager reads the first block's.
        """
        written = {id(write.target) for write in self._writes}
        for holder in holders:
            if not is_own(holder.source) and (holder.source is None or id(holder) in written):
                held = _reachable([holder, pending.get(holder, {})])
                if any(is_own(each.source) for each in held):
                    raise Unrepeatable(f"it finds a part of itself in {_name(holder)}")

    def _drop_undone_writes(self, side_effects: Any) -> None:
        """A block may set an attribute for its own duration, as the `kernels` package does in attention."""
        writes = self._writes[self._first_write :]
        first = {
            (id(write.target), write.attribute): write for write in reversed(writes) if not write.is_by_cache
        }
        seen_by_cache = {*map(id, self._mutable(True))}
        for write in first.values():
            after = write.attribute and constant_in(write.target, write.attribute, side_effects)
            if write.before is None or write.before != after or id(write.target) in seen_by_cache:
                raise Unrepeatable(f"it writes to {_name(write.target)}")
        self._writes[self._first_write :] = [write for write in writes if write.is_by_cache]

    def _mutable(self, is_in_cache: bool) -> Iterator[Variable]:
        """Tuples are left out: one that the block has not made is an argument, or lies in one of these."""
        for variable in self._read(is_in_cache):
            holds = variable.mutation_type is not None and not isinstance(variable, kinds.TupleVariable)
            is_closure = isinstance(variable, kinds.NestedUserFunctionVariable)
            is_tensor = isinstance(variable, kinds.TensorVariable)
            if (holds or is_closure) and not is_tensor and not self.has_made(variable):
                yield variable

    def _read(self, is_in_cache: bool) -> list[Variable]:
        seen = {id(each): each for each in self._seen[is_in_cache]}
        return [each.unwrap() for each in seen.values() if not is_unread(each)]


def _is_container(variable: Variable) -> bool:
    return isinstance(variable, kinds.BaseListVariable | kinds.ConstDictVariable)


def _reachable(roots: Iterable[Any]) -> list[Variable]:
    found: list[Variable] = []
    VariableTracker.visit(lambda each: None if is_unread(each) else found.append(each), list(roots))
    return found


def _name(variable: Variable) -> str:
    return (
        f"a {variable.python_type_name()}"
        if not isinstance(variable, kinds.NewGlobalVariable)
        else "a global"
    )
