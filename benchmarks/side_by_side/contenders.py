"""The ways to compile. Each takes a model, its layers and Inductor's mode, and gives the model to call."""

from collections.abc import Callable

import torch
from torch import nn
from transformers import CompileConfig

import compile_explorer as ce

OURS, ACCELERATE, WHOLE, NESTED = "ours", "accelerate", "whole", "nested"
REST, LINKED = "rest", "linked"
ON_GPU = [OURS, LINKED, ACCELERATE, WHOLE]
TURNS = "BENCH_TURNS_FILE"
"""Names a file to lock, where several trials run at once: they compile together, and time their steps alone."""
Mode = str | None
Contender = Callable[[nn.Module, list[nn.Module], Mode], nn.Module]


def eager(model: nn.Module, layers: list[nn.Module], mode: Mode) -> nn.Module:
    return model


def whole(model: nn.Module, layers: list[nn.Module], mode: Mode) -> nn.Module:
    generation = getattr(model, "generation_config", None)
    if generation and generation.cache_implementation == "static":
        # This is how transformers compiles: the prompt runs eager, and each later token through the whole model.
        generation.update(disable_compile=False, compile_config=CompileConfig(mode=mode or "default"))
        return model
    # In place, since `generate` on the wrapper that torch.compile returns would call the eager model.
    model.compile(mode=mode)
    return model


def accelerate(model: nn.Module, layers: list[nn.Module], mode: Mode) -> nn.Module:
    from accelerate.utils import compile_regions

    return compile_regions(model, mode=mode)


def per_layer(model: nn.Module, layers: list[nn.Module], mode: Mode) -> nn.Module:
    for layer in layers:
        layer.compile(mode=mode)
    return model


def per_layer_without_limit(model: nn.Module, layers: list[nn.Module], mode: Mode) -> nn.Module:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    return per_layer(model, layers, mode)


def nested(model: nn.Module, layers: list[nn.Module], mode: Mode) -> nn.Module:
    # A subclass, so that the eager twin's layers stay as they are.
    plain = type(layers[0])
    marked = type(plain.__name__, (plain,), {"forward": torch.compiler.nested_compile_region(plain.forward)})
    for layer in layers:
        layer.__class__ = marked
    return whole(model, layers, mode)


def planned(plan: Callable[..., ce.Plan]) -> Contender:
    def apply(model: nn.Module, layers: list[nn.Module], mode: Mode) -> nn.Module:
        ce.apply(model, plan(mode=mode))
        return model

    return apply


CONTENDERS: dict[str, tuple[str, Contender]] = {
    "eager": ("eager", eager),
    OURS: ("`Plan.regional()`", planned(ce.Plan.regional)),
    REST: ("`regional+rest`", planned(lambda mode: ce.Plan.regional(mode=mode).compile("@rest", mode=mode))),
    LINKED: ("`Plan.linked()`", planned(ce.Plan.linked)),
    ACCELERATE: ("accelerate `compile_regions`", accelerate),
    "per-layer": ("`Module.compile` on each layer", per_layer),
    "per-layer-unlimited": ("the same, recompile limit raised", per_layer_without_limit),
    NESTED: ("`nested_compile_region`, cache off", nested),
    WHOLE: ("`torch.compile(model)`", whole),
}
