"""Turning whatever went wrong in a job into an error that says what to do."""

import errno
import traceback
from collections.abc import Iterator

from compile_explorer.errors import ExplorerError, TrialError
from compile_explorer.runtime.graph import is_out_of_memory
from compile_explorer.workloads.named.libraries import missing_library

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explained(error: BaseException) -> ExplorerError:
    """The result holds no frames, so it can be pickled and keeps no tensor alive."""
    if isinstance(error, ExplorerError):
        result = type(error)(*error.args)
    elif ran_out_of_memory(error):
        result = TrialError(
            f"The trial ran out of memory: {summary(error)}\nUse a smaller batch or dtype, or free the memory "
            "that other programs hold. The next trial starts afresh."
        )
    elif no_room := full_disk(error):
        result = no_room
    elif advice := missing_library(error):
        result = TrialError(f"The trial failed: {advice}")
    else:
        result = TrialError(
            f"The trial failed: {summary(error)}\nThe traceback in this error's notes shows where."
        )
    if origin := error.__cause__ if isinstance(error, ExplorerError) else error:
        result.add_note("".join(traceback.format_exception(origin)))
    return result


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip():.600}"


def ran_out_of_memory(error: BaseException) -> bool:
    return any(map(is_out_of_memory, _chain(error)))


def full_disk(error: BaseException) -> TrialError | None:
    """The error to raise, if a full disk is the cause."""
    for cause in _chain(error):
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
            return TrialError(
                f"There is no room in the temporary folder ({cause.strerror}). Free some disk space, or start "
                "Python with TMPDIR set to a folder on another disk."
            )
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
