"""Small random-weight builds of every causal language model in transformers' registry."""

import dataclasses
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as REGISTRY

VOCABULARY = 128
MOST_VALUES = 20_000_000
_LAYERS = 4

_DEPTH = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|num_blocks|depth"
# The first pattern that matches the whole of an attribute's name gives its largest value.
_LIMITS = {
    _DEPTH: _LAYERS,
    r".*vocab(_size.*)?": VOCABULARY,
    r"hidden_size(_global)?|d_model|n_embd|emb_dim|embedding_(dim|size)|word_embed_proj_dim|lru_width": 64,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": 32,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r".*head_(dim|size)|d_head|dim_head|d_kv|kv_channels|mamba_d_head|.*_(lora_|low)rank": 16,
    r"(mamba_n|mamba_num)_heads": 8,
    r".*heads|n_head|num_query_groups": 4,
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts": 2,
    r"(moe_num|n_routed|num|num_local)_experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group": 1,
    r"(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size|mamba_dt_rank|time_step_rank": 8,
    r"sliding_window(_size)?|attention_window_size": 4,
    r"max_position_embeddings|n_positions|max_seq_len": 256,
    r"first_k_dense_replace|num_dense_layers": 1,
}
# Lists of layer numbers, which the config derives again.
_LAYER_NUMBERS = ("_idxs", "moe_layers", "source_layers")
# Models of BERT's kind are causal, and keep a cache, only when asked.
_SWITCHES = {"is_decoder": True, "use_mamba_kernels": False}
# Some defaults leave these to the checkpoint.
_IF_UNSET = {"head_dim": 16, "num_key_value_heads": 4, "num_experts_per_tok": 2}

# Where the rules break a relation between attributes, or the defaults do not make a working model.
_OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3], "mamba_d_head": 16},
    "blt": {"num_hidden_layers": _LAYERS},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note": {"per_layer_config": {}},
    "gemma3n_text": {"num_kv_shared_layers": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [], "index_layers": [1, 3]}
    | {"kv_source_layers": [0, 1, 2, 3]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "num_dense_layers": 0},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "musicgen": {"num_codebooks": 1, "decoder_start_token_id": 1},
    "musicgen_melody": {"num_codebooks": 1, "decoder_start_token_id": 1},
    "qwen4_exp": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": (32, 32), "axial_pos_shape": (16, 16), "hash_seed": 0},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
}


class TooLargeError(Exception):
    """The rules miss an attribute that sets the model's size."""


def names() -> list[str]:
    """One model type for each class: the registry lists some classes under several."""
    first: dict[str, str] = {}
    for name, class_name in REGISTRY.items():
        first.setdefault(class_name, name)
    return list(first.values())


def build(name: str) -> nn.Module:
    model_class = getattr(transformers, REGISTRY[name])
    config_class = model_class.config_class
    overrides = _OVERRIDES.get(name, {})
    with torch.device("meta"):
        outline = model_class(_small(config_class(), overrides))
    sizes = {path: tensor.numel() for path, tensor in (*outline.named_parameters(), *outline.named_buffers())}
    if sum(sizes.values()) > MOST_VALUES:
        largest = max(sizes, key=sizes.__getitem__)
        raise TooLargeError(f"It still holds {sum(sizes.values()):,} values, most in {largest}")
    return model_class(_small(config_class(), overrides)).eval()


def _small(default: Any, overrides: dict[str, Any]) -> Any:
    """Constructed anew, so that the config derives what follows from the sizes."""
    settings = _per_layer(default)
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _small(value, overrides.get(name, {}))
        elif name in _SWITCHES:
            settings[name] = _SWITCHES[name]
        elif name not in settings and (small := _limited(name, value)) != value:
            settings[name] = small
    own = {name: value for name, value in overrides.items() if name not in default.sub_configs}
    return type(default)(**settings | own)


def _limited(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_limited(name, item) for item in value]
    if value is None:
        return _IF_UNSET.get(name)
    if type(value) is not int:
        return value
    if re.fullmatch(r".*_token_(id|index)", name):
        return value if value < VOCABULARY else 0 if name.startswith("pad") else VOCABULARY - 1
    for pattern, limit in _LIMITS.items():
        if re.fullmatch(pattern, name):
            return limit if pattern is _DEPTH else min(value, limit)
    return value


def _per_layer(default: Any) -> dict[str, Any]:
    """Cuts the lists that describe each layer down to every kind of layer, twice."""
    attributes = vars(default)
    depth = getattr(default, "num_hidden_layers", None)
    lists = {
        field.name: _limited(field.name, value)
        for field in dataclasses.fields(default)
        if isinstance(value := attributes.get(field.name), list)
        and len(value) == depth
        and not field.name.endswith(_LAYER_NUMBERS)
    }
    if not lists:
        return {}
    kinds = list(dict.fromkeys(zip(*lists.values(), strict=True)))
    layers = kinds * max(2, _LAYERS // len(kinds))
    columns = map(list, zip(*layers, strict=True))
    return {"num_hidden_layers": len(layers), **dict(zip(lists, columns, strict=True))}
