"""Keeping a patch to one of torch's functions from being applied twice.

Dynamo traces into a patch such as `F.layer_norm = lambda *args: 2 * original(*args)`, and records a call of the
original. Generated code and torch function modes then find that function by its name, and so run the patch again.
This can go when both keep the function that was called.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import BuiltinFunctionType, FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch.nn import functional
from torch.overrides import handle_torch_function

from compile_explorer.errors import BackendError
from compile_explorer.torch_private.folders import NOT_THE_USERS


@contextmanager
def applied_once(traced: fx.GraphModule) -> Iterator[None]:
    """Around the backend. It raises for a patched method of tensors, which torch's C++ looks up again."""
    for module in traced.modules():
        nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
        for node in nodes:
            if node.op == "call_method" and _is_patched_method(node.target):
                raise BackendError(
                    f"Tensor.{node.target} is patched, and a graph could apply that patch twice. "
                    "Patch the code that calls it instead"
                )
            if node.op == "call_function" and _has_lost_its_name(node.target):
                node.target = _under_new_name(node.target)
                module.recompile()  # type: ignore[operator]
    with patch.object(functional, "handle_torch_function", _handle_as_called):
        yield


def _is_patched_method(name: str) -> bool:
    method = vars(torch.Tensor).get(name)
    if not (isinstance(method, FunctionType) and hasattr(torch._C.TensorBase, name)):
        return False
    return not method.__code__.co_filename.startswith(NOT_THE_USERS)


def _has_lost_its_name(function: Any) -> bool:
    if not isinstance(function, FunctionType | BuiltinFunctionType):
        return False
    home = function.__module__ or ""
    is_method = isinstance(function, FunctionType) and "." in function.__qualname__
    if is_method or home.partition(".")[0] != "torch":
        return False
    present = getattr(sys.modules.get(home), function.__name__, function)
    code = getattr(present, "__code__", None)
    # Torch decorates some of its own, which are then not what their name gives either.
    return present is not function and not (code and code.co_filename.startswith(NOT_THE_USERS))


@cache  # Alike pieces of a linked model have to hold the same one.
def _under_new_name(function: Callable[..., Any]) -> Callable[..., Any]:
    def original(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    original.__name__ = f"original_{function.__name__}"
    return original


def _handle_as_called(public_api: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`public_api` is whatever has the calling function's name now."""
    code = getattr(public_api, "__code__", None)
    if not (code and code.co_filename.startswith(NOT_THE_USERS)):
        caller = sys._getframe(1)
        names = caller.f_code.co_varnames[: caller.f_code.co_argcount]
        public_api = FunctionType(
            caller.f_code, vars(functional), None, tuple(map(caller.f_locals.get, names))
        )
    return handle_torch_function(public_api, relevant, *args, **kwargs)
