"""Hugging Face models given by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn

from compile_explorer.errors import ModelError
from compile_explorer.workloads.libraries import missing_library


def load_skeleton(name: str) -> nn.Module:
    """The model's structure on the meta device. Only its config is downloaded."""
    with _explained(name), torch.device("meta"):
        config, model_class = _config_and_class(name)
        return cast(nn.Module, model_class(config).eval())


def load_pretrained(name: str, dtype: torch.dtype | None, device: torch.device) -> nn.Module:
    # Most checkpoints are 16-bit, which most processors only emulate.
    default = torch.float32 if device.type == "cpu" else "auto"
    with _explained(name):
        _, model_class = _config_and_class(name)
        model = model_class.from_pretrained(name, dtype=dtype or default)
    return cast(nn.Module, model.to(device).eval())


def _config_and_class(name: str) -> tuple[Any, Any]:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    declared = getattr(transformers, (config.architectures or [""])[0], None)
    if isinstance(declared, type) and issubclass(declared, transformers.PreTrainedModel):
        return config, declared
    base = transformers.MODEL_MAPPING[type(config)]
    return config, base[0] if isinstance(base, tuple) else base


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if advice := missing_library(error):
            raise ModelError(f"Cannot load the model {name!r}: {advice}") from error
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ModelError(
            f"Cannot load the model {name!r}: {cause}\nCheck the name, the connection and, for a gated model, "
            "your login. Or load it yourself and pass the model object."
        ) from error
