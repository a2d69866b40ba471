"""One graph for a stack of blocks that index a Hugging Face KV cache by their own `layer_idx`.

Dynamo guards on that index, and so compiles each block anew. The view exists only while Dynamo traces: the block
gets the real cache, and every method of it runs as written. Where that code indexes one of the cache's lists or
dicts, the view gives Dynamo the item without the index. Any use of such a container that it cannot follow item
by item is noticed, and the frame is then traced again with that container left to Dynamo.
This can go when Dynamo can index a Python list by a module's attribute without a guard on its value.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.exc import InternalTorchDynamoError
from torch._dynamo.symbolic_convert import (
    InliningInstructionTranslator,
    InstructionTranslator,
    InstructionTranslatorBase,
)
from torch._dynamo.variables import ConstantVariable, LambdaVariable, builder
from torch._dynamo.variables.builder import VariableBuilder

from compile_explorer.torch_private.dynamo.compiled_code import CompiledCode, Locals
from compile_explorer.torch_private.dynamo.frames import Frame
from compile_explorer.torch_private.dynamo.variables import is_unread, origin, peek
from compile_explorer.torch_private.optimisations.cache_bindings import Bindings
from compile_explorer.torch_private.optimisations.cache_containers import (
    Container,
    Names,
    NotProven,
    is_within_item,
)
from compile_explorer.torch_private.required import require_names


class ViewFailed(BaseException):
    """A fault of the view, which is its `__cause__`."""


def check() -> None:
    require_names(
        [
            "torch._dynamo.side_effects:SideEffects.track_mutable",
            "torch._dynamo.symbolic_convert:InliningInstructionTranslator.dispatch_table",
            "torch._dynamo.symbolic_convert:InstructionTranslator.dispatch_table",
            "torch._dynamo.symbolic_convert:InstructionTranslatorBase._load_attr",
            "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
            "torch._dynamo.symbolic_convert:InstructionTranslatorBase.import_source",
            "torch._dynamo.variables.builder:is_int_specialization_case",
            "torch._dynamo.variables:LazyVariableTracker.peek_value",
        ]
    )


def trace(
    frame: Frame, compile_frame: Callable[[], CompiledCode | None], note: Callable[[str], Any]
) -> tuple[CompiledCode | None, Callable[[Locals], str | None] | None]:
    """Compiles with the view wherever that is proven. Gives the code, and the guard that it needs, if any."""
    left_to_dynamo: set[str] = set()
    while True:
        view = _View(frame.code, left_to_dynamo)
        try:
            with view.installed():
                code = compile_frame()
        except NotProven as limit:
            left_to_dynamo.add(limit.attribute)
            note(
                f"It uses its cache's {limit.attribute} as a whole{view.place}, and not item by item. "
                "So the cache view does not apply to that, and alike layers may build a graph each."
            )
        except (InternalTorchDynamoError, AssertionError) as error:
            if not view.bindings().steps:
                raise
            raise ViewFailed from error
        else:
            return code, _tried_guard(view.bindings(), code, frame) if code else None


def _tried_guard(
    bindings: Bindings, code: CompiledCode, frame: Frame
) -> Callable[[Locals], str | None] | None:
    if not bindings.steps:
        return None
    try:
        guard = bindings.guard(code.guard_scope)
        if unmet := guard(frame.locals):
            raise LookupError(f"{unmet} does not hold in the call that was traced")
    except Exception as error:
        raise ViewFailed from error
    return guard


class _Trace:
    """What one attempt of Dynamo's has seen. It starts anew after finding a graph break."""

    def __init__(self, translator: Any) -> None:
        self.output = translator.output
        self.attributes: dict[int, str] = {}
        """For each list or dict that was found on a cache, by id, the attribute's name."""
        self.containers: dict[int, Container] = {}
        self.lengths: list[Any] = []
        self.read: dict[int, tuple[Any, dict[str, None]]] = {}
        """Each value that Dynamo has read, by id, with the expressions that led to it."""
        self._names: Names | None = None

    @property
    def names(self) -> Names:
        self._names = self._names or Names(self.output.root_tx)
        return self._names

    def bindings(self) -> Bindings:
        """Dynamo leaves out its guards on aliases between a local and a global, which our names are."""
        if self._names is None:
            return Bindings()
        bindings, ours = self.names.bindings, self.names.record.name
        own_items = [value for value in self.names.values.values() if type(value) is not int]
        for value, expressions in self.read.values():
            first, *others = expressions
            if others and _can_change(value) and any(ours in expression for expression in expressions):
                for other in others:
                    bindings.assume(f"{first} is {other}")
            for item in own_items if _can_change(value) else ():
                if type(item) is type(value) and item is not value and id(item) in self.read:
                    bindings.assume(f"{first} is not {next(iter(self.read[id(item)][1]))}")
        return bindings


