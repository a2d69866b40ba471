"""The plans that are on this process's models, and the monitors that follow `applied.step()`."""

import weakref
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import nn


class _Plans(weakref.WeakSet[Any]):
    revision = 0
    """Grows with each change, so that a monitor can tell at a glance."""

    def add(self, applied: Any) -> None:
        self.revision += 1
        super().add(applied)

    def discard(self, applied: Any) -> None:
        self.revision += applied in self
        super().discard(applied)


class StepFollower(Protocol):
    def explicit_step(self, model: nn.Module) -> AbstractContextManager[None]: ...


plans = _Plans()
step_followers: weakref.WeakSet[StepFollower] = weakref.WeakSet()


def reaching(model: nn.Module) -> list[Any]:
    modules = set(model.modules())
    return [applied for applied in plans if applied._reaches(modules)]
