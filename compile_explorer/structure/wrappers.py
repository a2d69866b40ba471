"""Seeing through what training libraries put around a model, without importing them."""

from typing import Any, cast

from torch import nn

from compile_explorer.torch_private import modules as private


def wrapped_model(module: nn.Module) -> nn.Module | None:
    """The model inside a PEFT, data-parallel or checkpoint wrapper; None for any other module."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return cast(nn.Module, module.module)
    if hasattr(type(module), "get_base_model") and hasattr(type(module), "peft_config"):
        return cast(nn.Module, cast(Any, module).get_base_model())
    return private.inside_torch_wrapper(module)


def declared_class(module: nn.Module) -> type:
    """The class that the module was built as; FSDP2 and parametrizations swap in a subclass."""
    cls = type(module)
    while cls.__name__ in (prefix + cls.__bases__[-1].__name__ for prefix in ("FSDP", "Parametrized")):
        cls = cls.__bases__[-1]
    return cls


def holds_adapters(module: nn.Module) -> bool:
    """Whether this is a PEFT layer, whose `ModuleDict`s hold one entry for each adapter."""
    return hasattr(type(module), "adapter_layer_names")
