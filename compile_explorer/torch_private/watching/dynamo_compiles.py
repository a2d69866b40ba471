"""Following what the program's own `torch.compile` calls build, and each run of those graphs.

Torch's callbacks say neither which frame was compiled, nor why. The patches can go when they do.
"""

import inspect
import re
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, external_utils, output_graph
from torch._dynamo import eval_frame as contexts

from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.dynamo import frames
from compile_explorer.torch_private.modules import without_compile_wrapper
from compile_explorer.torch_private.patching import replaced
from compile_explorer.torch_private.required import require_names

_LIMIT_HIT = ("recompile limit exceeded", "Hard failure due to")
_watched_code: weakref.WeakSet[CodeType] = weakref.WeakSet()


@dataclass(eq=False)
class Attempt:
    """Dynamo's work on one frame."""

    code: CodeType
    name: str
    entry: CodeType | None = None
    """Of the function that was handed to `torch.compile`. After a break, its callees are frames of their own."""
    backend: str = ""
    seconds: float = 0.0
    guards: list[str] = field(default_factory=list)
    """For a recompile, the one that failed in each earlier attempt, after that attempt's name."""
    has_graph: bool = False
    breaks: list[frames.Break] = field(default_factory=list)
    error: BaseException | None = None

    @property
    def hit_limit(self) -> bool:
        return any(words in str(self.error) for words in _LIMIT_HIT)


def check() -> None:
    require_names(
        [
            "torch._C._dynamo.eval_frame:_debug_get_cache_entry_list",
            "torch._dynamo.convert_frame:_compile",
            "torch._dynamo.convert_frame:get_and_maybe_log_recompilation_reasons",
            "torch._C._autograd:_get_current_graph_task_keep_graph",
            "torch._dynamo.eval_frame:_TorchDynamoContext",
            "torch._dynamo.eval_frame:_in_optimized_module",
            "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
        ]
    )


def has_unwatched_graphs(module: nn.Module) -> bool:
    """Whether Dynamo holds code for its `forward` that was built while nobody watched."""
    forward = type(without_compile_wrapper(module)).forward
    functions = (forward, inspect.unwrap(forward), external_utils.wrap_inline(forward))
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    return any(code not in _watched_code and eval_frame._debug_get_cache_entry_list(code) for code in codes)


@contextmanager
def watching(
    on_wrap: Callable[[nn.Module], Callable[[], None]],
    on_attempt: Callable[[Attempt], None],
    on_run: Callable[[Attempt], None],
) -> Iterator[None]:
    """None of them may raise, and graphs go on calling `on_run` afterwards. A plan's regions are left out.

    `on_wrap` is told of each module that is handed to `torch.compile`, and gives what to call in each compiled call.
    """
    compile_frame, call_backend = convert_frame._compile, output_graph.OutputGraph.call_user_compiler
    find_reasons = convert_frame.get_and_maybe_log_recompilation_reasons
    wrap = contexts._TorchDynamoContext.__call__
    under_way: list[Attempt] = []  # Dynamo holds a lock while it compiles.
    is_on = True

    @wraps(compile_frame)
    def timed(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        if not is_on or current.call is not None or under_way or torch.compiler.is_exporting():
            return compile_frame(code, *args, **kwargs)
        under_way.append(attempt := Attempt(code, str(kwargs.get("compile_id")), _entry()))
        started = time.perf_counter()
        try:
            with frames.recording_breaks(attempt.breaks):
                return compile_frame(code, *args, **kwargs)
        except BaseException as error:
            attempt.error = error
            raise
        finally:
            under_way.pop()
            attempt.seconds = time.perf_counter() - started
            on_attempt(attempt)
            attempt.error = None  # Its traceback holds the frame's tensors, and graphs hold this.

    @wraps(wrap)
    def noticed(context: Any, function: Any) -> Any:
        if isinstance(module := getattr(function, "__self__", function), nn.Module):
            on_call = on_wrap(without_compile_wrapper(module))

            def note_call() -> Callable[[], None]:
                on_call()
                return _nothing

            context.enter_exit_hooks.append(note_call)
        return wrap(context, function)

    def with_reasons(*args: Any, **kwargs: Any) -> Any:
        reasons = find_reasons(*args, **kwargs)
        if under_way and reasons:
            under_way[-1].guards = list(reasons)
        return reasons

    def counted(graph: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = call_backend(graph, *args, **kwargs)
        if not under_way or graph.export or graph.root_tx.f_code is not under_way[-1].code:
            return compiled
        attempt = under_way[-1]
        _watched_code.add(attempt.code)
        attempt.has_graph, attempt.backend = True, _name(graph.compiler_fn)

        @wraps(compiled, updated=("__dict__",) if not isinstance(compiled, nn.Module) else ())
        def run(*inputs: Any) -> Any:
            on_run(attempt)
            return compiled(*inputs)

        return run

    with ExitStack() as patches:
        patches.enter_context(replaced(contexts._TorchDynamoContext, "__call__", noticed))
        patches.enter_context(replaced(convert_frame, "_compile", timed))
        patches.enter_context(
            replaced(convert_frame, "get_and_maybe_log_recompilation_reasons", with_reasons)
        )
        patches.enter_context(replaced(output_graph.OutputGraph, "call_user_compiler", counted))
        try:
            yield
        finally:
            is_on = False


def _nothing() -> None:
    """Dynamo calls what a hook returns, when the compiled call ends."""


def _entry() -> CodeType | None:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals is vars(contexts) and frame.f_code.co_name == "compile_wrapper":
            code = getattr(inspect.unwrap(frame.f_locals["fn"]), "__code__", None)
            return code if code and not frames.is_library_code(code) else None
    return None


def _name(backend: Any) -> str:
    name = getattr(backend, "_compiler_name", None) or getattr(backend, "compiler_name", None)
    name = str(name or getattr(backend, "__name__", type(backend).__name__))
    return re.sub(r"<.*?(\w+) object at \w+>", r"\1", name)
