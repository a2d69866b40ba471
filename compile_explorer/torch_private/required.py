"""For the `check()` by which each user of private names tells `support.py` whether it can work."""

from collections.abc import Iterable
from pkgutil import resolve_name


def require_names(names: Iterable[str]) -> None:
    """For names that are only read later, in the middle of a user's call."""
    for name in names:
        resolve_name(name)


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
