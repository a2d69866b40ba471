"""Where an `executor=` runs its jobs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from compile_explorer.errors import TrialError
from compile_explorer.sessions.pool import Lane
from compile_explorer.sessions.ray_lanes import ray_lanes
from compile_explorer.sessions.session import Session
from compile_explorer.workloads.workload import Workload

Executor = Literal["local", "ray"]


@contextmanager
def open_lanes(
    workload: Workload, executor: Executor, in_process: bool, time_limit_s: float
) -> Iterator[Sequence[Lane]]:
    if executor == "local":
        with Session(workload, in_process, warm=False, time_limit_s=time_limit_s) as session:
            yield [session]
    elif executor != "ray":
        raise TrialError(f'executor is "local" or "ray", not {executor!r:.40}.')
    elif in_process:
        raise TrialError('executor="ray" measures in other processes, so leave out in_process=True.')
    else:
        with ray_lanes(workload, time_limit_s) as lanes:
            yield lanes
