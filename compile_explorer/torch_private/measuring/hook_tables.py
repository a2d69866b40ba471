"""The hooks that no pickle holds: those for all modules and optimizers, and those on a parameter's gradient."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from torch import Tensor

GradientHooks = tuple[Tensor, list[Callable[..., Any]], list[Callable[..., Any]]]
"""A parameter, the hooks on its gradient, and those that run once that has been accumulated."""

_HOMES = ("torch.nn.modules.module", "torch.optim.optimizer")
_PREFIXES = ("_global_forward", "_global_backward", "_global_is_full", "_global_optimizer")
KNOWN_TABLES = (
    *(f"{_HOMES[0]}:_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")),
    *(f"{_HOMES[1]}:_global_optimizer_{when}_hooks" for when in ("pre", "post")),
)


def global_hooks() -> dict[str, Any]:
    """The tables that hold any, by name."""
    tables = {
        f"{home}:{name}": table
        for home in _HOMES
        for name, table in vars(import_module(home)).items()
        if name.startswith(_PREFIXES)
    }
    return {
        name: dict(table) if isinstance(table, dict) else table for name, table in tables.items() if table
    }


@contextmanager
def global_hooks_set_to(tables: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, content in tables.items():
            if isinstance(content, dict):
                stack.enter_context(patch.dict(resolve_name(name), content, clear=True))
            else:
                home, attribute = name.split(":")
                stack.enter_context(patch.object(import_module(home), attribute, content))
        yield


def gradient_hooks(parameters: Iterable[Tensor]) -> list[GradientHooks]:
    tables = ((p, p._backward_hooks or {}, p._post_accumulate_grad_hooks or {}) for p in parameters)
    return [
        (p, [*on.values()], [*after.values()]) for p, on, after in tables if p.requires_grad and (on or after)
    ]


def register_again(hooks: Iterable[GradientHooks]) -> None:
    for parameter, on_gradient, after_accumulation in hooks:
        for hook in on_gradient:
            parameter.register_hook(hook)
        for hook in after_accumulation:
            parameter.register_post_accumulate_grad_hook(hook)
