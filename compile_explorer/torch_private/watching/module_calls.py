"""Hearing of every call of a module in this process."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch._dynamo.variables import nn_module

from compile_explorer.torch_private.enclosing import never_compile
from compile_explorer.torch_private.patching import replaced


@contextmanager
def before_each_call(on_new: Callable[[nn.Module], None], known: Container[int]) -> Iterator[None]:
    """Calls `on_new` for a module whose id is not in `known`. A global hook would change what Dynamo compiles."""
    usual = nn.Module.__call__

    @wraps(usual)
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and id(self) not in known:
            on_new(self)
        return usual(self, *args, **kwargs)

    never_compile(call, callees_too=False)
    never_compile(on_new)
    with (
        replaced(nn.Module, "__call__", call),
        # Or Dynamo would take every module for one with a `__call__` of its own.
        replaced(nn_module, "unpatched_nn_module_call", call),
    ):
        yield
