"""Seeing every call of a module in this process.

A global forward hook would change what Dynamo compiles. The patches can go when one can be kept out of its graphs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch._dynamo.variables import nn_module

from compile_explorer.torch_private.patching import replaced


@contextmanager
def module_call_replaced(call: Callable[..., Any]) -> Iterator[None]:
    with (
        replaced(nn.Module, "__call__", call),
        # Or Dynamo would take every module for one with a `__call__` of its own.
        replaced(nn_module, "unpatched_nn_module_call", call),
    ):
        yield
