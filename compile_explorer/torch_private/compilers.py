"""Dynamo's registry of backends, and what Inductor offers only privately."""

import importlib.util
import operator
import os
import shutil
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import fx

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
UNSUPPORTED_GPU = "Triton does not support this GPU"


def registered(name: str) -> Callable[..., Any]:
    from torch._dynamo import lookup_backend

    return lookup_backend(name)


def inductor(mode: str | None, options: dict[str, Any] | None, dynamic: bool | None) -> Compiler:
    """Inductor as `torch.compile` sets it up. Raises `RuntimeError` for an unknown mode or option."""
    options = dict(options or {})
    is_aot = options.pop("use_aoti", False)
    wrapper = torch._TorchCompileAOTInductorWrapper if is_aot else torch._TorchCompileInductorWrapper
    return wrapper(mode, options, dynamic)


def inductor_modes() -> list[str]:
    from torch._inductor import list_mode_options

    return list(list_mode_options())


def inductor_options() -> list[str]:
    from torch._inductor import list_options

    return [*list_options(), "use_aoti"]


def uses_cuda_graphs(compiler: Any) -> bool:
    from torch._inductor import config

    return bool(compiler.config.get("triton.cudagraphs", config.triton.cudagraphs))


def without_cuda_graphs(compiler: Any) -> Compiler:
    compiler.config["triton.cudagraphs"] = False
    return compiler  # type: ignore[no-any-return]


def mark_static_address(tensor: torch.Tensor) -> None:
    torch._dynamo.mark_static_address(tensor)


def why_inductor_cannot_run(device_type: str) -> str | None:
    """What is missing from Inductor's toolchain for this kind of device."""
    if device_type == "mps":
        return None
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers are missing (the python3-dev package on Debian and Ubuntu)"
    if device_type in ("cuda", "xpu"):
        from torch.utils._triton import has_triton

        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed (pip install triton; on Windows, triton-windows)"
        # Triton builds a launcher for each kernel. Its Windows build brings a compiler along.
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if device_type == "cuda" and sys.platform != "win32" and not any(map(shutil.which, compilers)):
            return f"Triton needs a C compiler, and {' or '.join(compilers)} is not on PATH; install one, or set CC"
        return None if has_triton() else UNSUPPORTED_GPU
    from torch._inductor import config

    return _why_no_cpp_compiler(tuple(config.cpp.cxx))


@cache
def _why_no_cpp_compiler(candidates: tuple[str | None, ...]) -> str | None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        compiler = get_cpp_compiler()
    except RuntimeError as error:
        return f"no working C++ compiler was found ({str(error).splitlines()[0]}); install one, or set CXX"
    return None if shutil.which(compiler) else f"the C++ compiler {compiler} is not on PATH"


@contextmanager
def recording_generated_code(sources: list[str]) -> Iterator[None]:
    """Collects the code that Inductor writes, or reads from its cache."""
    from torch._inductor.graph import GraphLowering

    with patch.object(GraphLowering, "save_output_code", sources.append, create=True):
        yield


def materialize(graph: fx.GraphModule) -> None:
    """Generates a lazy graph module's Python code now, so that its `forward` is the real one."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    _LazyGraphModule.force_recompile(graph)


def without_lazy_graph_modules() -> AbstractContextManager[Any]:
    from torch.fx._lazy_graph_module import _use_lazy_graph_module

    return _use_lazy_graph_module(False)


def changes_its_inputs(graph: fx.GraphModule) -> bool:
    """Whether a graph that Dynamo has just traced writes to an input, a parameter or a buffer."""
    if any(not example.is_inference() and example._version for _, example in _tensor_inputs(graph)):
        return True
    for node in graph.graph.nodes:
        # Inference tensors count no writes, and these norms update their statistics without counting.
        name = getattr(node.target, "__name__", str(node.target))
        if name in ("batch_norm", "instance_norm") and (len(node.args) < 6 or node.args[5]):
            return True
        if node.op.startswith("call") and torch.is_inference_mode_enabled() and _may_write(node, name):
            return True
    return False


def _may_write(node: fx.Node, name: str) -> bool:
    if schema := getattr(node.target, "_schema", None):
        return bool(schema.is_mutable)
    is_augmented = name.startswith("i") and hasattr(operator, f"__{name[1:]}__")  # Such as `iadd`, for `+=`.
    is_asked = node.kwargs.get("inplace") or node.kwargs.get("out") is not None
    return bool(name == "setitem" or name.endswith("_") or is_augmented or is_asked)


def copy_dynamos_records(traced: fx.GraphModule, derived: fx.GraphModule) -> None:
    """By these a backend tells which inputs are weights."""
    derived.meta["dynamo_compile_id"] = traced.meta.get("dynamo_compile_id")
    derived._param_name_to_source = traced._param_name_to_source


def input_sources(graph: fx.GraphModule) -> list[str]:
    """Dynamo's expression for each input. One without, such as a traced random number, cannot be evaluated."""
    sources = (getattr(node, "_dynamo_source", None) for node in graph.graph.find_nodes(op="placeholder"))
    return [source.name if source else "L['an input without a source']" for source in sources]


def unchanged_parameters(graph: fx.GraphModule) -> set[int]:
    """The positions of the weights that a graph certainly only reads."""
    return {
        position
        for position, example in _tensor_inputs(graph)
        if isinstance(example, torch.nn.Parameter) and not example.is_inference() and not example._version
    }


def _tensor_inputs(graph: fx.GraphModule) -> Iterator[tuple[int, torch.Tensor]]:
    for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        if isinstance(example := node.meta.get("example_value"), torch.Tensor):
            yield position, example


def may_change_modes(graph: fx.GraphModule) -> bool:
    """Dynamo records autocast, inference mode, vmap and their like as calls of torch's private functions."""
    calls = (node.target for node in graph.graph.nodes if node.op == "call_function")
    return any(getattr(target, "__name__", "_").startswith("_") for target in calls)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def make_tracing_safe_for_threads() -> None:
    """With a CUDA build and no card, torch 2.11 crashes once the first thread that traced has ended.

    That thread owns a placeholder for the device which all others use, so the main thread has to make it.
    """
    ensure = getattr(torch._C, "_ensureCUDADeviceGuardSet", None)
    if ensure and threading.current_thread() is threading.main_thread() and not torch.cuda.is_available():
        ensure()
