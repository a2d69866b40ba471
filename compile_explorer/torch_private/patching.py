"""Patches that last longer than one compile. Those inside a compile need no more than Dynamo's own lock."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Patches = Callable[[], Iterable[AbstractContextManager[Any]]]


@contextmanager
def replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    """If the user has put something over it meanwhile, that stays."""
    was_own, usual = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            if was_own:
                setattr(owner, name, usual)
            else:
                delattr(owner, name)


class SharedPatches:
    """The first to enter puts them on, and the last to leave takes them off, from any thread and in any order."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._lock = threading.RLock()  # The garbage collector may make a holder leave at any point.
        self._applied, self._holders = ExitStack(), 0

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            with self._lock:
                self._holders += 1
                for patch in self._patches() if self._holders == 1 else ():
                    self._applied.enter_context(patch)
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._applied.close()


class ThreadPatches(Generic[T]):
    """Shared patches that concern only the threads that ask for them."""

    def __init__(self, patches: Patches) -> None:
        self._shared = SharedPatches(patches)
        self._value: ContextVar[T | None] = ContextVar("thread_patches", default=None)

    @property
    def value(self) -> T | None:
        """What this thread has given to `on`. A patch acts as the original does while that is None."""
        return self._value.get()

    @contextmanager
    def on(self, value: T) -> Iterator[None]:
        with self._shared.held():
            token = self._value.set(value)
            try:
                yield
            finally:
                self._value.reset(token)
