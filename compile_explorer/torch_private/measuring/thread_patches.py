"""Patches to torch that concern only the threads that ask for them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ThreadPatches(Generic[T]):
    """Jobs in the user's process may overlap, each on its thread. The last to leave takes the patches off."""

    def __init__(self, patches: Callable[[], Iterable[AbstractContextManager[Any]]]) -> None:
        self._patches = patches
        self._value: ContextVar[T | None] = ContextVar("thread_patches", default=None)
        self._lock, self._applied, self._users = threading.Lock(), ExitStack(), 0

    @property
    def value(self) -> T | None:
        """What this thread has given to `on`. A patch acts as the original does while that is None."""
        return self._value.get()

    @contextmanager
    def on(self, value: T) -> Iterator[None]:
        with self._lock:
            for patch in () if self._users else self._patches():
                self._applied.enter_context(patch)
            self._users += 1
        token = self._value.set(value)
        try:
            yield
        finally:
            self._value.reset(token)
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._applied.close()
