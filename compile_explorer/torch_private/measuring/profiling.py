"""What torch.profiler does not show by itself: Inductor's C++ kernels, and the phases of a compile."""

import os
import re
import sys
import tempfile
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from torch.profiler import ProfilerActivity

from compile_explorer.torch_private.patching import replaced

Phase = Literal["tracing", "autograd", "lowering", "compiler", "other"]
_PHASES: dict[str, Phase] = {
    "entire_frame_compile": "tracing",
    "dynamo": "tracing",
    "create_aot_dispatcher_function": "autograd",
    "backend_compile": "lowering",
    "inductor_compile": "lowering",
    "_recursive_pre_grad_passes": "lowering",
    "_recursive_joint_graph_passes": "lowering",
    "PyCodeCache.load_by_key_path": "compiler",
    "async_compile.wait": "compiler",
    "compile_file": "compiler",
}
_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\((.*?)'''\)", re.MULTILINE | re.DOTALL)
_LOG_LEVEL = "KINETO_LOG_LEVEL"


@contextmanager
def timing_phases() -> Iterator[dict[Phase, float]]:
    """Gives the seconds that this thread's compiles spend in each phase, without the phases inside it.

    `compilation_time_metrics` has the same durations, but not which of them lies in which.
    """
    from torch._dynamo.utils import get_chromium_event_logger

    logger, thread = get_chromium_event_logger(), threading.get_ident()
    usual: Any = logger.log_event_end
    seconds: dict[Phase, float] = defaultdict(float)
    outermost: list[tuple[int, int]] = []

    def log_event_end(*args: Any, **keywords: Any) -> None:
        usual(*args, **keywords)
        if len(args) > 3 and args[0] in _PHASES and threading.get_ident() == thread:
            name, end_ns, _, start_ns = args[:4]
            own_ns = end_ns - start_ns
            while outermost and outermost[-1][0] >= start_ns:
                own_ns -= outermost.pop()[1]
            outermost.append((start_ns, end_ns - start_ns))
            seconds[_PHASES[name]] += max(0, own_ns) / 1e9

    with replaced(logger, "log_event_end", log_event_end):
        yield seconds


@contextmanager
def ranges_around_cpp_kernels() -> Iterator[None]:
    """Inductor's own `cpp.enable_kernel_profile` would compile other code than the code that was timed."""
    codecache = sys.modules.get("torch._inductor.codecache")
    with ExitStack() as patches:
        for module in list(codecache.PyCodeCache.modules) if codecache else ():
            file = Path(module.__file__)
            source = file.read_text(encoding="utf-8") if file.exists() else ""
            # With `cpp_wrapper`, one function holds all the kernels, and calls the library's unseen.
            for name, code in (dict(_CPP_KERNEL.findall(source)) | {"inductor_entry": source}).items():
                if callable(kernel := vars(module).get(name)):
                    has_product = any(sign in code for sign in ("micro_gemm", "mm_out(", "packed_linear"))
                    is_convolution = name == "inductor_entry" and "convolution" in code
                    label = f"generated::{'convolution' if is_convolution else 'product' if has_product else name}"
                    patches.enter_context(replaced(module, name, _in_range(label, kernel)))
        yield


def _in_range(label: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with torch._C._profiler._RecordFunctionFast(label):
            return kernel(*args)

    return run


@contextmanager
def unrecorded() -> Iterator[None]:
    """Inside a profiler, this thread's operators run as if there were none."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def is_profiling() -> bool:
    """In any thread. A second profiler would end the first one's trace."""
    return bool(torch.autograd.profiler._is_profiler_enabled)


@cache
def start_kineto_quietly() -> None:
    """It would print into the notebook at each start and stop, and once because this is not the main thread.

    It reads its log level once. No level covers the second message, which concerns only profiling by a daemon.
    """
    with ExitStack() as stack, tempfile.TemporaryFile() as printed:
        if _LOG_LEVEL not in os.environ:
            os.environ[_LOG_LEVEL] = "6"
            stack.callback(os.environ.pop, _LOG_LEVEL, None)
        usual = os.dup(2)
        stack.callback(os.close, usual)
        os.dup2(printed.fileno(), 2)
        try:
            # Torch 2.11 warns once about schedules, of which we use none.
            with (
                warnings.catch_warnings(action="ignore"),
                torch.profiler.profile(activities=[ProfilerActivity.CPU]),
            ):
                pass
        finally:
            os.dup2(usual, 2)
            printed.seek(0)
            os.write(2, b"".join(line for line in printed if b"External init callback" not in line))
