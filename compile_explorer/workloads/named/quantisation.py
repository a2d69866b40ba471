"""A config's quantisation, which transformers and diffusers apply only as they load the weights."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn


def missing_quantisation(model: nn.Module) -> str:
    """The methods that configs in the model ask for, and that no quantizer has applied; empty if there are none."""
    return ", ".join(dict.fromkeys(_methods(model)))


def _methods(model: nn.Module) -> Iterator[str]:
    stack = [model]
    while stack:
        if getattr(module := stack.pop(), "hf_quantizer", None) is not None:
            continue
        stack.extend(module.children())
        if asked := _entry(getattr(module, "config", None), "quantization_config"):
            # Older configs of bitsandbytes name no method.
            is_bitsandbytes = _entry(asked, "load_in_4bit") or _entry(asked, "load_in_8bit")
            method = _entry(asked, "quant_method") or ("bitsandbytes" if is_bitsandbytes else "quantised")
            yield str(getattr(method, "value", method))


def _entry(config: object, name: str) -> Any:
    return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
