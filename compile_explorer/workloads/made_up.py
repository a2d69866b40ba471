"""Random inputs for a Hugging Face model, shaped by its config and its processor."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.errors import WorkloadError
from compile_explorer.workloads.environment import main_dtype
from compile_explorer.workloads.inputs import innermost
from compile_explorer.workloads.workload import Workload

TOKENS = 32
IMAGE_SIZE = 224
AUDIO_SAMPLES = 16_000
AUDIO_FRAMES = 100


def made_up_inputs(model: nn.Module, workload: Workload) -> dict[str, Tensor]:
    """One batch, on the CPU."""
    model = innermost(model)
    config, dtype, rows = model.config, main_dtype(model), workload.batch_size or 1
    generator = torch.Generator().manual_seed(0)

    def tokens(text: Any) -> Tensor:
        usual = min(TOKENS, (getattr(text, "max_position_embeddings", None) or 2 * TOKENS) // 2)
        length = workload.sequence_length or (usual if usual > 0 else TOKENS)
        return torch.randint(text.vocab_size, (rows, length), generator=generator)

    def make(name: str) -> Tensor:
        if name == "input_ids":
            encoder = config.encoder if config.is_encoder_decoder and _has(config, "encoder") else config
            return tokens(encoder.get_text_config())
        if name == "decoder_input_ids":
            return tokens(config.get_text_config(decoder=True))
        if name == "pixel_values":
            shape = _image_shape(config, is_by_name=isinstance(workload.model, str))
        else:
            shape = _SOUND_SHAPES[name](config)
        return torch.randn(rows, *shape, generator=generator).to(dtype)

    names = _input_names(model, for_generate=workload.kind == "generate")
    if workload.sequence_length and not any(name.endswith("input_ids") for name in names):
        raise WorkloadError(
            f"sequence_length counts tokens, and {type(model).__name__} takes {names[0]}. Leave it out, or pass "
            "inputs of the size that you want."
        )
    try:
        return {name: make(name) for name in names}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise WorkloadError(
            f"Cannot make up {' and '.join(names)} from the config of {type(model).__name__} ({error!r}). "
            "Pass inputs, such as what its processor returns."
        ) from error


def _input_names(model: Any, for_generate: bool) -> list[str]:
    takes_both = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")
    names = (
        ["input_ids", "pixel_values"] if takes_both and not model.can_generate() else [model.main_input_name]
    )
    accepted = inspect.signature(type(model).forward).parameters
    if model.config.is_encoder_decoder and "decoder_input_ids" in accepted and not for_generate:
        names.append("decoder_input_ids")
    return names


def _image_shape(config: Any, is_by_name: bool) -> tuple[int, ...]:
    vision = _vision_config(config)
    size = _processor_size(config, is_by_name) or getattr(vision, "image_size", None) or IMAGE_SIZE
    frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
    return (*frames, getattr(vision, "num_channels", 3), *((size, size) if isinstance(size, int) else size))


def _vision_config(config: Any) -> Any:
    return getattr(config, "vision_config", None) or (config.encoder if _has(config, "encoder") else config)


def _processor_size(config: Any, is_by_name: bool) -> Any:
    """What the processor saved beside the model makes of a square image; None if there is no such processor.

    Only its settings are read: the processor itself needs torchvision or Pillow.
    """
    from transformers import ImageProcessingMixin

    if not config.name_or_path:
        return None
    try:
        settings, _ = ImageProcessingMixin.get_image_processor_dict(
            config.name_or_path, local_files_only=not is_by_name
        )
        saved = (
            config if is_by_name else type(config).from_pretrained(config.name_or_path, local_files_only=True)
        )
    except OSError:
        return None
    if getattr(_vision_config(saved), "image_size", None) != getattr(
        _vision_config(config), "image_size", None
    ):
        return None  # The user has built it for another size.
    for key, switch in (("pad_size", "do_pad"), ("crop_size", "do_center_crop"), ("size", "do_resize")):
        if settings.get(switch) is not False and (size := settings.get(key)):
            if not isinstance(size, dict):
                return size
            if size.get("height") and size.get("width"):
                return size["height"], size["width"]
            return size.get("shortest_edge") or size.get("longest_edge")
    return None


def _feature_shape(config: Any) -> tuple[int, ...]:
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # The encoder halves the frames, and wants one for each of its positions.
        return (config.num_mel_bins, 2 * config.max_source_positions)
    return (
        AUDIO_FRAMES,
        getattr(config, "input_feat_per_channel", None) or config.feature_projection_input_dim,
    )


def _audio_shape(config: Any) -> tuple[int, ...]:
    return (config.max_length, config.num_mel_bins) if _has(config, "num_mel_bins") else (AUDIO_SAMPLES,)


_SOUND_SHAPES = {"input_features": _feature_shape, "input_values": _audio_shape}


def _has(config: Any, name: str) -> bool:
    return getattr(config, name, None) is not None
