"""Where the calls that measure run their jobs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from compile_explorer.errors import TrialError
from compile_explorer.sessions.pool import DeviceSession
from compile_explorer.sessions.ray_sessions import ray_sessions
from compile_explorer.sessions.session import Session
from compile_explorer.workloads.workload import Workload

Executor = Literal["local", "ray"]


@contextmanager
def session_for_a_call(workload: Workload, in_process: bool, time_limit_s: float) -> Iterator[Session]:
    """For a call that blocks. If that ends well, its worker serves the next."""
    with Session(workload, in_process, warm=False, time_limit_s=time_limit_s) as session:
        yield session
        session.leave_worker_for_the_next()


@contextmanager
def open_sessions(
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
