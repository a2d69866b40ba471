"""Hugging Face models and pipelines given by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch

from compile_explorer.errors import ModelError
from compile_explorer.structure.pipelines import Model
from compile_explorer.workloads.named.libraries import missing_library
from compile_explorer.workloads.named.pipeline_folders import (
    load_pipeline,
    pipeline_index,
    pipeline_skeleton,
    weightless_pipeline,
)
from compile_explorer.workloads.named.shallow import cut_to
from compile_explorer.workloads.randomness import seed_step


def load_skeleton(name: str, layers: int | None = None) -> Model:
    """The model's structure on the meta device. Only its config is downloaded."""
    with _explained(name), torch.device("meta"):
        if isinstance(found := _model_or_pipeline(name, layers), dict):
            return pipeline_skeleton(name, found)
        config, model_class = found
        return model_class(config).eval()


def load_without_weights(
    name: str, dtype: torch.dtype | None, device: torch.device, layers: int | None, *, random: bool
) -> Model:
    """In the dtype that `load_pretrained` gives: with seeded random weights, or else on the meta device."""
    with _explained(name):
        if isinstance(found := _model_or_pipeline(name, layers), dict):
            return weightless_pipeline(name, found, dtype or torch.float32)
        config, model_class = found
        default = torch.float32 if device.type == "cpu" else config.dtype or torch.float32
        seed_step(0, device)
        with torch.device(device if random else "meta"):
            return model_class._from_config(config, dtype=dtype or default).eval()


def load_pretrained(name: str, dtype: torch.dtype | None, device: torch.device) -> Model:
    # Most checkpoints are 16-bit, which most processors only emulate.
    default = torch.float32 if device.type == "cpu" else "auto"
    with _explained(name):
        if isinstance(found := _model_or_pipeline(name), dict):
            # diffusers does not tell a checkpoint's dtype, and loads float32 unless it is given another.
            return load_pipeline(name, found, dtype or torch.float32, device)
        model = found[1].from_pretrained(name, dtype=dtype or default)
    return model.to(device).eval()


def _model_or_pipeline(name: str, layers: int | None = None) -> tuple[Any, Any] | dict[str, Any]:
    """A model's config and class, or a pipeline's index."""
    if not Path(name).is_dir() or (index := pipeline_index(name)) is None:
        try:
            return _config_and_class(name, layers)
        except (ValueError, OSError) as error:  # The name has no model's config, or the hub gave no answer.
            if (index := pipeline_index(name, only_if_cached=isinstance(error, OSError))) is None:
                raise
    if layers:
        raise ModelError(f"layers= cuts a transformers model, and {name!r} is a pipeline. Leave it out.")
    return index


def _config_and_class(name: str, layers: int | None = None) -> tuple[Any, Any]:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if layers:
        cut_to(layers, config)
    declared = getattr(transformers, (config.architectures or [""])[0], None)
    if isinstance(declared, type) and issubclass(declared, transformers.PreTrainedModel):
        return config, declared
    base = transformers.MODEL_MAPPING[type(config)]
    return config, base[0] if isinstance(base, tuple) else base


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        if advice := missing_library(error):
            raise ModelError(f"Cannot load the model {name!r}: {advice}") from error
        if trouble := _hubs_trouble(error) or _hubs_trouble(_hidden_cause(name, error)):
            raise ModelError(f"Cannot load the model {name!r}: {trouble}") from error
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ModelError(
            f"Cannot load the model {name!r}: {cause}\nCheck the name, the connection and, for a gated model, "
            "your login. Or load it yourself and pass the model object."
        ) from error


def _hidden_cause(name: str, error: Exception) -> Exception | None:
    """transformers calls a file missing that the hub has refused, and drops the answer. So the hub is asked again."""
    if "does not appear to have" not in str(error) or Path(name).exists():
        return None
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, "model.safetensors"))
    except Exception as answer:  # noqa: BLE001 - the first error is reported, with this one if it explains more
        return answer
    return None


def _hubs_trouble(error: BaseException | None) -> str:
    """transformers reports a hub that is busy or down as a bad connection, and keeps its answer only as a cause."""
    while error is not None:
        response: Any = getattr(error, "response", None)
        status = getattr(response, "status_code", 0)
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            wait = response.headers.get("Retry-After", "")
            when = f"in {wait} s" if wait.isdigit() else "later"
            return f"the hub answered 429, too many requests. Try again {when}, or log in for a higher limit."
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return f"the hub answered {status}, an error of its own. Try again later."
        error = error.__cause__ or error.__context__
    return ""
