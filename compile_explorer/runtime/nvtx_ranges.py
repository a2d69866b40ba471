"""NVTX ranges for steps and regions. They open outside the compiled frame, so they break no graph."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from compile_explorer.errors import BackendError
from compile_explorer.torch_private.compilers import at_end_of_backward
from compile_explorer.torch_private.trees import leaves

STEP = "step"


@cache
def load() -> Any:
    """The `nvtx` package, which is not installed with ours on macOS."""
    try:
        return import_module("nvtx")
    except ImportError as error:
        raise BackendError(
            f"NVTX ranges need the nvtx package ({error}). Leave out nvtx=True, or install it: pip install nvtx"
        ) from error


class _Backward:
    """One region's part of one backward pass.

    It is a start/end range, since autograd may open and close it in different threads.
    """

    close_open: Callable[[], Any] | None = None
    """Regions never nest, so the start of one's backward ends another's."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._close: Any = None

    def start(self, *gradients: Any) -> None:
        if self._close is not None and self._close.alive:
            return
        close_backward_range()

        def end_of_pass() -> None:
            close()

        # Autograd drops the callback without calling it if the backward raises; that closes the range too.
        close = weakref.finalize(end_of_pass, load().end_range, load().start_range(self._name))
        self._close = _Backward.close_open = close
        at_end_of_backward(end_of_pass)

    def end(self, *gradients: Any) -> None:
        if self._close is not None:
            self._close()


def close_backward_range() -> None:
    if _Backward.close_open is not None:
        _Backward.close_open()


@contextmanager
def named_range(name: str) -> Iterator[None]:
    load().push_range(name)
    try:
        yield
    finally:
        load().pop_range()


def run_region(path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = path or "@root"
    if not torch.is_grad_enabled():
        with named_range(name):
            return run(args, kwargs)
    before = _autograd_nodes((args, kwargs))
    with named_range(name):
        result = run(args, kwargs)
    backward = _Backward(f"{name} backward")
    for node in _autograd_nodes(result):
        if node not in before:
            node.register_prehook(backward.start)
    for node in before:
        node.register_prehook(backward.end)
    return result


def _autograd_nodes(values: Any) -> set[Any]:
    return {value.grad_fn for value in leaves(values) if isinstance(value, Tensor) and value.grad_fn}
