"""A fault of the monitor's is reported, and never raised into the program that it watches."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

log = logging.getLogger("compile_explorer")


def never_raising(function: Callable[..., None]) -> Callable[..., None]:
    @wraps(function)
    def guarded(*args: Any) -> None:
        try:
            function(*args)
        except Exception:
            log.exception("The monitor missed a compile. Your program goes on.")

    return guarded
