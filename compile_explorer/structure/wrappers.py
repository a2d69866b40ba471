"""Seeing through what training libraries put around a model, without importing them."""

from itertools import chain
from typing import Any, cast

from torch import nn

from compile_explorer.structure.pipelines import as_given
from compile_explorer.torch_private import modules as private

_DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_SUBCLASS_PREFIXES = ("FSDP", "DDP", "Parametrized")


def wrapped_model(module: nn.Module) -> nn.Module | None:
    """The model inside a PEFT, data-parallel, checkpoint or trainer wrapper; None for any other module."""
    cls = type(module)
    if isinstance(module, _DATA_PARALLEL):
        return cast(nn.Module, module.module)
    if hasattr(cls, "get_base_model") and hasattr(cls, "peft_config"):
        return cast(nn.Module, cast(Any, module).get_base_model())
    if cls.__name__ == "PeftMixedModel":
        return cast(nn.Module, cast(Any, module).base_model.model)
    if hasattr(cls, "training_step"):
        return sole_model(module)
    return private.inside_torch_wrapper(module)


def sole_model(module: nn.Module) -> nn.Module | None:
    """Its `.module`, else its `.model`, provided that nothing else in it has parameters."""
    others = dict(private.children(module))
    inside = others.pop("module" if "module" in others else "model", None)
    outside = chain(module.parameters(recurse=False), *(other.parameters() for other in others.values()))
    return inside if next(outside, None) is None else None


def declared_class(module: nn.Module) -> type:
    """The class that the module was built as; FSDP2, `replicate` and parametrizations swap in a subclass."""
    cls: type = type(as_given(module))
    while cls.__name__.startswith(_SUBCLASS_PREFIXES):
        base = cls.__bases__[-1]
        if cls.__name__ not in [prefix + base.__name__ for prefix in _SUBCLASS_PREFIXES]:
            break
        cls = base
    return cls


def holds_adapters(module: nn.Module) -> bool:
    """Whether this is a PEFT layer, whose `ModuleDict`s hold one entry for each adapter."""
    return hasattr(type(module), "adapter_layer_names")
