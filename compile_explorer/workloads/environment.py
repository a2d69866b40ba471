"""The machine and settings that a result was measured under."""

import os
import platform
from collections import Counter
from dataclasses import dataclass, field
from importlib.metadata import version

import torch
from torch import nn

from compile_explorer.workloads.cards import card_names, devices_of
from compile_explorer.workloads.changed_settings import Value, changed_settings

DEFAULT = "torch's default"


@dataclass(frozen=True)
class Environment:
    device: str
    card: str
    """The names of the model's accelerators, or the processor's architecture."""
    dtype: str
    """Of most of the weights."""
    autocast: str | None
    tf32: bool | None
    """Whether float32 matrix products use TF32; None off CUDA."""
    threads: int
    cores: int
    system: str
    python: str
    torch: str
    transformers: str
    in_process: bool
    settings: dict[str, Value] | None = field(default=None, hash=False)
    """Each global setting that differs from torch's default. None means unknown, as in an earlier release's file."""


def describe_environment(
    model: nn.Module, device: torch.device, autocast: torch.dtype | None, in_process: bool
) -> Environment:
    return Environment(
        device=str(device),
        card=card_names(devices_of(model, device)) or platform.processor() or platform.machine(),
        dtype=_name(main_dtype(model)),
        autocast=_name(autocast) if autocast else None,
        # The older `allow_tf32` raises once this newer setting has been used; this one reflects both.
        tf32=torch.backends.cuda.matmul.fp32_precision == "tf32" if device.type == "cuda" else None,
        threads=torch.get_num_threads(),
        cores=os.cpu_count() or 1,
        system=platform.platform(terse=True),
        python=platform.python_version(),
        torch=str(torch.__version__),
        transformers=version("transformers"),
        in_process=in_process,
        settings=changed_settings(),
    )


def differences(one: Environment, other: Environment) -> dict[str, tuple[Value, Value]]:
    """The two values of each field and setting in which they differ. Unknown settings differ from none."""
    pairs = {name: (value, vars(other)[name]) for name, value in vars(one).items() if name != "settings"}
    if one.settings is not None and other.settings is not None:
        for name in sorted(one.settings | other.settings):
            pairs[name] = one.settings.get(name, DEFAULT), other.settings.get(name, DEFAULT)
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def settings_in_words(environment: Environment) -> list[str]:
    """Empty where all are torch's defaults."""
    if environment.settings is None:
        return ["not recorded"]
    return [f"{name} = {value}" for name, value in environment.settings.items()]


def main_dtype(model: nn.Module) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
            sizes[parameter.dtype] += parameter.numel()
    return sizes.most_common(1)[0][0] if sizes else torch.get_default_dtype()


def lacks_bf16(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_bf16_supported(including_emulation=False)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
