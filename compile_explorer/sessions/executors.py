"""Where the calls that measure run their jobs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, TypeVar

from compile_explorer.errors import TrialError
from compile_explorer.protocol.context import Job
from compile_explorer.sessions.pool import DeviceSession, Pool, start_on
from compile_explorer.sessions.progress import shown_progress
from compile_explorer.sessions.ray_sessions import ray_sessions
from compile_explorer.sessions.session import session_for_a_call
from compile_explorer.workloads.workload import Workload

T = TypeVar("T")
Executor = Literal["local", "ray"]


def run_job(job: Job[T], workload: Workload, progress: bool, in_process: bool, time_limit_s: float) -> T:
    """Block until `job` has ended. Its notices become warnings at the line that called our caller."""
    with (
        shown_progress(progress, stacklevel=5) as show,
        session_for_a_call(workload, in_process, time_limit_s) as session,
    ):
        return session.start(job, show).wait()


def run_on_pool(
    work: Callable[[Pool], T],
    workload: Workload,
    executor: Executor,
    progress: bool,
    in_process: bool,
    time_limit_s: float,
) -> T:
    """Like `run_job`, for several jobs. Ctrl-C, or a notebook's stop button, ends `work` with what it has so far."""
    with (
        shown_progress(progress, stacklevel=5) as show,
        _open_sessions(workload, executor, in_process, time_limit_s) as sessions,
    ):
        run = start_on(sessions, work, show)
        try:
            return run.wait()
        except KeyboardInterrupt:
            run.cancel()
            return run.wait()


@contextmanager
def _open_sessions(
    workload: Workload, executor: Executor, in_process: bool, time_limit_s: float
) -> Iterator[Sequence[DeviceSession]]:
    if executor == "local":
        with session_for_a_call(workload, in_process, time_limit_s) as session:
            yield [session]
    elif executor != "ray":
        raise TrialError(f'executor is "local" or "ray", not {executor!r:.40}.')
    elif in_process:
        raise TrialError('executor="ray" measures in other processes, so leave out in_process=True.')
    else:
        with ray_sessions(workload, time_limit_s) as sessions:
            yield sessions
