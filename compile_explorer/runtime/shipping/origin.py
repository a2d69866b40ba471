"""What compiled code was built for, and so what has to be the same where it runs."""

import ast
import platform
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version

import torch

from compile_explorer.plans.plan import Plan, with_each_settings
from compile_explorer.plans.settings import Settings
from compile_explorer.torch_private.measuring.toolchain_files import instruction_sets, processor_name


def origin_of(plan: Plan, devices: Iterable[torch.device]) -> dict[str, str]:
    kinds = sorted({_described(device) for device in devices})
    found = {
        "torch": f"{torch.__version__} ({torch.version.git_version[:10]})",
        "Python": "{} {}.{}".format(platform.python_implementation(), *sys.version_info),
        "system": f"{platform.system()} {platform.machine()}",
        "device": ", ".join(kinds),
        "plan": " ".join(repr(_as_compiled(plan)).split()),
    }
    # C++ kernels are built for the very processor. One that it lacks an instruction for would end the process.
    return found | {"processor": processor_name(), "instruction sets": " ".join(instruction_sets())}


def difference(then: Mapping[str, str], now: Mapping[str, str], has_cpp_kernels: bool) -> str | None:
    for name, value in now.items():
        if name == "plan" and _in_order(then.get(name, "")) == _in_order(value):
            continue
        matters = has_cpp_kernels or now["device"] == "cpu" or name not in ("processor", "instruction sets")
        if matters and then.get(name) != value:
            if name == "instruction sets":
                odd = set(value.split()) ^ set(then.get(name, "").split())
                return f"it was saved for another processor, which differs in {', '.join(sorted(odd)):.200}"
            return f"it was saved for another {name}, {then.get(name)!s:.300}, and here is {value:.300}"
    return None


def _as_compiled(plan: Plan) -> Plan:
    """Without the settings that change no graph, which a service may well choose differently."""
    unset = {name: Settings.model_fields[name].default for name in ("recompile_limit", "on_error", "nvtx")}
    return with_each_settings(replace(plan, function_settings=None), lambda s: s.model_copy(update=unset))


def _in_order(plan: str) -> str:
    """With the keys of its options sorted, since a tool may have sorted those of the plan's file."""
    try:
        tree = ast.parse(plan)
    except (SyntaxError, ValueError):  # Not every callable prints as Python.
        return plan
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            pairs = sorted(
                zip(node.keys, node.values, strict=True), key=lambda pair: ast.dump(pair[0] or node)
            )
            node.keys, node.values = [key for key, _ in pairs], [value for _, value in pairs]
    return ast.dump(tree)


def _described(device: torch.device) -> str:
    if device.type not in ("cuda", "xpu"):
        return device.type
    try:
        triton = version("triton")
    except PackageNotFoundError:
        triton = "unknown"
    return f"{torch.get_device_module(device).get_device_name(device)} (Triton {triton})"
