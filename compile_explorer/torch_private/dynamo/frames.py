"""Dynamo's frame callback: where a frame is compiled, or handed back to run eager."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from traceback import FrameSummary
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch._dynamo
from torch._C._dynamo import eval_frame as c_eval_frame
from torch._dynamo import convert_frame, eval_frame, exc, symbolic_convert, trace_rules
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

from compile_explorer.errors import CompileError
from compile_explorer.torch_private import checkpoints, modes
from compile_explorer.torch_private.dynamo import backward, module_keys
from compile_explorer.torch_private.dynamo.compiled_code import CompiledCode
from compile_explorer.torch_private.required import require_names

RESTART_SIGNALS = (exc.RestartAnalysis, exc.SkipFrame)
"""What a backend raises to steer Dynamo; these are no failures."""

compile_lock = convert_frame.compile_lock
"""Hold it around `Frame.compile`, which patches process-wide state."""

_NO_LIMIT = 2**31
_ERRORS_OF_TRACED_CODE = ("Observed exception", "RuntimeError when making fake tensor call")
_DYNAMO_SETTINGS = {
    # Regions count their own recompiles, and raise for them by name.
    "recompile_limit": _NO_LIMIT,
    "accumulated_recompile_limit": _NO_LIMIT,
    "error_on_recompile": False,
    "suppress_errors": False,
    # Or a hook added later never fires.
    "skip_nnmodule_hook_guards": False,
    # Or a weight that is frozen, unfrozen or given other `.data` may pass for what it was.
    "skip_tensor_guards_with_matching_dict_tags": False,
    # Two profiler marks in every call would cost about a twentieth of a small block's time.
    "record_runtime_overhead": False,
    # Or `.to()` cannot swap a quantised weight. Torch does this by itself only for its own backends.
    "invalidate_compile_context_weakrefs": True,
    # Code loaded from Dynamo's precompile cache would bypass the frame callback, and so the status.
    "caching_precompile": False,
}
_OTHER_SETTINGS = (
    *("allow_empty_graphs", "optimize_ddp", "skip_fwd_side_effects_in_bwd_under_checkpoint"),
    *("disable", "fail_on_recompile_limit_hit"),
)
"""Dynamo's settings that only some frames set, or that we only read."""


class RecompileError(CompileError, exc.RecompileError):
    """A region would compile where the user has told torch to raise instead."""


@dataclass(frozen=True)
class Break:
    stack: list[FrameSummary]
    kind: str
    message: str
    skipped_at: tuple[str, int] | None = None
    """The file and line in the function whose rest Dynamo gives up."""

    @property
    def is_exception(self) -> bool:
        """Whether the traced code raised, as it does for a bad input."""
        return self.kind.startswith(_ERRORS_OF_TRACED_CODE)

    @property
    def is_in_hook(self) -> bool:
        """Whether the traced code was in a hook that a module's call runs."""
        callers = (entry for entry in self.stack[:-1] if entry.filename == torch.nn.modules.module.__file__)
        return any(entry.name == "inner" and "hook(" in (entry.line or "") for entry in callers)


class Frame:
    """A frame for which Dynamo has no compiled code. It runs eager, this once, unless told otherwise."""

    def __init__(
        self, frame: Any, convert: Callable[[], ConvertFrameReturn], own_settings: Mapping[str, Any]
    ) -> None:
        self.code: CodeType = frame.f_code
        self.locals: dict[str, Any] = frame.f_locals
        self.breaks: list[Break] = []
        self.answer = _eager_once(FrameAction.SKIP)
        self.raw = frame
        self._convert = convert
        self._own_settings = own_settings

    @property
    def has_tensors(self) -> bool:
        return bool(convert_frame.has_tensor_in_frame(self.raw))

    def cached_guards(self) -> list[object] | None:
        """The guards of each entry in Dynamo's cache for this frame. None where torch does not tell."""
        entries = getattr(c_eval_frame, "_debug_get_cache_entry_list", None)
        return [entry.guard_manager for entry in entries(self.code)] if entries else None

    def compile(self, *, is_entry: bool, split_for_ddp: bool, checkpointed: bool) -> CompiledCode | None:
        """Traces and compiles. None means that Dynamo skips the frame."""
        settings = {
            **self._own_settings,
            **_DYNAMO_SETTINGS,
            # Or one call without tensor work would switch the entry off for every region that shares it.
            **({"allow_empty_graphs": True} if is_entry else {}),
            **({} if split_for_ddp else {"optimize_ddp": False}),
            **({"skip_fwd_side_effects_in_bwd_under_checkpoint": True} if checkpointed else {}),
        }
        self.breaks.clear()
        with (
            torch._dynamo.config.patch(settings),
            backward.compiled_with_forward(),
            module_keys.guarded_by_identity(),
            recording_breaks(self.breaks),
        ):
            self._converted = self._convert()
        return CompiledCode(self._converted) if self._converted.guarded_code else None

    def keep(self) -> None:
        """Use what `compile` gave, now and in later calls."""
        self.answer = self._converted

    def run(self, code: CompiledCode) -> None:
        """Use code that Dynamo has, but that another thread made it miss."""
        self.answer = code.for_one_call()

    def compile_only_callees(self) -> None:
        self.answer = _eager_once(FrameAction.DEFAULT)


