"""Which backends exist, whether they work here, and which one `"auto"` stands for."""

import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from compile_explorer.errors import BackendError, did_you_mean
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime import nvtx_ranges, onnx_runtime, thunder
from compile_explorer.torch_private import compilers
from compile_explorer.torch_private.dynamo import region_settings

Device = torch.device | str
STOCK_BACKENDS = ("auto", "inductor", "thunder", "onnxruntime", "aot_eager", "eager", "cudagraphs")
GUARD_FILTER = "guard_filter_fn"
"""The one option that `torch.compile` gives to Dynamo, and not to the backend."""
IN_PLACE_OF = "in_place_of"
"""The option under which `ce.check` keeps the settings that it only traces for."""


@dataclass(frozen=True)
class BackendInfo:
    available: bool
    reason: str = ""
    """Why it is unavailable, and what to install. For `"auto"`, what it stands for."""


def backends(device: Device | None = None) -> dict[str, BackendInfo]:
    """Every backend by name, as it stands on `device`; by default the accelerator, if there is one."""
    device = device or default_device()
    chosen, notes = choose_backend(Settings(), device)
    found = {"auto": BackendInfo(True, " ".join(notes) or f"Stands for {chosen}.")}
    for name in _names():
        if not name.endswith("_TESTING_ONLY"):  # Torch's own tests use these to fail on purpose.
            problem = _why_unavailable(name, device)
            found[name] = BackendInfo(problem is None, problem or "")
    return found


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def choose_backend(settings: Settings, device: Device) -> tuple[str, tuple[str, ...]]:
    """The name of the backend that these settings get, and notes on what it does differently."""
    notes = []
    if settings.backend != "auto":
        name = settings.backend_name
    elif problem := _why_unavailable("inductor", device):
        name = "aot_eager"
        notes.append(f"'auto' is aot_eager here, which traces but generates no kernels. {problem}")
    else:
        name = "inductor"
    taken = taken_keywords(settings, name)
    notes += [
        f"{name} takes no {key}; {key}={value!r} is not used."
        for key, value in _keywords(settings).items()
        if key not in taken
    ]
    if settings.freeze_weights and not copies_weights(settings, name):
        notes.append(f"freeze_weights=True is a setting of Inductor's, and is not used by {name}.")
    device_type = torch.device(device).type
    if device_type != "cuda" and uses_cuda_graphs(settings, name):
        notes.append(f"CUDA graphs need a CUDA device, so none is used on {device_type}.")
    if settings.backend == "thunder" and settings.nvtx and (problem := thunder.why_no_nvtx_transform()):
        notes.append(problem)
    return name, tuple(notes)


def check_settings(settings: Settings, device: Device | None) -> None:
    """Raises `BackendError` unless the backend, its mode and its options exist and, given a `device`, work on it."""
    guard_filter = (settings.options or {}).get(GUARD_FILTER)
    if guard_filter is not None and not callable(guard_filter):
        raise BackendError(f"The option {GUARD_FILTER} takes a function, but got {guard_filter!r:.80}.")
    for setting in settings.dynamo or ():
        if not region_settings.exists(setting):
            raise BackendError(
                f"Dynamo has no setting {setting!r} in torch {torch.__version__}. Leave it out of dynamo=."
            )
    if settings.nvtx and device is not None:
        nvtx_ranges.load()
    name = settings.backend
    if not isinstance(name, str):
        return
    if name != "auto" and name not in (known := _names()):
        raise BackendError(
            f"There is no backend {name!r}. {did_you_mean(name, known)} ce.backends() lists all."
        )
    if device is not None and (problem := _why_unavailable(name, device)):
        raise BackendError(f"The backend {name!r} is unavailable. {problem}")
    if name in ("auto", "inductor"):
        _inductor(settings)


def compiler_for(settings: Settings, name: str) -> compilers.Compiler:
    """The function that turns an FX graph into a callable, for a name that `choose_backend` gave."""
    if settings.backend == onnx_runtime.NAME:
        return onnx_runtime.compile_graph if name == onnx_runtime.NAME else compilers.registered(name)
    if isinstance(settings.backend, str) and name == "inductor":
        return _inductor(settings)
    if settings.backend == "thunder":
        return partial(thunder.compile_graph, options=_options(settings), nvtx=settings.nvtx)
    return partial(_function(settings, name), **taken_keywords(settings, name))


