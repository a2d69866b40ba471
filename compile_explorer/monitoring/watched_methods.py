"""Which methods of a model the monitor wraps, to see each call.

Hooks would not do: a module looks up its `forward` before they run, so a change of plan would come one call late,
and none runs after Ctrl-C.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from torch import nn

from compile_explorer.monitoring import own_compiles
from compile_explorer.monitoring.own_compiles import OnCompile, Target
from compile_explorer.runtime.attaching.method_wrappers import Listener, wrap_method, wrapped_on_class
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.structure.entry_methods import USUAL_METHODS
from compile_explorer.structure.pipelines import as_given
from compile_explorer.structure.tree import ModuleTree, Node
from compile_explorer.torch_private import compile_calls
from compile_explorer.torch_private import modules as private


class WatchedMethods:
    def __init__(self, model: nn.Module, tree: ModuleTree, recorder: Listener, on_compile: OnCompile) -> None:
        self._model, self._tree, self._recorder, self._on_compile = model, tree, recorder, on_compile
        self._wrappers = ExitStack()
        self._parts: dict[nn.Module, None] = {}
        self._last_late_call: object = None
        self._targets: dict[nn.Module, Target] = {}
        self._compiled: list[nn.Module] = []
        self.late_call: FrameType | None = None
        self._late_call_is_counted = False
        self._compiles_seen = 0
        self._is_closed = False

    @property
    def is_outdated(self) -> bool:
        """Whether a module has been handed to `torch.compile` since the methods were wrapped."""
        return self._compiles_seen != own_compiles.wrapped.modules

    @contextmanager
    def renewed(self) -> Iterator[None]:
        """In its body no method is wrapped, so that a plan sees and sets aside the user's own compiles."""
        self._wrappers.close()
        try:
            yield
        finally:
            if not self._is_closed:
                self._open()

    def join_late_call(self, part: nn.Module, frame: FrameType) -> None:
        """`frame` is a method of the model that was not wrapped when it was called, and is about to call `part`."""
        if (call := (id(frame), frame.f_code)) == self._last_late_call:
            return
        self._last_late_call = call
        if frame.f_code.co_name in ("generate", "__call__", *USUAL_METHODS):
            self.late_call, self._late_call_is_counted = frame, False
        # Under a method that is not wrapped, the first part that it calls starts each step.
        with self.renewed():
            self._parts[part] = None

    def is_in_counted_call(self) -> bool:
        if self.late_call is None:
            return False
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self.late_call:
            frame = frame.f_back
        self.late_call = frame
        was_counted, self._late_call_is_counted = self._late_call_is_counted, True
        return frame is not None and was_counted

    def late_method(self) -> str | None:
        return self.late_call.f_code.co_name if self.late_call else None

    def statuses(self) -> dict[str, RegionStatus]:
        """Of the modules that the program has compiled itself."""
        return {self._targets[module].path: self._targets[module].status() for module in self._compiled}

    def close(self) -> None:
        self._is_closed, self.late_call = True, None
        self._wrappers.close()

    def _open(self) -> None:
        self._compiles_seen = own_compiles.wrapped.modules
        self._compiled = list(dict.fromkeys(_outermost_compiled(self._model)))
        for module in self._compiled:
            node = self._tree.node_of(module)
            if module not in self._targets:
                path = node.inner.path if node else type(module).__name__
                self._targets[module] = own_compiles.module_target(module, path, self._on_compile)
            self._open_calls(module, self._targets[module])
        holder = as_given(self._model)
        if holder is not self._model and callable(holder):
            self._wrappers.enter_context(wrapped_on_class(holder, "__call__", self._recorder))
        tops, held = [self._tree.root], [self._model]
        if self._tree.is_pipeline:
            tops = list(self._tree.root.children.values())
            held = [module for _, module in private.children(self._model)]
        levels = (level for top in tops for level in _levels(top))
        for module in dict.fromkeys([*held, *self._parts, *levels]):
            self._open_calls(module, self._recorder)
            for method in ("generate", *USUAL_METHODS):
                if inspect.isfunction(inspect.getattr_static(type(module), method, None)):
                    self._wrappers.callback(wrap_method(module, method, self._recorder))

    def _open_calls(self, module: nn.Module, listener: Listener) -> None:
        for name in private.CALL_IMPLS:
            if getattr(module, name) is not None:
                self._wrappers.callback(wrap_method(module, name, listener))


def _levels(node: Node) -> Iterator[nn.Module]:
    """A model and the wrappers around it. A program may call any of them."""
    yield node.module
    if node.wraps:
        yield from _levels(node.wraps)


def _outermost_compiled(model: nn.Module) -> Iterator[nn.Module]:
    stack, seen = [model], set()
    while stack:
        if (module := stack.pop()) not in seen:
            seen.add(module)
            if any(compile_calls.compiled_functions(module)):
                yield module
            else:
                stack.extend(child for _, child in reversed(private.children(module)))
