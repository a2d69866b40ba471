"""The config of a Hugging Face model, cut to its first few layers."""

from typing import Any

from compile_explorer.errors import ModelError

_DEPTHS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "depths"),
    *("encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers"),
)


def cut_to(layers: int, config: Any) -> None:
    """Each stack keeps that many: the encoder's, the decoder's, a vision tower's, each stage's."""
    if not _cut(layers, config):
        raise ModelError(
            f"{type(config).__name__} has none of the settings that layers= changes ({', '.join(_DEPTHS)}). "
            "Build a small model yourself, and pass that."
        )


def _cut(layers: int, config: Any) -> bool:
    settings = vars(config)
    depths = {name: settings[name] for name in _DEPTHS if isinstance(settings.get(name), int | list | tuple)}
    # Where a config computes its depth, the list of its layers' kinds is all that it stores.
    counts = {d for d in (*depths.values(), getattr(config, "num_hidden_layers", None)) if isinstance(d, int)}
    is_cut = bool(depths)
    for name, value in list(settings.items()):
        if name in depths:
            settings[name] = min(value, layers) if isinstance(value, int) else [min(n, layers) for n in value]
        elif "depths" not in depths and _has_one_for_each_layer(name, value, counts):
            settings[name], is_cut = value[:layers], True
    parts = [getattr(config, name, None) for name in config.sub_configs]
    return any([is_cut, *(_cut(layers, part) for part in parts if hasattr(part, "sub_configs"))])


def _has_one_for_each_layer(name: str, value: object, counts: set[int]) -> bool:
    return isinstance(value, list | tuple) and len(value) in counts and ("layer" in name or "block" in name)