class _View:
    """Each handler of an instruction says whether it has done the instruction's work."""

    def __init__(self, code: CodeType, left_to_dynamo: set[str]) -> None:
        self._code = code
        self._left_to_dynamo = left_to_dynamo
        self._cache_class = sys.modules["transformers.cache_utils"].Cache
        self._trace: _Trace | None = None
        self.place = ""

    def bindings(self) -> Bindings:
        return self._trace.bindings() if self._trace else Bindings()

    @contextmanager
    def installed(self) -> Iterator[None]:
        handlers = {
            # Python 3.14 folded subscripts into BINARY_OP.
            "BINARY_SUBSCR" if "BINARY_SUBSCR" in dis.opmap else "BINARY_OP": self._subscript,
            "STORE_SUBSCR": self._store,
            "CONTAINS_OP": self._contains,
            "COMPARE_OP": self._compare,
            **{name: self._test_for_none for name in dis.opmap if name == "IS_OP" or name.endswith("_NONE")},
        }
        base = InstructionTranslatorBase
        with ExitStack() as patches:
            for cls in (InstructionTranslator, InliningInstructionTranslator):
                table: list[Any] = list(cls.dispatch_table)
                for name, handler in handlers.items():
                    if dis.opmap[name] < len(table):  # The others are pseudo-instructions.
                        table[dis.opmap[name]] = self._before(table[dis.opmap[name]], handler)
                patches.enter_context(patch.object(cls, "dispatch_table", table))
            for owner, name, wrapper in (
                (base, "call_function", self._before(base.call_function, self._call)),
                (base, "_load_attr", self._loading_attributes(base._load_attr)),
                (VariableBuilder, "__call__", self._reading_values(VariableBuilder.__call__)),
                (builder, "is_int_specialization_case", _sparing_items(builder.is_int_specialization_case)),
            ):
                patches.enter_context(patch.object(owner, name, wrapper))
            yield

    def _handle(self, handler: Callable[..., Any], translator: Any, *args: Any) -> Any:
        output = translator.output
        if self._trace is None or self._trace.output is not output:
            # A backend may start Dynamo again, for other code.
            if getattr(output.root_tx, "f_code", None) is not self._code:
                return False
            self._trace = _Trace(translator)
        try:
            return handler(self._trace, translator, *args)
        except NotProven:
            inner = output.current_tx
            self.place = f" at {inner.f_code.co_filename}:{inner.lineno}"
            raise
        except Exception as error:
            raise ViewFailed from error

    def _before(self, usual: Callable[..., None], handler: Callable[..., bool]) -> Callable[..., None]:
        def instead(translator: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs or not self._handle(handler, translator, *args):
                usual(translator, *args, **kwargs)

        return instead

    def _loading_attributes(self, usual: Callable[..., None]) -> Callable[..., None]:
        def load(translator: Any, name: str) -> None:
            owner = translator.stack[-1]
            if not self._handle(self._load_method, translator, name):
                usual(translator, name)
                self._handle(self._notice_container, translator, owner, name)

        return load

    def _reading_values(self, usual: Callable[..., Any]) -> Callable[..., Any]:
        def read(reader: Any, value: Any) -> Any:
            self._handle(self._notice_read, reader.tx, value, reader.source)
            return usual(reader, value)

        return read

    def _notice_container(self, trace: _Trace, translator: Any, owner: Any, name: str) -> None:
        loaded = translator.stack[-1]
        is_container = is_unread(loaded) and type(peek(loaded)) in (list, dict)
        if is_container and issubclass(type(peek(owner)), self._cache_class):
            trace.attributes.setdefault(id(peek(loaded)), name)

    def _notice_read(self, trace: _Trace, translator: Any, value: Any, source: Any) -> None:
        if id(value) in trace.containers:
            raise NotProven(trace.containers[id(value)].attribute)
        trace.read.setdefault(id(value), (value, {}))[1][source.name] = None

    def _container(self, trace: _Trace, variable: Any) -> Container | None:
        if not is_unread(variable) or (attribute := trace.attributes.get(id(peek(variable)))) is None:
            return None
        value, expression = peek(variable), origin(variable)
        if attribute in self._left_to_dynamo or expression is None:
            return None
        if id(value) in trace.read:
            raise NotProven(attribute)
        if id(value) not in trace.containers:
            for other in trace.containers.values():
                trace.names.bindings.assume(f"{expression} is not {other.expression}")
            trace.containers[id(value)] = Container(trace.names, attribute, expression, value)
        elif expression != trace.containers[id(value)].expression:
            trace.names.bindings.assume(f"{expression} is {trace.containers[id(value)].expression}")
        return trace.containers[id(value)]

    def _subscript(self, trace: _Trace, translator: Any, instruction: Any) -> bool:
        is_subscript = instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
        if not is_subscript or not (container := self._container(trace, translator.stack[-2])):
            return False
        if (item := container.get(translator.stack[-1])) is None:
            raise NotProven(container.attribute)
        return _replace(translator, 2, item)

    def _store(self, trace: _Trace, translator: Any, instruction: Any) -> bool:
        if not (container := self._container(trace, translator.stack[-2])):
            return False
        value, _, key = translator.popn(3)
        container.set(translator, key, value)
        return True

    def _contains(self, trace: _Trace, translator: Any, instruction: Any) -> bool:
        container = self._container(trace, translator.stack[-1])
        if not container or type(container.value) is not dict:
            return False
        is_in = container.get(translator.stack[-2]) is not None
        return _replace(translator, 2, ConstantVariable.create(is_in != bool(instruction.argval)))

    def _call(self, trace: _Trace, translator: Any, function: Any, args: Any, kwargs: Any) -> bool:
        if len(args) != 1 or kwargs or not (is_unread(args[0]) and id(peek(args[0])) in trace.attributes):
            return False
        if vars(function.realize()).get("fn") is not len or not (
            container := self._container(trace, args[0])
        ):
            return False
        trace.lengths.append(container.length())
        return _replace(translator, 0, trace.lengths[-1])

    def _compare(self, trace: _Trace, translator: Any, instruction: Any) -> bool:
        operands = translator.stack[-2:]
        if not any(operand is length for operand in operands for length in trace.lengths):
            return False
        left, right = map(trace.names.number, operands)
        if left is None or right is None or instruction.argval not in dis.cmp_op:
            return False
        holds = trace.names.compare(left, instruction.argval, right)
        return _replace(translator, 2, ConstantVariable.create(holds))

    def _test_for_none(self, trace: _Trace, translator: Any, instruction: Any) -> bool:
        """A cache's methods ask whether they were given an index, and any int answers that alike."""
        stack, position = translator.stack, -2 if instruction.opname == "IS_OP" else -1
        if len(stack) < -position or not is_unread(stack[position]):
            return False
        owner = translator.symbolic_locals.get("self")
        is_in_cache = translator.f_globals.get("__name__") == self._cache_class.__module__ or (
            owner is not None and issubclass(type(peek(owner)), self._cache_class)
        )
        # `isinstance` would make Dynamo read a value that it has not read yet.
        is_none = position == -1 or (
            issubclass(type(stack[-1]), ConstantVariable) and stack[-1].value is None
        )
        if is_in_cache and is_none and trace.names.number(stack[position]):
            stack[position] = ConstantVariable.create(0)
        return False

    def _load_method(self, trace: _Trace, translator: Any, name: str) -> bool:
        if name not in ("append", "get") or not (container := self._container(trace, translator.stack[-1])):
            return False
        if not hasattr(container.value, name):
            return False

        def append(_: _Trace, translator: Any, item: Any) -> Any:
            container.append(translator, item)
            return ConstantVariable.create(None)

        def get(_: _Trace, translator: Any, key: Any, default: Any = None) -> Any:
            choices = (container.get(key), default, ConstantVariable.create(None))
            return next(choice for choice in choices if choice is not None)

        method = _Method(partial(self._handle, append if name == "append" else get, translator))
        method.attribute = container.attribute
        return _replace(translator, 1, method)


class _Method(LambdaVariable):
    attribute: str

    def reconstruct(self, codegen: Any) -> None:
        """Asked for if the graph breaks before the method is called."""
        raise NotProven(self.attribute)


def _sparing_items(is_constant: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """Dynamo takes any int under a global for a constant, but a cache's layer may count its tokens."""
    return lambda value, source: not is_within_item(source.name) and is_constant(value, source)


def _replace(translator: Any, count: int, result: Any) -> bool:
    translator.popn(count)
    translator.push(result)
    return True


def _can_change(value: Any) -> bool:
    return isinstance(value, torch.Tensor | list | dict | set) or (
        hasattr(type(value), "__dictoffset__") and type(value).__dictoffset__ != 0 and not callable(value)
    )
