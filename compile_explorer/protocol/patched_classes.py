"""A class travels to the worker by name, and so loses a `forward` that was patched or edited since."""

import hashlib
import inspect
from types import FunctionType

from torch import nn


def forward_digests(model: nn.Module) -> dict[str, str]:
    """For each class in the model, a digest of its `forward` that is the same in every process."""
    return {
        f"{cls.__module__}.{cls.__name__}": _digest(inspect.getattr_static(cls, "forward"))
        for cls in dict.fromkeys(map(type, model.modules()))
    }


def _digest(function: object) -> str:
    parts = []
    while isinstance(function, FunctionType):
        code = function.__code__
        literals = [value for value in code.co_consts if isinstance(value, int | float | str)]
        parts.append((code.co_code, code.co_names, literals))
        function = getattr(function, "__wrapped__", None)
    return hashlib.blake2s(repr(parts).encode()).hexdigest()
