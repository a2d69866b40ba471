"""Copying a function of `functools.cache` or `lru_cache` with its results, which may be the user's optimizer."""

import gc
import inspect
from collections.abc import Callable
from functools import cache, lru_cache, update_wrapper
from types import FunctionType
from typing import Any

from compile_explorer.protocol.user_code import is_users

Call = tuple[tuple[Any, ...], dict[str, Any], Any]
"""Arguments, keyword arguments, and the result."""

_CACHED = type(cache(len))


def is_cached_function(value: object) -> bool:
    return type(value) is _CACHED


def caches_users_code(cached: Any) -> bool:
    inner = inspect.unwrap(cached)
    return isinstance(inner, FunctionType | type) and is_users(inner)


def cached_calls(cached: Any) -> list[Call]:
    """Python shows them only to the garbage collector."""
    count, parameters = cached.cache_info().currsize, cached.cache_parameters()
    if not count:
        return []
    held = gc.get_referents(cached)
    if parameters["maxsize"] is None:
        entries = list(next(part for part in held if type(part) is dict and part is not vars(cached)).items())
    else:  # After its own type come the key, the result and the type of each entry.
        entries = list(zip(held[1::3], held[2::3], strict=False))[:count]
    mark = next(part for part in reversed(held) if type(part) is object)
    return [(*_arguments(key, mark, parameters["typed"]), result) for key, result in entries]


def reduce_cached_function(cached: Any) -> tuple[Any, ...]:
    """It is filled afterwards, since a result may lead back to it."""
    arguments = (cached.__wrapped__, cached.cache_parameters())
    return _new, arguments, (cached_calls(cached),), None, None, _fill


def _arguments(key: Any, mark: object, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key has the arguments, then `mark` and each keyword with its value, then the types of all values."""
    if type(key) is not tuple:
        return (key,), {}
    at = next((index for index, part in enumerate(key) if part is mark), None)
    if at is None:
        return key[: len(key) // 2] if is_typed else key, {}
    count = (len(key) - 2 * at - 1) // 3 if is_typed else (len(key) - at - 1) // 2
    pairs = key[at + 1 : at + 1 + 2 * count]
    return key[:at], dict(zip(pairs[::2], pairs[1::2], strict=True))


def _new(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    known: list[Any] = []

    def call(*args: Any, **kwargs: Any) -> Any:
        return known[0] if known else function(*args, **kwargs)

    cached: Any = update_wrapper(lru_cache(**parameters)(call), function, updated=())
    cached._known_result = known
    return cached


def _fill(cached: Any, state: tuple[list[Call]]) -> None:
    for args, kwargs, result in state[0]:
        cached._known_result[:] = [result]
        cached(*args, **kwargs)
    cached._known_result.clear()
