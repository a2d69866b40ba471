import pytest

from compile_explorer.sessions.session import Session
from compile_explorer.worker.jobs.measure_job import MeasureJob
from tests.trials.toys import stack_workload


@pytest.fixture(scope="package")
def session():
    """One worker for all tests that leave it alive: starting one takes seconds."""
    with Session(stack_workload(), warm=False) as session:
        yield session


@pytest.fixture
def measured(session):
    """Like `ce.measure`, in the shared worker and with the fewest samples."""

    def measure(workload, plan, *, sampling_s=0, warm_compile=False, on_event=None):
        session.workload = workload
        return session.start(MeasureJob(plan, sampling_s, warm_compile), on_event).wait()

    return measure
