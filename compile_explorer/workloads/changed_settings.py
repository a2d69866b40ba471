"""The global settings that differ from torch's defaults, in a form that is safe to save and to share."""

import json
import math
import os
import re
from contextlib import suppress
from operator import attrgetter
from typing import Annotated, Any

import pydantic
import torch

from compile_explorer.formats.validation import unquoted_boolean
from compile_explorer.torch_private.measuring.config_defaults import non_default_compiler_configs
from compile_explorer.torch_private.support import DISABLE_VARIABLE

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?")


def _unquoted(value: Any) -> Any:
    """So that 8 and "8" are one value, whether a variable or a file has quoted it."""
    is_number = isinstance(value, str) and _NUMBER.fullmatch(value)
    return json.loads(value) if is_number else unquoted_boolean(value)


Value = Annotated[bool | int | float | str | None, pydantic.BeforeValidator(_unquoted)]

_FULL_PRECISION = ("none", "ieee")
BACKEND_FLAGS: dict[str, tuple[Value, ...]] = {
    "cuda.matmul.fp32_precision": _FULL_PRECISION,
    "cuda.matmul.allow_bf16_reduced_precision_reduction": (True,),
    "cuda.matmul.allow_fp16_reduced_precision_reduction": (True,),
    "cuda.matmul.allow_fp16_accumulation": (False,),
    "cudnn.conv.fp32_precision": ("tf32",),
    "cudnn.rnn.fp32_precision": ("tf32",),
    "cudnn.benchmark": (False,),
    "cudnn.deterministic": (False,),
    "cudnn.enabled": (True,),
    "mkldnn.enabled": (True,),
    "mkldnn.deterministic": (False,),
    "mkldnn.matmul.fp32_precision": _FULL_PRECISION,
    "mkldnn.conv.fp32_precision": _FULL_PRECISION,
    "mkldnn.rnn.fp32_precision": _FULL_PRECISION,
}
"""Those of `torch.backends`, each with the values that mean its default."""
ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")

_VARIABLES = (
    *("TORCHDYNAMO_DISABLE", "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUDA_LAUNCH_BLOCKING"),
    *("CUBLAS_WORKSPACE_CONFIG", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", DISABLE_VARIABLE),
)
"""They act without a config module."""
_PLACE = re.compile(r"[._](dir|dir_root|path|file|file_name|folder)$")
_PRIVATE = re.compile(r"[._](id|key|tag|url|token|secret|password)(_|$)")
HIDDEN = "<not recorded>"


def changed_settings() -> dict[str, Value]:
    """By the name under which each is read in Python, or by that of its environment variable."""
    found = non_default_compiler_configs() | _changed_flags()
    found |= {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    return {name: _recorded(name, value) for name, value in sorted(found.items()) if not _PLACE.search(name)}


def matmul_precision() -> str:
    # torch has two ways to ask for TF32, and reading the older raises once the newer has been used.
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    return "highest"


def _changed_flags() -> dict[str, Any]:
    flags = {
        f"backends.{name}": (attrgetter(name)(torch.backends), same) for name, same in BACKEND_FLAGS.items()
    }
    getters: dict[str, Any] = {
        **{f"backends.cuda.{kernel}_sdp_enabled": True for kernel in ATTENTION_KERNELS},
        "backends.mha.get_fastpath_enabled": True,
        "are_deterministic_algorithms_enabled": False,
        "is_deterministic_algorithms_warn_only_enabled": False,
        "is_anomaly_enabled": False,
        "get_default_dtype": torch.float32,
    }
    flags |= {f"{name}()": (attrgetter(name)(torch)(), (default,)) for name, default in getters.items()}
    flags["get_float32_matmul_precision()"] = matmul_precision(), ("highest",)
    return {f"torch.{name}": value for name, (value, same) in flags.items() if value not in same}


def _recorded(name: str, value: Any) -> Value:
    if isinstance(value, bool | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if name.endswith("cxx"):  # Which compiler it is matters, and where it lies does not.
        commands = value if isinstance(value, list | tuple) else [value]
        return ", ".join(re.split(r"[/\\]", str(command))[-1] for command in commands if command)
    return HIDDEN if _PRIVATE.search(name) else _unquoted(_text(value))


def _text(value: Any) -> str:
    """The same in every process, so without addresses and in a fixed order."""
    if isinstance(value, str):
        return HIDDEN if "/" in value or "\\" in value else value
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{_text(key)}: {_text(item)}" for key, item in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_text, value))) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, bool | int | float | torch.dtype | None):
        return str(value)
    return str(getattr(value, "__qualname__", type(value).__qualname__))
