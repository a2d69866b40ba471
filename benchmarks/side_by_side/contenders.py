"""The ways to compile. Each takes a model and its layers, and gives the model to call."""

from collections.abc import Callable

import torch
from torch import nn

import compile_explorer as ce

OURS, ACCELERATE, WHOLE, NESTED = "ours", "accelerate", "whole", "nested"
REST, LINKED = "rest", "linked"


def eager(model: nn.Module, layers: list[nn.Module]) -> nn.Module:
    return model


def whole(model: nn.Module, layers: list[nn.Module]) -> nn.Module:
    # In place, since `generate` on the wrapper that torch.compile returns would call the eager model.
    model.compile()
    return model


def accelerate(model: nn.Module, layers: list[nn.Module]) -> nn.Module:
    from accelerate.utils import compile_regions

    return compile_regions(model)


def per_layer(model: nn.Module, layers: list[nn.Module]) -> nn.Module:
    for layer in layers:
        layer.compile()
    return model


def per_layer_without_limit(model: nn.Module, layers: list[nn.Module]) -> nn.Module:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    return per_layer(model, layers)


def nested(model: nn.Module, layers: list[nn.Module]) -> nn.Module:
    # A subclass, so that the eager twin's layers stay as they are.
    plain = type(layers[0])
    marked = type(plain.__name__, (plain,), {"forward": torch.compiler.nested_compile_region(plain.forward)})
    for layer in layers:
        layer.__class__ = marked
    return whole(model, layers)


def planned(plan: ce.Plan) -> Callable[[nn.Module, list[nn.Module]], nn.Module]:
    def apply(model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        ce.apply(model, plan)
        return model

    return apply


CONTENDERS: dict[str, tuple[str, Callable[[nn.Module, list[nn.Module]], nn.Module]]] = {
    "eager": ("eager", eager),
    OURS: ("`Plan.regional()`", planned(ce.Plan.regional())),
    REST: ("`regional+rest`", planned(ce.Plan.regional().compile("@rest"))),
    LINKED: ("`Plan.linked()`", planned(ce.Plan.linked())),
    ACCELERATE: ("accelerate `compile_regions`", accelerate),
    "per-layer": ("`Module.compile` on each layer", per_layer),
    "per-layer-unlimited": ("the same, recompile limit raised", per_layer_without_limit),
    NESTED: ("`nested_compile_region`, cache off", nested),
    WHOLE: ("`torch.compile(model)`", whole),
}
