"""Dynamo's frame callback: where a frame is compiled, or handed back to run eager."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import FrameSummary
from types import CodeType, FunctionType
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo
import torch._functorch.config
from torch._C._dynamo import eval_frame as c_eval_frame
from torch._dynamo import convert_frame, eval_frame, exc, symbolic_convert, trace_rules
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import CheckpointError, _StopRecomputationError

from compile_explorer.torch_private.kernel_batches import batched_cpp_kernels
from compile_explorer.torch_private.lazy_index import lazy_subscripts
from compile_explorer.torch_private.shortcuts import Shortcut

RESTART_SIGNALS = (exc.RestartAnalysis, exc.SkipFrame)
"""What a backend raises to steer Dynamo; these are no failures."""

CHECKPOINT_SIGNALS = (_StopRecomputationError, CheckpointError)
"""What checkpointing raises through a running graph."""

compile_lock = convert_frame.compile_lock
"""Hold it around `Frame.compile`, which patches process-wide state."""

_NO_LIMIT = 2**31
_ERRORS_OF_TRACED_CODE = ("Observed exception", "RuntimeError when making fake tensor call")


@dataclass(frozen=True)
class Break:
    stack: list[FrameSummary]
    kind: str
    message: str

    @property
    def is_exception(self) -> bool:
        """Whether the traced code raised, as it does for a bad input."""
        return self.kind.startswith(_ERRORS_OF_TRACED_CODE)


class Frame:
    """A frame for which Dynamo has no compiled code. It runs eager, this once, unless `keep` is called."""

    def __init__(self, code: CodeType, convert: Callable[[], ConvertFrameReturn]) -> None:
        self.code = code
        self.breaks: list[Break] = []
        self.answer = _eager_once(FrameAction.SKIP)
        self._convert = convert

    def compile(self, *, is_entry: bool, split_for_ddp: bool, checkpointed: bool) -> bool:
        """Traces and compiles; returns whether that gave compiled code."""
        settings = {
            # Regions count their own recompiles.
            "recompile_limit": _NO_LIMIT,
            "accumulated_recompile_limit": _NO_LIMIT,
            "suppress_errors": False,
            # Or a hook added later never fires.
            "skip_nnmodule_hook_guards": False,
            # Or a weight that is frozen, unfrozen or given other `.data` may pass for what it was.
            "skip_tensor_guards_with_matching_dict_tags": False,
            # Two profiler marks in every call would cost about a twentieth of a small block's time.
            "record_runtime_overhead": False,
            # Or one call without tensor work would switch the entry off for every region that shares it.
            **({"allow_empty_graphs": True} if is_entry else {}),
            **({} if split_for_ddp else {"optimize_ddp": False}),
            **({"skip_fwd_side_effects_in_bwd_under_checkpoint": True} if checkpointed else {}),
        }
        with (
            torch._dynamo.config.patch(settings),
            # Or a backward that cannot be compiled fails in `.backward()`, too late to fall back.
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            _recording_breaks(self.breaks),
            lazy_subscripts(),
            batched_cpp_kernels(),
        ):
            self._converted = self._convert()
        return self._converted.guarded_code is not None

    def keep(self) -> None:
        """Use what `compile` gave, now and in later calls."""
        self.answer = self._converted

    def shortcut(self, frame_globals: dict[str, Any], graph: Callable[..., Any]) -> Shortcut:
        return Shortcut(self.code, self._converted.guarded_code, frame_globals, graph)

    def compile_only_callees(self) -> None:
        self.answer = _eager_once(FrameAction.DEFAULT)


def optimize(
    function: FunctionType,
    backend: Callable[..., Any],
    *,
    fullgraph: bool,
    dynamic: bool | None,
    on_frame: Callable[[Frame], None],
    on_guard_failure: Callable[[str], None],
) -> Callable[..., Any]:
    """Like `torch.compile(function)`, but `on_frame` decides what happens to each new frame."""

    def guard_failed(failure: Any) -> None:
        # Before torch 2.13 this also hears of graphs that other backends built for the same code.
        if "BACKEND_MATCH" not in failure.reason:
            on_guard_failure(failure.reason)

    isolation = {}
    if "isolate_recompiles" in inspect.signature(eval_frame._optimize).parameters:
        isolation["isolate_recompiles"] = True
    context: Any = torch._dynamo.optimize(
        backend, nopython=fullgraph, dynamic=dynamic, guard_fail_fn=guard_failed, **isolation
    )
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE=1
        return function
    convert = context.callback

    def callback(frame: Any, *state: Any) -> ConvertFrameReturn:
        if is_library_code(frame.f_code):
            return convert(frame, *state)  # type: ignore[no-any-return]
        new_frame = Frame(frame.f_code, lambda: convert(frame, *state))
        on_frame(new_frame)
        return new_frame.answer

    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = callback
    # `convert` still refuses graph breaks. This only stops Dynamo from raising after a frame ran eager.
    context.fullgraph = False
    return context(function)  # type: ignore[no-any-return]


def is_library_code(code: CodeType) -> bool:
    """Whether Dynamo never starts a graph in this code, as in torch's stock layers."""
    return trace_rules.check(code)


def why_dynamo_is_off() -> str | None:
    if torch._dynamo.config.disable:
        return "Dynamo is disabled (TORCH_COMPILE_DISABLE)."
    if eval_frame._stance.stance != "default":
        return f"torch.compiler.set_stance({eval_frame._stance.stance!r}) is in force."
    return None


def in_dispatch_mode() -> bool:
    return is_in_torch_dispatch_mode(include_infra_modes=False)


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps an enclosing compiled call from treating `function`, or what it calls, as its own frames."""
    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    c_eval_frame.set_code_exec_strategy(function.__code__, skip)


def drop_compiled_code(code: CodeType) -> None:
    c_eval_frame.reset_code(code)


def try_newest_graph_first(enabled: bool) -> None:
    """On by default. Off, the graph that served an input keeps serving it when more graphs are built."""
    c_eval_frame._set_lru_cache(enabled)  # type: ignore[attr-defined]


def root_cause(error: BaseException) -> BaseException:
    """The compiler's own exception, without Dynamo's and Inductor's wrappers."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


def as_break(error: BaseException) -> Break | None:
    """The graph break behind `error`, which is how `fullgraph` reports one."""
    return _break(error) if isinstance(error, exc.Unsupported) else None


def _break(error: Any) -> Break:
    stack = getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()
    return Break(list(stack), getattr(error, "gb_type", ""), str(getattr(error, "msg", error)))


def _eager_once(callees: Any) -> ConvertFrameReturn:
    strategy = FrameExecStrategy(FrameAction.SKIP, callees)
    return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


@contextmanager
def _recording_breaks(breaks: list[Break]) -> Iterator[None]:
    # A break before a frame's first operation gives no graph, so a backend never hears of it.
    translator = symbolic_convert.InstructionTranslatorBase
    log = translator.log_graph_break

    def record(self: Any, code_options: Mapping[str, Any], reason: str, exc: Any) -> None:
        breaks.append(_break(exc))
        log(self, code_options, reason, exc)  # type: ignore[arg-type]

    with patch.object(translator, "log_graph_break", record):
        yield
