"""Looking at a value while Dynamo traces, without making the graph depend on it."""

import dis
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch._dynamo import symbolic_convert
from torch._dynamo.comptime import comptime
from torch._dynamo.source import FSDPNNModuleSource
from torch._dynamo.variables import ConstantVariable, LazyVariableTracker
from torch.compiler import is_dynamo_compiling

INDEX_ATTRIBUTE = "layer_idx"


class LazilySubscripted:
    """Dynamo guards on `i` in `x[i]` before it calls `__getitem__`, except where `x` is one of these."""


def is_unguarded_own_index(*, index: object, own: int) -> bool:
    """Whether `index` is a module's `layer_idx`, equal to `own`, that the graph does not depend on so far.

    Always False outside tracing. It takes keywords, since torch 2.11 guards on a first positional argument.
    """
    answer = False
    if is_dynamo_compiling():
        comptime(_answer_own_index)
    return answer


def tell_if_traced(listener: Any) -> None:
    """Calls `listener.traced()` at the moment that Dynamo traces this call; adds nothing to the graph."""
    comptime(_tell_listener)


@contextmanager
def lazy_subscripts() -> Iterator[None]:
    # Python 3.14 folded subscripts into BINARY_OP.
    opcode = dis.opmap.get("BINARY_SUBSCR", dis.opmap["BINARY_OP"])
    with ExitStack() as patches:
        for translator in (
            symbolic_convert.InstructionTranslator,
            symbolic_convert.InliningInstructionTranslator,
        ):
            table: list[Any] = list(translator.dispatch_table)
            table[opcode] = _lazy_subscript(table[opcode])
            patches.enter_context(patch.object(translator, "dispatch_table", table))
        yield


def _lazy_subscript(usual: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def subscript(translator: Any, instruction: Any) -> None:
        is_subscript = instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
        if is_subscript and isinstance(_peek(translator.stack[-2]), LazilySubscripted):
            container, index = translator.popn(2)
            translator.push(container.call_method(translator, "__getitem__", [index], {}))
        else:
            usual(translator, instruction)

    return subscript


def _answer_own_index(context: Any) -> None:
    variables = _locals(context)
    index = variables["index"]
    if not _is_unread(index):
        return
    source: Any = getattr(index._cache, "source", None)  # A computed value has none.
    if isinstance(source, FSDPNNModuleSource):  # Under FSDP the mark is on the attribute, not on the module.
        source, is_module_attribute = source.base, True
    else:
        is_module_attribute = "NNModuleSource" in type(getattr(source, "base", None)).__name__
    if is_module_attribute and getattr(source, "member", None) == INDEX_ATTRIBUTE:
        variables["answer"] = ConstantVariable.create(_peek(index) == _peek(variables["own"]))


def _tell_listener(context: Any) -> None:
    _peek(_locals(context)["listener"]).traced()


def _locals(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals


def _is_unread(variable: Any) -> bool:
    # `isinstance` would read the variable, and so guard on it.
    return issubclass(type(variable), LazyVariableTracker) and not variable.is_realized()


def _peek(variable: Any) -> Any:
    return variable.peek_value() if _is_unread(variable) else vars(variable.unwrap()).get("value")
