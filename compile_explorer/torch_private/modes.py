"""The state of torch around a call, where it decides whether a compiled graph may run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType

import torch
from torch._C import _current_graph_task_id, _len_torch_dispatch_stack, _len_torch_function_stack
from torch._C import _is_tracing as is_jit_tracing
from torch._C._functorch import peek_interpreter_stack
from torch._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn.modules import module as modules
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

_AUTOCAST = ("cpu", "cuda", "mps", "xpu")
_GLOBAL_HOOKS = (
    modules._global_forward_pre_hooks,
    modules._global_forward_hooks,
    modules._global_backward_pre_hooks,
    modules._global_backward_hooks,
)


def why_eager() -> str | None:
    """What a graph would lose if it ran now. Every call asks, so the usual answer has to be quick."""
    if peek_interpreter_stack() is not None:
        return "It was called under a torch.func transform such as vmap or grad, which graphs do not support."
    if forward_ad._current_level >= 0:
        return "It was called under forward-mode autograd, whose tangents a graph would drop."
    if is_jit_tracing() or torch.compiler.is_exporting() or is_fx_symbolic_tracing():
        return "It was called by torch.export or another tracer, which needs its Python code."
    if _len_torch_dispatch_stack() and (names := [type(mode).__name__ for mode in _watching_modes()]):
        return f"It was called under the dispatch mode {names[0]}, which has to see every operator."
    for mode in _get_current_function_mode_stack() if _len_torch_function_stack() else ():
        if type(mode) is not DeviceContext:
            return f"It was called under the function mode {type(mode).__name__}, which a graph would apply twice."
    in_force = eval_frame._stance
    if in_force.stance == "force_eager":
        return "torch.compiler.set_stance('force_eager') is in force."
    if in_force.backend is not None:
        return "torch.compiler.set_stance(force_backend=...) is in force, and overrules the plan's backend."
    return None


def is_in_backward() -> bool:
    return _current_graph_task_id() != -1


def backward_keeps_graph() -> bool:
    """Whether the one under way has `retain_graph` or `create_graph`, so that another may follow."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_in_compile_wrapper() -> bool:
    """Whether a module that `torch.compile` returned is being called, on any thread."""
    return eval_frame._in_optimized_module


def is_module_call(code: CodeType) -> bool:
    return code.co_name == "_call_impl" and code.co_filename == modules.__file__


def is_replay() -> bool:
    """Whether a call is none of the program's steps: a tracer's, a transform's, or a checkpoint's recomputation."""
    return (
        _current_graph_task_id() != -1
        or peek_interpreter_stack() is not None
        or is_jit_tracing()
        or torch.compiler.is_exporting()
        or is_fx_symbolic_tracing()
    )


def stance() -> str:
    """What `torch.compiler.set_stance` has set."""
    in_force = eval_frame._stance
    if in_force.skip_guard_eval_unsafe:  # It promises that nothing compiles, and torch raises otherwise.
        return "skip_guard_eval_unsafe"
    return in_force.stance if in_force.backend is None else "force_backend"


def global_hooks() -> list[int]:
    """The ids of the hooks that every module calls. Dynamo has no guard on them."""
    return [key for table in _GLOBAL_HOOKS for key in table] if any(_GLOBAL_HOOKS) else []


@contextmanager
def without_watching_modes() -> Iterator[None]:
    """Leaves on only the dispatch modes under which graphs run, such as selective checkpointing's."""
    watching = _watching_modes()
    kept = [mode for mode in _get_current_dispatch_mode_stack() if mode not in watching]
    with ExitStack() as stack:
        if watching:
            stack.enter_context(_disable_current_modes())
            for mode in kept:
                torch._C._push_on_torch_dispatch_stack(mode)
                stack.callback(torch._C._pop_torch_dispatch_stack, None)
        yield


def snapshot() -> Callable[[], None]:
    """Gives a function that goes back. An FX graph enters modes by plain calls, and stays in them if it raises."""
    has_gradients = torch.is_grad_enabled()
    autocasts = [
        (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCAST
    ]
    depth = _autocast_depth()

    def restore() -> None:
        torch.set_grad_enabled(has_gradients)
        for kind, is_enabled, dtype in autocasts:
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        for _ in range(_autocast_depth() - depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()

    return restore


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _watching_modes() -> list[object]:
    stack = _get_current_dispatch_mode_stack()
    return [mode for mode in stack if not (mode.is_infra_mode() or mode.ignore_compile_internals())]
