"""What works on this machine, and the remedy for what does not."""

import platform
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch

from compile_explorer.errors import ExplorerError
from compile_explorer.runtime import onnx_runtime, thunder
from compile_explorer.runtime.backends import backends
from compile_explorer.torch_private import compilers, support
from compile_explorer.torch_private.required import one_line
from compile_explorer.workloads.environment import lacks_bf16

_COMPILER_REMEDIES = {
    "debian": "sudo apt install g++ python3-dev",
    "fedora": "sudo dnf install gcc-c++ python3-devel",
    "suse": "sudo zypper install gcc-c++ python3-devel",
    "arch": "sudo pacman -S gcc",
    "alpine": "apk add g++ python3-dev",
    "linux": "Install g++ and Python's C headers with your package manager, or set CXX to a compiler.",
    "darwin": "xcode-select --install",
    "win32": 'Install Visual Studio Build Tools with "Desktop development with C++", and start Python from its '
    "x64 Native Tools Command Prompt.",
}
_KNOWN_TORCH = f"Install torch {support.TESTED_TORCH}, or a newer compile_explorer."
_WIDGET_EXTENSIONS = {"anywidget": "anywidget", "@jupyter-widgets/jupyterlab-manager": "jupyterlab_widgets"}


State = Literal["ok", "absent", "problem"]
"""`"absent"` is something optional that this machine does not have."""
_Found = tuple[State, str] | tuple[State, str, str]
"""A `Check` without its name."""


@dataclass(frozen=True)
class Check:
    name: str
    state: State
    detail: str
    remedy: str = ""


def run_checks(system: str | None = None) -> list[Check]:
    system = system or this_system()
    versions = (
        f"Python {platform.python_version()}, torch {torch.__version__}, {platform.platform(terse=True)}"
    )
    checks: dict[str, Callable[[], _Found]] = {
        "Versions": lambda: ("ok", versions),
        "Frame hook": _frame_hook,
        **{name: partial(_optimisation, name) for name in support.OPTIMISATIONS},
        "C++ compiler": partial(_compiler, system),
        "CUDA": partial(_cuda, system),
        "Triton": partial(_triton, system),
        "Thunder": _thunder,
        "ONNX Runtime": _onnx_runtime,
        "Widget front end": _widget,
    }
    return [Check(name, *_attempt(check)) for name, check in checks.items()]


def this_system() -> str:
    """`sys.platform`, or on Linux the family of the distribution."""
    with suppress(OSError):
        release = platform.freedesktop_os_release() if sys.platform == "linux" else {}
        for name in f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split():
            if name in _COMPILER_REMEDIES:
                return name
    return sys.platform


def _attempt(check: Callable[[], _Found]) -> _Found:
    """The doctor is needed most where something is broken."""
    try:
        return check()
    except ExplorerError as error:
        return "problem", str(error)
    except Exception as error:  # noqa: BLE001 - it is the finding
        return "problem", f"The check itself failed with {one_line(error)}", _KNOWN_TORCH


def _frame_hook() -> _Found:
    if problem := support.why_no_frame_hook():
        return "problem", problem, _KNOWN_TORCH
    return "ok", "Plans can run on this torch."


def _optimisation(name: str) -> _Found:
    switched_off = support.switched_off()
    if why := support.why_off(name, switched_off):
        remedy = f"Take it out of {support.DISABLE_VARIABLE}." if name in switched_off else _KNOWN_TORCH
        return "absent", support.stepped_aside(name, why), remedy
    return "ok", "This optimisation is on."


def _compiler(system: str) -> _Found:
    inductor = backends("cpu")["inductor"]
    if inductor.available:
        return "ok", "Inductor finds a compiler and Python's headers."
    remedy = _COMPILER_REMEDIES.get(system, _COMPILER_REMEDIES["linux"])
    return "problem", inductor.reason, remedy


def _cuda(system: str) -> _Found:
    if torch.cuda.is_available():
        cards = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
        bf16 = " It only emulates bfloat16." * lacks_bf16(torch.device("cuda", 0))
        return "ok", f"{cards}, CUDA {torch.version.cuda}.{bf16}"
    if system == "darwin":
        return "absent", "macOS has no CUDA. Trials run on MPS or the CPU."
    if not shutil.which("nvidia-smi"):
        remedy = "If this machine has an NVIDIA card, install its driver."
        return "absent", "No NVIDIA driver was found.", remedy
    if torch.version.cuda is None:
        remedy = "Install a CUDA build of torch, as pytorch.org/get-started/locally shows."
        return "problem", "There is an NVIDIA driver, but this torch is a CPU build.", remedy
    remedy = (
        f"Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}."
    )
    return "problem", "There is an NVIDIA driver, but torch sees no card.", remedy


def _triton(system: str) -> _Found:
    device = torch.accelerator.current_accelerator(check_available=True)
    is_installed = find_spec("triton") is not None
    if device is None or device.type not in ("cuda", "xpu"):
        installed = "Installed, but" if is_installed else "Not installed, and"
        return "absent", f"{installed} needed only with a GPU."
    inductor = backends(device)["inductor"]
    if inductor.available:
        return "ok", f"Inductor can generate kernels for {device.type}."
    install = "pip install triton-windows" if system == "win32" else "pip install triton"
    remedy = 'On a card that Triton does not support, use backend="cudagraphs".'
    if compilers.why_inductor_cannot_run(device.type) != compilers.UNSUPPORTED_GPU:
        remedy = _COMPILER_REMEDIES.get(system, _COMPILER_REMEDIES["linux"])
    return "problem", inductor.reason, remedy if is_installed else install


def _thunder() -> _Found:
    try:
        thunder.load()
    except ImportError as error:
        if find_spec("thunder"):
            return "problem", str(error), thunder.INSTALL_LINE
        return "absent", "It is not installed.", thunder.INSTALL_LINE
    return "ok", f"lightning-thunder {_version('lightning-thunder')} imports."


def _onnx_runtime() -> _Found:
    if onnx_runtime.why_unavailable("cpu"):
        return "absent", "It is not installed, or its exporter is not.", onnx_runtime.INSTALL_LINE
    version = onnx_runtime.load().__version__
    if problem := support.why_unusable("weights.onnx_export"):
        return (
            "problem",
            f"Graphs cannot be exported to it: {problem}.",
            f"{onnx_runtime.INSTALL_LINE} --upgrade",
        )
    return "ok", f"onnxruntime {version} imports, with its telemetry off."


def _widget() -> _Found:
    for package in ("ipywidgets", "anywidget"):
        try:
            import_module(package)
        except ImportError as error:
            return "problem", f"{package} cannot be imported: {error}", f"pip install --upgrade {package}"
    versions = f"ipywidgets {_version('ipywidgets')}, anywidget {_version('anywidget')}"
    if find_spec("jupyterlab") is None:
        detail = f"{versions}. JupyterLab is not in this environment; VS Code and Colab need none."
        return "absent", detail, "pip install jupyterlab"
    from jupyter_core.paths import jupyter_path

    for extension, package in _WIDGET_EXTENSIONS.items():
        if not any(
            Path(folder, extension, "package.json").exists() for folder in jupyter_path("labextensions")
        ):
            remedy = f"Run pip install --force-reinstall --no-deps {package}, and restart JupyterLab."
            return "problem", f"JupyterLab lacks the extension {extension}.", remedy
    return "ok", f"{versions}, JupyterLab {_version('jupyterlab')} with their extensions"


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "of unknown version"
