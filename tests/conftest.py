import gc
import sys

import pytest
from hypothesis import settings

from compile_explorer.sessions.session import Session
from compile_explorer.worker.jobs.measure_job import MeasureJob
from tests import planted
from tests.toys import stack_workload

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Going through all that torch and transformers import, again and again, would take a tenth of the time."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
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


@pytest.fixture
def planted_clock(monkeypatch):
    """Steps in this process take exactly what `tests.planted` gives them."""
    clock = planted.Clock()
    monkeypatch.setattr(planted, "clock", clock)
    monkeypatch.setattr("compile_explorer.workloads.clocks.time", clock)


@pytest.fixture
def recorder(monkeypatch):
    """`backend="cudagraphs"` then records and replays on the CPU, in this process."""
    from tests.runtime.recorder import install

    return install(monkeypatch)


@pytest.fixture(autouse=True)
def _torchs_own_functions_are_listed():
    """A process group empties Dynamo's list. Filled under a test's patch, it would lack the original ever after."""
    if rules := sys.modules.get("torch._dynamo.trace_rules"):
        rules.get_torch_obj_rule_map()
