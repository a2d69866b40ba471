"""Every error and warning of this package. Each message says what was wrong and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches


class ExplorerError(Exception):
    """Base class of every error that compile_explorer raises."""


class ModelError(ExplorerError):
    """The model is no module, cannot be loaded, or cannot take a plan."""


class SelectorError(ExplorerError):
    """A selector is malformed, or names nothing in the model."""


class PlanError(ExplorerError):
    """A plan's settings or file are invalid."""


class BackendError(ExplorerError):
    """A backend is unknown or unavailable, or rejects its mode or options."""


class CompileError(ExplorerError):
    """A region with `on_error="raise"` could not run compiled."""


class RecipeError(ExplorerError):
    """Another system's configuration cannot be read into a plan."""


class FileError(ExplorerError):
    """A file cannot be read or written, is damaged, or is past a limit."""


class WorkloadError(ExplorerError):
    """A workload is described wrongly, or the model rejects its inputs."""


class TrialError(ExplorerError):
    """A trial could not finish."""


class Cancelled(TrialError):
    """A trial was cancelled."""


class StillRunning(TrialError, TimeoutError):
    """A wait ran out before the trial ended. The trial goes on."""


class CheckFailed(ExplorerError, AssertionError):
    """`require()` was called on a report that is not ok."""


class ExplorerWarning(UserWarning):
    """Something runs differently from what was asked for."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the entries of `known` nearest to `word`; empty if there are none."""
    nearest = get_close_matches(word[:200], list(known), n=3, cutoff=0.0)
    return f"Nearest: {', '.join(map(repr, nearest))}." if nearest else ""