def compiler_without_cuda_graphs(settings: Settings, name: str) -> compilers.Compiler:
    """For settings that use them, where the caller records a larger whole."""
    if name == "cudagraphs":
        return compilers.registered("aot_eager")
    return compilers.without_cuda_graphs(_inductor(settings))


def as_planned(settings: Settings) -> Settings:
    """What would keep a plan from linking also does so in `ce.check`."""
    return (settings.options or {}).get(IN_PLACE_OF, settings)  # type: ignore[no-any-return]


def copies_weights(settings: Settings, name: str) -> bool:
    is_frozen = name == "inductor" and settings.freeze_weights
    return isinstance(settings.backend, str) and (is_frozen or name == onnx_runtime.NAME)


def uses_cuda_graphs(settings: Settings, name: str) -> bool:
    if not isinstance(settings.backend, str):
        return False
    return name == "cudagraphs" or (name == "inductor" and compilers.uses_cuda_graphs(_inductor(settings)))


def _names() -> list[str]:
    first = ["inductor", "thunder", onnx_runtime.NAME, "aot_eager", "eager"]
    return list(dict.fromkeys([*first, *torch.compiler.list_backends(), *torch.compiler.list_backends(())]))


def _why_unavailable(name: str, device: Device) -> str | None:
    device_type = torch.device(device).type
    if name == "thunder":
        return thunder.why_unavailable()
    if name == onnx_runtime.NAME:
        return onnx_runtime.why_unavailable(device_type)
    if name == "inductor" and (problem := compilers.why_inductor_cannot_run(device_type)):
        return f"Inductor cannot run on {device_type}: {problem}."
    if name == "cudagraphs" and not torch.cuda.is_available():
        return "It needs a CUDA device."
    package = {"tvm": "tvm", "openxla": "torch_xla", "openxla_eval": "torch_xla"}.get(name)
    if package and importlib.util.find_spec(package) is None:
        return f"It needs the {package} package, which is not installed."
    return None


def _inductor(settings: Settings) -> compilers.Compiler:
    if settings.mode and settings.mode not in (modes := compilers.inductor_modes()):
        raise BackendError(f"Inductor has no mode {settings.mode!r}. Its modes are {', '.join(modes)}.")
    for option in _options(settings):
        if option.replace("-", "_") not in (known := compilers.inductor_options()):
            raise BackendError(f"Inductor has no option {option!r}. {did_you_mean(option, known)}")
    try:
        return compilers.inductor(settings.mode, _options(settings), settings.torch_dynamic)
    except RuntimeError as error:
        raise BackendError(f"Inductor rejects these options: {error}.") from error


def _function(settings: Settings, name: str) -> Callable[..., Any]:
    return compilers.registered(name) if isinstance(settings.backend, str) else settings.backend


def _options(settings: Settings) -> dict[str, Any]:
    given = (settings.options or {}).items()
    return {name: value for name, value in given if name not in (GUARD_FILTER, IN_PLACE_OF)}


def _keywords(settings: Settings) -> dict[str, Any]:
    mode = None if settings.mode == "default" else settings.mode
    return {key: value for key, value in (("mode", mode), ("options", _options(settings))) if value}


def taken_keywords(settings: Settings, name: str) -> dict[str, Any]:
    """Those of mode and options that the backend has a use for."""
    keywords = _keywords(settings)
    if not keywords or name == "inductor":
        return keywords
    if settings.backend == onnx_runtime.NAME:
        return {}
    if settings.backend == "thunder":
        return {key: value for key, value in keywords.items() if key == "options"}
    function = _function(settings, name)
    parameters = inspect.signature(function).parameters
    # Torch's own debugging backends accept any keyword, and ignore it.
    takes_any = not getattr(function, "__module__", "").startswith("torch.") and any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    return {key: value for key, value in keywords.items() if takes_any or key in parameters}
