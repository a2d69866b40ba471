"""Checks of the times and differences that a caller allows a job."""

from compile_explorer.errors import TrialError


def require_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise TrialError(f"{name} is a number of seconds, 0 or more, not {value!r:.40}.")
    return float(value)


def require_tolerance(rtol: object) -> None:
    is_number = isinstance(rtol, int | float) and not isinstance(rtol, bool) and 0 <= rtol < float("inf")
    if not (rtol is None or is_number):
        raise TrialError(f"rtol is a relative difference, 0 or more, such as 1e-3, not {rtol!r:.40}.")
