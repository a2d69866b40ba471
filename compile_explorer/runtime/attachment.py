"""Standing in for a module's `forward`, and leaving again without a trace."""

import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from compile_explorer.torch_private import frames
from compile_explorer.torch_private.lazy_index import tell_if_traced


class Runner(Protocol):
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def traced(self) -> None:
        """An enclosing `torch.compile` has taken the module into its own graph."""


class Attachment:
    """The instance's `forward`. The module keeps its identity, its class, its keys and its hooks."""

    # No `__dict__`, which `functools.wraps` would copy onto whatever wraps us later.
    __slots__ = ("__name__", "__wrapped__", "is_on", "module", "owner", "replaced_own", "runner")

    def __init__(self, module: nn.Module, runner: Runner, owner: object) -> None:
        self.__name__ = "forward"
        self.__wrapped__: Callable[..., Any] = module.forward
        self.module = module
        self.runner = runner
        self.owner = owner
        """Kept alive for as long as the module runs through us."""
        self.replaced_own = "forward" in vars(module)
        self.is_on = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            tell_if_traced(self.runner)
            return self.__wrapped__(*args, **kwargs)
        return self.runner.run(args, kwargs)

    @property
    def is_outermost(self) -> bool:
        return vars(self.module).get("forward") is self

    def attach(self) -> None:
        self.is_on = True
        if vars(self.module).get("forward") is (self.__wrapped__ if self.replaced_own else None):
            vars(self.module)["forward"] = self

    def detach(self) -> None:
        """Where something has wrapped us since, its wrapper stays and we only pass calls on."""
        self.is_on = False
        if self.is_outermost and self.replaced_own:
            vars(self.module)["forward"] = self.__wrapped__
        elif self.is_outermost:
            del vars(self.module)["forward"]

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are eager, and load without this package."""
        if self.replaced_own:
            return operator.getitem, ((self.__wrapped__,), 0)
        # The new module has no attributes yet at that point, so this finds its class's method.
        return getattr, (self.module, "forward")


frames.never_compile(Attachment.__call__)
