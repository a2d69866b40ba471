"""Checks of the times that a caller allows a job."""

from compile_explorer.errors import TrialError


def require_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise TrialError(f"{name} is a number of seconds, 0 or more, not {value!r:.40}.")
    return float(value)