class Optimized(NamedTuple):
    run: Callable[..., Any]
    run_despite_stance: Callable[..., Any]
    """Under a stance, Dynamo puts a frame callback of its own in the place of ours. This keeps ours."""


def check() -> None:
    """Raises unless this torch has all that running a plan needs."""
    require_names(
        [
            "torch._C._dynamo.eval_frame:set_code_exec_strategy",
            "torch._C._dynamo.eval_frame:set_eval_frame",
            "torch._C._dynamo.eval_frame:set_skip_guard_eval_unsafe",
            "torch._C._dynamo.eval_frame:reset_code",
            "torch._C._dynamo.guards:RootGuardManager.add_lambda_guard",
            "torch._C._dynamo.guards:RootGuardManager.add_false_match_guard",
            "torch._dynamo:optimize",
            "torch._dynamo.convert_frame:has_tensor_in_frame",
            "torch._dynamo.eval_frame:_optimize",
            "torch._dynamo.eval_frame:OptimizedModule",
            "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break",
            "torch._dynamo.trace_rules:check",
            "torch._guards:TracingContext.get_traced_code",
            "torch._C._dynamo.eval_frame:set_guard_complete_hook",
            *(f"torch._dynamo:config.{name}" for name in (*_DYNAMO_SETTINGS, *_OTHER_SETTINGS)),
        ]
    )
    if "gb_type" not in inspect.signature(exc.Unsupported).parameters:
        raise LookupError("a graph break no longer tells its kind")
    unwrapping = eval_frame.innermost_fn.__code__
    if "_torchdynamo_orig_callable" not in (*unwrapping.co_names, *unwrapping.co_consts):
        raise LookupError("a function that the user has compiled can no longer be told from others")
    if not why_dynamo_is_off():
        _check_context()
    _eager_once(FrameAction.SKIP)
    modes.why_eager()
    modes.stance()
    checkpoints.innermost()
    with backward.compiled_with_forward():
        pass


def _check_context() -> None:
    """`optimize` sets these attributes and removes this hook, which would do nothing if torch had renamed them."""
    context = _context("eager", dynamic=True)
    found = {*vars(context), *(hook.__name__ for hook in context.enter_exit_hooks)}
    if missing := sorted({"callback", "fullgraph", "call_on_enter", "change"} - found):
        raise LookupError(f"Dynamo's context around a compiled call has no {missing[0]}")


def _context(backend: Callable[..., Any] | str, **keywords: Any) -> Any:
    if (
        torch.__version__ >= "2.13"
        or "isolate_recompiles" in inspect.signature(eval_frame._optimize).parameters
    ):
        keywords["isolate_recompiles"] = True
    with torch._dynamo.config.patch(caching_precompile=False):
        return torch._dynamo.optimize(backend, **keywords)


def optimize(
    function: FunctionType,
    backend: Callable[..., Any],
    *,
    fullgraph: bool,
    dynamic: bool | None,
    settings: Mapping[str, Any],
    guard_filter: Callable[..., Any] | None,
    on_frame: Callable[[Frame], None],
    is_a_step: bool,
) -> Optimized:
    """Like `torch.compile(function)`, but `on_frame` decides what happens to each new frame.

    `settings`: those of Dynamo's that hold while one of its frames compiles.
    `is_a_step`: whether each call counts as a new step for CUDA graphs, as it does under `torch.compile`.
    """
    context = _context(backend, nopython=fullgraph, dynamic=dynamic, guard_filter_fn=guard_filter)
    if why_dynamo_is_off() and not hasattr(context, "callback"):
        return Optimized(function, function)
    convert = context.callback
    for hook in [] if is_a_step else _take_hooks(context, "call_on_enter"):
        hook()  # The first call also sets Dynamo up.
    # Torch 2.11 sets `dynamic` for the whole process during each call, so calls that overlap leave it set.
    setting_dynamic = _take_hooks(context, "change")

    def convert_with_dynamic(frame: Any, *state: Any) -> ConvertFrameReturn:
        with ExitStack() as changes:
            for change in setting_dynamic:
                changes.callback(change())
            return convert(frame, *state)  # type: ignore[no-any-return]

    def callback(frame: Any, *state: Any) -> ConvertFrameReturn:
        if is_library_code(frame.f_code):
            return convert(frame, *state)  # type: ignore[no-any-return]
        new_frame = Frame(frame, lambda: convert_with_dynamic(frame, *state), settings)
        on_frame(new_frame)
        return new_frame.answer

    def with_our_callback(*args: Any) -> Any:
        c_eval_frame.set_skip_guard_eval_unsafe(False)
        c_eval_frame.set_eval_frame(callback)  # type: ignore[arg-type]
        return function(*args)

    c_eval_frame.set_code_exec_strategy(
        with_our_callback.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT)
    )
    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = callback
    # `convert` still refuses graph breaks. This only stops Dynamo from raising after a frame ran eager.
    context.fullgraph = False
    return Optimized(context(function), context(with_our_callback))


