"""Trials find some things by private names that torch could change without any error. This tries each out."""

from functools import cache
from pkgutil import resolve_name

import torch
from torch import nn

from compile_explorer.torch_private import modules
from compile_explorer.torch_private.measuring import hook_tables
from compile_explorer.torch_private.measuring.trials import unknown_torch, with_shape_marks_of
from compile_explorer.torch_private.required import one_line


@cache
def require_known_torch() -> None:
    for probe in (_global_hooks, _shape_marks, _users_compiles):
        try:
            problem = probe()
        except Exception as error:  # noqa: BLE001  Whatever a new torch raises is the reason to refuse.
            problem = one_line(error)
        if problem:
            raise unknown_torch(problem)


def _global_hooks() -> str:
    for name in hook_tables.KNOWN_TABLES:
        resolve_name(name)
    return ""


def _shape_marks() -> str:
    marked = torch.empty(2, device="cpu")
    torch._dynamo.mark_dynamic(marked, 0)
    kept = vars(with_shape_marks_of(marked, marked.clone()))
    return (
        ""
        if kept and kept.keys() == vars(marked).keys()
        else "a copy of a tensor loses what mark_dynamic set"
    )


def _users_compiles() -> str:
    module = nn.Identity()
    is_found = (
        modules.is_compile_wrapper(torch.compile(module, backend="eager"))  # type: ignore[arg-type]
        and modules.method_compiled_in(torch.compile(module.forward, backend="eager")) == module.forward
    )
    # With TORCHDYNAMO_DISABLE=1, nothing is compiled.
    is_off = torch.compile(module, backend="eager") is module
    return "" if is_found or is_off else "your own torch.compile cannot be set aside for the eager steps"
