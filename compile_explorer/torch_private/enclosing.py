"""Living inside the user's own `torch.compile`."""

from collections.abc import Callable
from typing import Any

from compile_explorer.torch_private import support

try:
    from torch._dynamo.comptime import comptime
except ImportError:
    comptime = None  # type: ignore[assignment]

CAN_TELL_IF_TRACED = comptime is not None


def never_compile(function: Callable[..., Any], callees_too: bool = True) -> None:
    """Keeps an enclosing compiled call from treating `function`, or what it calls, as its own frames."""
    # Without the hook no plan is applied, and `ce.apply` says why.
    if support.why_no_frame_hook() is None:
        from compile_explorer.torch_private.dynamo import frames

        frames.never_compile(function, callees_too)


def tell_if_traced(listener: Any) -> None:
    """Calls `listener.traced()` at the moment that Dynamo traces this call; adds nothing to the graph."""
    if CAN_TELL_IF_TRACED:
        comptime(_tell_listener)


def _tell_listener(context: Any) -> None:
    from compile_explorer.torch_private.dynamo.variables import peek

    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    peek(translator.symbolic_locals["listener"]).traced()
