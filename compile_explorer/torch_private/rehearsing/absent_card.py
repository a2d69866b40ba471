"""Answering, in the driver's place, what torch asks about a card. Nothing can be allocated or launched on it."""

import ctypes
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import device_interface
from torch._dynamo.utils import common_constant_types
from torch._inductor import utils as inductor_utils
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses import fake_tensor
from torch.fx.experimental import proxy_tensor
from torch.utils import _triton

from compile_explorer.torch_private.required import require_names

_MOST_METHODS = 128
"""Torch's CUDA hooks have about half as many."""


class _H100:
    name = gcnArchName = "NVIDIA H100 80GB HBM3"
    major, minor = 9, 0
    multi_processor_count, regs_per_multiprocessor, warp_size = 132, 65536, 32
    max_threads_per_multi_processor, max_threads_per_block = 2048, 1024
    total_memory, L2_cache_size = 80 * 2**30, 50 * 2**20
    shared_memory_per_block, shared_memory_per_block_optin = 48 * 2**10, 227 * 2**10
    shared_memory_per_multiprocessor = 228 * 2**10
    clock_rate, memory_clock_rate, memory_bus_width = 1_980_000, 2_619_000, 5120
    is_integrated = is_multi_gpu_board = 0


def check() -> None:
    if not torch.cuda.is_available():
        _cuda_hooks()
    require_names(
        [
            "torch._C:_ensureCUDADeviceGuardSet",
            "torch._C:_cuda_getDeviceCount",
            "torch.fx.experimental.proxy_tensor:CONSTANT_NUMEL_LIMIT",
            "torch._subclasses.fake_tensor:init_gpu_context",
            "torch._dynamo.device_interface:caching_worker_device_properties",
            "torch.utils._triton:has_triton.cache_clear",
        ]
    )


@contextmanager
def some_card(index: int) -> Iterator[str]:
    """The machine's own, or else an H100 for the whole process. Gives its name."""
    if torch.cuda.is_available():
        yield torch.cuda.get_device_name(index)
        return
    with ExitStack() as stack:
        stack.callback(_forget_answers)
        common_constant_types.add(_H100)  # As a real card's properties are, to Dynamo.
        for answer in _answers(index):
            stack.enter_context(answer)
        _forget_answers()
        yield _H100.name


def _answers(index: int) -> Iterator[AbstractContextManager[Any]]:
    """Below torch's public functions, which Dynamo knows by their identity."""
    properties = _H100()
    of_the_driver = {
        "_cuda_getDeviceCount": index + 1,
        "_cuda_getDevice": index,
        "_cuda_synchronize": None,
        "_cuda_setDevice": None,
        "_accelerator_getDeviceIndex": index,
        "_accelerator_synchronizeDevice": None,
    }
    for name, value in of_the_driver.items():
        yield patch.object(torch._C, name, _always(value))
    of_torch_cuda = {
        "_lazy_init": _always(None),
        "_get_device_properties": _always(properties),
        "_exchange_device": _always(index),
        "_maybe_exchange_device": _always(index),
        "_cached_device_count": index + 1,
        "default_generators": (torch.Generator(),) * (index + 1),
    }
    for name, value in of_torch_cuda.items():
        yield patch.object(torch.cuda, name, value, create=True)
    yield patch.object(torch.cuda.random, "_lazy_init", _always(None))
    yield patch.object(torch.cuda.random, "_lazy_call", _always(None))
    yield patch.object(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", _always(False))
    yield patch.object(fake_tensor, "init_gpu_context", _always(None))
    yield patch.object(fake_tensor.FakeTensorMode, "avoid_device_init", True)
    yield patch.dict(device_interface.caching_worker_device_properties, cuda=[properties] * (index + 1))
    yield patch.object(_triton, "triton_hash_with_backend", _always("REHEARSAL"))
    # Tracing would really compute on a constant that is moved to the card.
    yield patch.object(proxy_tensor, "CONSTANT_NUMEL_LIMIT", -1)
    yield _having_a_context()


@contextmanager
def _having_a_context() -> Iterator[None]:
    """Autograd's engine asks torch's CUDA hooks, in C++, so they get a table of methods with one other answer.

    This can go when a backward on fake tensors no longer asks the driver.
    """
    hooks, slot = _cuda_hooks()
    usual, answer = hooks.value, ctypes.CFUNCTYPE(ctypes.c_bool)(_always(True))
    # Two entries that describe the class come before its methods.
    size = ctypes.sizeof(ctypes.c_void_p)
    table = (ctypes.c_void_p * (2 + _MOST_METHODS))()
    ctypes.memmove(table, (usual or 0) - 2 * size, ctypes.sizeof(table))
    table[2 + slot] = ctypes.cast(answer, ctypes.c_void_p)
    hooks.value = ctypes.addressof(table) + 2 * size
    try:
        yield
    finally:
        hooks.value = usual


def _cuda_hooks() -> tuple[ctypes.c_void_p, int]:
    """Their pointer to their methods, and the place of `hasPrimaryContext`, from this torch's own header."""
    home = Path(torch.__file__).parent
    header = (home / "include/ATen/detail/AcceleratorHooksInterface.h").read_text(encoding="utf-8")
    methods = re.findall(r"^ *virtual [^(]*?(~?\w+)\(", header, re.MULTILINE)
    if methods[0] != "~AcceleratorHooksInterface":
        raise LookupError("torch's accelerator hooks are laid out in another way")
    get_hooks = ctypes.CDLL(str(home / "lib/libtorch_cpu.so"))["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.c_void_p
    # A destructor takes two places.
    return ctypes.c_void_p.from_address(get_hooks()), methods.index("hasPrimaryContext") + 1


def _always(value: Any) -> Any:
    return lambda *_, **__: value


def _forget_answers() -> None:
    """Torch and transformers ask only once whether there is a card."""
    DeviceProperties.create.cache_clear()
    for module in (_triton, inductor_utils, sys.modules.get("transformers.utils.import_utils")):
        for name, value in vars(module).items() if module else ():
            is_about_cards = any(word in name for word in ("triton", "cuda", "gpu", "tf32", "flash"))
            if is_about_cards and hasattr(value, "cache_clear"):
                value.cache_clear()