def breaks_in(raw: Any, backend: str, dynamic: bool | None, settings: Mapping[str, Any]) -> list[Break]:
    """Traces a frame, or what has its attributes, as `optimize` would. Dynamo's cache does not get the code."""
    context = _context(backend, dynamic=dynamic)
    frame = Frame(raw, lambda: context.callback(raw, None, {}), settings)
    with ExitStack() as changes:
        for change in _take_hooks(context, "change"):
            changes.callback(change())
        if not frame.compile(is_entry=True, split_for_ddp=False, checkpointed=False) and not frame.breaks:
            raise LookupError("Dynamo skips the function")
    return frame.breaks


def _take_hooks(context: Any, name: str) -> list[Callable[[], Callable[[], None]]]:
    """Removes those of this name from what Dynamo runs around each call."""
    taken = [hook for hook in context.enter_exit_hooks if hook.__name__ == name]
    context.enter_exit_hooks[:] = [hook for hook in context.enter_exit_hooks if hook not in taken]
    return taken


def is_library_code(code: CodeType) -> bool:
    """Whether Dynamo never starts a graph in this code, as in torch's stock layers."""
    return trace_rules.check(code)


def why_dynamo_is_off() -> str | None:
    if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "Dynamo is disabled (TORCH_COMPILE_DISABLE or TORCHDYNAMO_DISABLE)."
    return None


def is_set(setting: str) -> bool:
    """Whether the user has switched on this setting of `torch._dynamo.config`, or guard collectives."""
    if setting == "enable_guard_collectives":  # Torch keeps only their hook, and has no way just to read it.
        hook = c_eval_frame.set_guard_complete_hook(None)
        c_eval_frame.set_guard_complete_hook(hook)
        return hook is not None
    return bool(getattr(torch._dynamo.config, setting))


def never_compile(function: Callable[..., Any], callees_too: bool = True) -> None:
    """Keeps a compiled call from treating `function`, or what it calls, as its own frames."""
    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP if callees_too else FrameAction.DEFAULT)
    c_eval_frame.set_code_exec_strategy(function.__code__, skip)


def drop_compiled_code(code: CodeType) -> None:
    c_eval_frame.reset_code(code)


def traced_code() -> frozenset[CodeType]:
    """For a backend: the code of every function that went into the graph that it is given."""
    return frozenset(torch._guards.TracingContext.get_traced_code() or ())


def root_cause(error: BaseException) -> BaseException:
    """The compiler's own exception, without Dynamo's and Inductor's wrappers."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


def as_break(error: BaseException) -> Break | None:
    """The graph break behind `error`, which is how `fullgraph` reports one."""
    return _break(error) if isinstance(error, exc.Unsupported) else None


def _break(error: Any, skipped_at: tuple[str, int] | None = None) -> Break:
    stack = getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()
    return Break(list(stack), getattr(error, "gb_type", ""), str(getattr(error, "msg", error)), skipped_at)


def _eager_once(callees: Any) -> ConvertFrameReturn:
    strategy = FrameExecStrategy(FrameAction.SKIP, callees)
    return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


@contextmanager
def recording_breaks(breaks: list[Break]) -> Iterator[None]:
    # A break before a frame's first operation gives no graph, so no backend sees it.
    # The patch can go when Dynamo has a callback for graph breaks.
    translator = symbolic_convert.InstructionTranslatorBase
    log = translator.log_graph_break

    def record(self: Any, code_options: Mapping[str, Any], reason: str, exc: Any) -> None:
        is_skipped = "skipping the" in reason.partition("\n")[0].lower()
        breaks.append(_break(exc, (self.f_code.co_filename, self.lineno) if is_skipped else None))
        log(self, code_options, reason, exc)  # type: ignore[arg-type]

    with patch.object(translator, "log_graph_break", record):
        yield
