"""Small random-weight builds of many architectures, each with inputs for one call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    family: str
    model: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]


_TOKENS = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_STACK = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 12}
_GROUPED = _TOKENS | _STACK | {"num_key_value_heads": 2}
_HEADS = {"head_dim": 16}
_WINDOW = {"sliding_window": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_BART = _TOKENS | {"d_model": 64, "decoder_start_token_id": 1}
for _half in ("encoder", "decoder"):
    _BART |= {f"{_half}_layers": 10, f"{_half}_attention_heads": 4, f"{_half}_ffn_dim": 96}
_PATCHES = _STACK | {"image_size": 32, "patch_size": 8}
_WAVES = _STACK | {"conv_dim": [16] * 3, "conv_stride": [4] * 3, "conv_kernel": [8] * 3}
_WAVES |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}

_DECODERS = {
    "llama": _GROUPED,
    "mistral": _GROUPED | _WINDOW,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | _HEADS,
    "gemma2": _GROUPED | _HEADS | _WINDOW,
    "gemma3_text": _GROUPED | _HEADS | _WINDOW,
    "phi3": _GROUPED,
    "olmo2": _GROUPED,
    "smollm3": _GROUPED,
    "gpt2": _TOKENS | {"n_embd": 64, "n_layer": 12, "n_head": 4},
    "gpt_neox": _TOKENS | _STACK,
    "opt": _TOKENS | {"hidden_size": 64, "ffn_dim": 96, "num_attention_heads": 4, "word_embed_proj_dim": 64},
    "bloom": _TOKENS | {"hidden_size": 64, "n_layer": 12, "n_head": 4},
    "falcon": _TOKENS | {"hidden_size": 64, "num_hidden_layers": 12, "num_attention_heads": 4},
}
_MIXTURES = {
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "qwen3_moe": _GROUPED | _HEADS | _EXPERTS,
    "gpt_oss": _GROUPED | _HEADS | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _GROUPED
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"n_group": 1, "topk_group": 1, "kv_lora_rank": 16, "q_lora_rank": 16}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
}
_STATE_SPACE = {
    "mamba": _TOKENS | {"hidden_size": 32, "state_size": 4, "num_hidden_layers": 4},
    "jamba": _GROUPED
    | {"num_hidden_layers": 4, "num_experts": 1, "num_experts_per_tok": 1, "mamba_d_state": 4}
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": _GROUPED | _MAMBA2 | {"num_hidden_layers": 4, "attn_layer_indices": [1, 3]},
    "lfm2": _GROUPED | {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
}
_ENCODER_DECODERS = {
    "t5": _TOKENS
    | {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 10, "num_heads": 4, "decoder_start_token_id": 0},
    "bart": _BART,
}
_ENCODERS = {
    "bert": _TOKENS | _STACK,
    "roberta": _TOKENS | _STACK,
    "distilbert": _TOKENS | {"dim": 64, "hidden_dim": 96, "n_layers": 12, "n_heads": 4},
    "deberta-v2": _TOKENS | _STACK,
    "modernbert": _TOKENS | _STACK | {"cls_token_id": 1, "sep_token_id": 2},
}
_VISION = {
    "vit": _PATCHES,
    "dinov2": _PATCHES,
    "clip_vision_model": _PATCHES,
    "swin": {"image_size": 32, "patch_size": 2, "embed_dim": 16, "window_size": 4}
    | {"depths": [2, 4], "num_heads": [2, 4]},
    "resnet": {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [3, 4]},
    "convnext": {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [3, 4]},
}
_WHISPER = _BART | {"num_mel_bins": 8, "max_source_positions": 16, "begin_suppress_tokens": None}


def _from_config(auto_class: str, name: str, config: Inputs) -> nn.Module:
    return getattr(transformers, auto_class).from_config(transformers.AutoConfig.for_model(name, **config))


def _family(
    family: str, auto_class: str, configs: dict[str, Inputs], inputs: Callable[[], Inputs]
) -> dict[str, Architecture]:
    return {
        name: Architecture(family, partial(_from_config, auto_class, name, config), inputs)
        for name, config in configs.items()
    }


def _text(*names: str) -> Inputs:
    return {name: torch.randint(3, 128, (1, 8)) for name in names or ("input_ids",)}


def _noise(name: str, *shape: int) -> Callable[[], Inputs]:
    return lambda: {name: torch.randn(shape)}


def _unet() -> nn.Module:
    import diffusers

    return diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        norm_num_groups=8,
    )


def _dit() -> nn.Module:
    import diffusers

    return diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=12, sample_size=8
    )


ARCHITECTURES = {
    **_family("decoder", "AutoModelForCausalLM", _DECODERS, _text),
    **_family("mixture of experts", "AutoModelForCausalLM", _MIXTURES, _text),
    **_family("state space or hybrid", "AutoModelForCausalLM", _STATE_SPACE, _text),
    **_family(
        "encoder-decoder",
        "AutoModelForSeq2SeqLM",
        _ENCODER_DECODERS,
        partial(_text, "input_ids", "decoder_input_ids"),
    ),
    **_family("encoder", "AutoModel", _ENCODERS, _text),
    **_family("vision", "AutoModel", _VISION, _noise("pixel_values", 1, 3, 32, 32)),
    **_family("speech", "AutoModel", {"wav2vec2": _WAVES, "hubert": _WAVES}, _noise("input_values", 1, 1000)),
    **_family(
        "speech",
        "AutoModel",
        {"whisper": _WHISPER},
        lambda: _text("decoder_input_ids") | {"input_features": torch.randn(1, 8, 32)},
    ),
    "UNet2DConditionModel": Architecture(
        "diffusers",
        _unet,
        lambda: {
            "sample": torch.randn(1, 4, 8, 8),
            "timestep": 5,
            "encoder_hidden_states": torch.randn(1, 4, 16),
        },
    ),
    "DiTTransformer2DModel": Architecture(
        "diffusers",
        _dit,
        lambda: {
            "hidden_states": torch.randn(1, 4, 8, 8),
            "timestep": torch.tensor([5]),
            "class_labels": torch.tensor([1]),
        },
    ),
    "TransformerEncoder": Architecture(
        "torch.nn",
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 12),
        _noise("src", 2, 8, 32),
    ),
    "Sequential of Linear and GELU": Architecture(
        "torch.nn",
        lambda: nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.GELU()))),
        _noise("input", 4, 32),
    ),
}
