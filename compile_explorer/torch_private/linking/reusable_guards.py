"""The guards that Dynamo put on one block, as a check that takes any block.

Blocks that are not traced pass it when the model is traced, and again in every call.
"""

import dataclasses
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import nn
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder, get_guard_fail_reason_helper
from torch._dynamo.output_graph import OutputGraphCommon
from torch._dynamo.source import LocalSource
from torch._guards import Guard, GuardsSet, Source
from torch.utils._ordered_set import OrderedSet

from compile_explorer.torch_private.dynamo import identities
from compile_explorer.torch_private.linking import known
from compile_explorer.torch_private.linking.signals import Unrepeatable

Locals = dict[str, Any]

_NAME = "linked_block"
BLOCK = f"L[{_NAME!r}]"
"""The variable that holds the block, in a guard's expression."""


class BlockSources:
    """Rewrites a Dynamo source such as `model.layers[3].weight` as `BLOCK.weight`, which fits any block."""

    def __init__(self, block: Source) -> None:
        self._name = block.name
        self.moved = cache(self._moved)

    def holds(self, source: Source | None) -> bool:
        return source is not None and self._name in source.name and self.moved(source) != source

    def expression(self, source: Source) -> str | None:
        """None unless it needs nothing but the block."""
        name = self.moved(source).name
        return name if name.startswith(BLOCK) and "L[" not in name[2:] and "G[" not in name else None

    def _moved(self, source: Any) -> Any:
        values = {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
        # Some sources only mark their base, as a module for one, and have its name.
        if source.name == self._name and getattr(values.get("base"), "name", None) != self._name:
            return LocalSource(_NAME)
        parts = {name: self.moved(value) for name, value in values.items() if isinstance(value, Source)}
        return dataclasses.replace(source, **parts) if parts else source


def getter(expressions: Iterable[str], scope: dict[str, Any] | None = None) -> Callable[[nn.Module], Any]:
    """A function that gives the values of these expressions for a block."""
    items = "".join(f"{expression.replace(BLOCK, 'block')}, " for expression in expressions)
    return eval(f"lambda block: ({items})", dict(scope or {}))  # type: ignore[no-any-return]


class ReusableGuards:
    """It refers to no module, and to nothing of the trace."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def first_misfit(self, frame_locals: Locals, blocks: Iterable[Any]) -> int | None:
        scope, check = dict(frame_locals), self._manager.root.check
        for position, block in enumerate(blocks):
            scope[_NAME] = block
            if not check(scope):
                return position
        return None

    def failed_guard(self, frame_locals: Locals, block: Any, name: str) -> str:
        reason = get_guard_fail_reason_helper(self._manager, {**frame_locals, _NAME: block}, None, None)
        return reason.removeprefix("None: ").replace(BLOCK, name).replace(_NAME, name)


class GuardsOnBlock:
    """Collected when a block's trace ends, and built only if another block may use them."""

    def __init__(
        self,
        output: Any,
        block: nn.Module,
        root: BlockSources,
        guards: Iterable[Guard],
        aliases: Iterable[tuple[Source, Source]],
    ) -> None:
        """`aliases` are the pairs of sources that Dynamo found to hold one object. It guards on only some.

        Raises `Unrepeatable` for a guard that may not hold for another block what it holds for this one.
        """
        self._output, self._block, self._root = output, block, root
        self._guards = [guard for guard in guards if any(map(root.holds, _sources(guard)))]
        for guard in self._guards:
            if not known.is_guard(guard):
                name = guard.inner_create_fn().__name__
                raise Unrepeatable(f"it needs a guard that is not known to be safe to copy ({name})")
        typed = (guard for guard in self._guards if guard.create_fn is GuardBuilder.TYPE_MATCH)
        self._classes = {f"type({guard.name})" for guard in typed}
        self._aliases = [pair for pair in aliases if any(map(root.holds, pair))]

    @cached_property
    def built(self) -> ReusableGuards:
        output, moved = self._output, self._root.moved
        own = (guard for guard in self._guards if any(map(self._may_differ, _sources(guard))))
        guards = [Guard(moved(guard.originating_source), self._moved(guard)) for guard in own]
        guards += [
            Guard(moved(one), partial(GuardBuilder.DUPLICATE_INPUT, source_b=moved(other)))
            for one, other in self._aliases
            if self._may_differ(one) or self._may_differ(other)
        ]
        layouts = output.input_source_to_sizes_strides
        state = dataclasses.replace(
            output.dump_guards_state(),
            local_scope={**output.local_scope, _NAME: self._block},
            guard_on_key_order={*output.guard_on_key_order, *map(moved, output.guard_on_key_order)},
            input_source_to_sizes_strides={moved(s): layouts[s] for s in layouts if self._root.holds(s)},
            skip_guards_check=True,
            _guards=GuardsSet(OrderedSet(guards)),
            _aotautograd_guards=[],
        )
        code = output.root_tx.f_code
        code = code.replace(co_varnames=(*code.co_varnames, _NAME), co_nlocals=code.co_nlocals + 1)
        with torch._dynamo.config.patch(use_lamba_guard_for_object_aliasing=False):
            manager = CheckFunctionManager(code, OutputGraphCommon(state)).guard_manager
        self._scope = {**(manager.closure_vars or {}), "G": output.global_scope, "L": output.local_scope}
        return ReusableGuards(manager)

    @cached_property
    def guarded_objects(self) -> Callable[[nn.Module], tuple[Any, ...]]:
        """For a block that has passed the guards."""
        sources = set()
        for guard in self._guards:
            source: Any = guard.originating_source
            if guard.create_fn is GuardBuilder.HASATTR:  # In torch 2.11 its source may be what is absent.
                source = source.base
            while self._root.holds(source):
                sources.add(self._root.moved(source).name)
                source = getattr(source, "base", None)
        return getter(sources, self._scope)

    def _may_differ(self, source: Any) -> bool:
        """What lies on a guarded class is the same for every block, and Dynamo checks it for the traced one."""
        if not self._root.holds(source):
            return False
        while self._root.holds(source):
            if source.name in self._classes:
                return False
            source = getattr(source, "base", None)
        return True

    def _moved(self, guard: Guard) -> Any:
        """A guard's own arguments may be a second source, or the tensor that it was made from."""
        make = guard.create_fn
        if not isinstance(make, partial):
            return make
        if found := identities.found_by(guard):
            moved = [each._replace(source=self._root.moved(each.source)) for each in found]
            return identities.guard_on(moved).create_fn
        keywords = {k: self._root.moved(v) if isinstance(v, Source) else v for k, v in make.keywords.items()}
        return partial(make.func, *make.args, **keywords)


def _sources(guard: Guard) -> list[Source]:
    return [each.source for each in identities.found_by(guard) or ()] or [guard.originating_source]
