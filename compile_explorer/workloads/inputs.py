"""The arguments of one call to a model: reading them, copying them, and making them up."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.errors import WorkloadError
from compile_explorer.structure.wrappers import wrapped_model
from compile_explorer.torch_private.modules import without_compile_wrapper
from compile_explorer.workloads.environment import main_dtype

TOKENS = 32
IMAGE_SIZE = 224
AUDIO_SAMPLES = 16_000
AUDIO_FRAMES = 100


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


def as_call(inputs: Any) -> Call:
    if isinstance(inputs, Call):
        return inputs
    if isinstance(inputs, Tensor):
        return Call((inputs,))
    if isinstance(inputs, tuple):
        return Call(tuple(inputs))
    if isinstance(inputs, Mapping):
        return Call(kwargs=dict(inputs))
    if isinstance(inputs, str):
        remedy = 'Tokenize text first: tokenizer(text, return_tensors="pt").'
    elif isinstance(inputs, list):
        remedy = "For several arguments use a tuple; for several batches use batches=[...]."
    else:
        remedy = "To pass it as the one argument, write (inputs,)."
    raise WorkloadError(
        "Inputs are a tensor, a tuple of positional arguments or a mapping of keywords, "
        f"not a {type(inputs).__name__}. {remedy}"
    )


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of `value` with each tensor changed once. It reaches into containers and KV caches."""
    changed: dict[int, Tensor] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            if id(item) not in changed:
                changed[id(item)] = change(item)
            return changed[id(item)]
        if isinstance(item, Mapping):
            duplicate: Any = copy.copy(item) if hasattr(item, "__setitem__") else dict(item)
            for key, held in item.items():
                duplicate[key] = visit(held)
            return duplicate
        if isinstance(item, list | tuple):
            return getattr(type(item), "_make", type(item))([visit(held) for held in item])
        if _is_record(item):
            duplicate = copy.copy(item)
            vars(duplicate).update({name: visit(held) for name, held in vars(item).items()})
            return duplicate
        return item

    return visit(value)


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor that `map_tensors` reaches, named by the way to it."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, list | tuple):
        for index, held in enumerate(value):
            yield from tensors_in(held, f"{name}[{index}]")
    elif isinstance(value, Mapping) or _is_record(value):
        for key, held in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from tensors_in(held, f"{name}.{key}" if name else str(key))


def fresh_copy(value: Any) -> Any:
    """A copy that a step may write to, free of autograd history and of the data set it was sliced from."""
    return map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), value)


def describe_inputs(inputs: Any) -> str:
    shown = (inputs.args, inputs.kwargs) if isinstance(inputs, Call) else (inputs,)
    shapes = [
        f"{'' if name.startswith('[') else name} {str(t.dtype).removeprefix('torch.')}{list(t.shape)}".strip()
        for part in shown
        for name, t in tensors_in(part)
    ]
    return ", ".join(shapes[:4]) + (f" and {len(shapes) - 4} more" if len(shapes) > 4 else "") or "no tensors"


def innermost(model: nn.Module) -> Any:
    """The model inside any compile, PEFT or data-parallel wrappers."""
    model = without_compile_wrapper(model)
    inside = wrapped_model(model)
    return model if inside is None else innermost(inside)


def is_hugging_face(model: nn.Module) -> bool:
    model = innermost(model)
    return hasattr(model, "main_input_name") and hasattr(model, "config")


def made_up_inputs(model: nn.Module, for_generate: bool) -> dict[str, Tensor]:
    """One random example on the CPU, shaped by a Hugging Face model's config."""
    model = innermost(model)
    config, dtype = model.config, main_dtype(model)
    accepted = inspect.signature(type(model).forward).parameters
    generator = torch.Generator().manual_seed(0)

    def tokens(text: Any) -> Tensor:
        length = min(TOKENS, (getattr(text, "max_position_embeddings", None) or 2 * TOKENS) // 2)
        return torch.randint(text.vocab_size, (1, length if length > 0 else TOKENS), generator=generator)

    def make(name: str) -> Tensor:
        if name == "input_ids":
            if not config.is_encoder_decoder:
                return tokens(config.get_text_config())
            encoder = config.encoder if _has(config, "encoder") else config
            return tokens(encoder.get_text_config())
        if name == "decoder_input_ids":
            return tokens(config.get_text_config(decoder=True))
        return torch.randn(_SHAPES[name](config), generator=generator).to(dtype)

    names = [model.main_input_name]
    if (
        hasattr(model, "get_text_features")
        and hasattr(model, "get_image_features")
        and not model.can_generate()
    ):
        names = ["input_ids", "pixel_values"]
    if config.is_encoder_decoder and "decoder_input_ids" in accepted and not for_generate:
        names.append("decoder_input_ids")
    try:
        return {name: make(name) for name in names}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise WorkloadError(
            f"Cannot make up {' and '.join(names)} from the config of {type(model).__name__} ({error!r}). "
            "Pass inputs, such as what its processor returns."
        ) from error


def _image_shape(config: Any) -> tuple[int, ...]:
    vision = getattr(config, "vision_config", None) or (config.encoder if _has(config, "encoder") else config)
    size = getattr(vision, "image_size", None) or IMAGE_SIZE
    frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
    return (
        1,
        *frames,
        getattr(vision, "num_channels", 3),
        *((size, size) if isinstance(size, int) else size),
    )


def _feature_shape(config: Any) -> tuple[int, ...]:
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # The encoder halves the frames, and wants one for each of its positions.
        return (1, config.num_mel_bins, 2 * config.max_source_positions)
    width = getattr(config, "input_feat_per_channel", None) or config.feature_projection_input_dim
    return (1, AUDIO_FRAMES, width)


def _audio_shape(config: Any) -> tuple[int, ...]:
    return (1, config.max_length, config.num_mel_bins) if _has(config, "num_mel_bins") else (1, AUDIO_SAMPLES)


_SHAPES = {"pixel_values": _image_shape, "input_features": _feature_shape, "input_values": _audio_shape}


def _has(config: Any, name: str) -> bool:
    return getattr(config, name, None) is not None


def _is_record(value: Any) -> bool:
    if isinstance(value, type | nn.Module) or not hasattr(value, "__dict__"):
        return False
    classes = type(value).__mro__
    return is_dataclass(value) or any(cls.__module__ == "transformers.cache_utils" for cls in classes)
