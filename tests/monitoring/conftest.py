import logging

import pytest

from compile_explorer.monitoring import recorder


@pytest.fixture(autouse=True)
def _no_hidden_fault(caplog, request):
    """A monitor only logs its own faults, so a test would not notice them."""
    yield
    for each in list(recorder._open):
        each.close()
    faults = [
        r for r in caplog.get_records("call") if r.name == "compile_explorer" and r.levelno >= logging.ERROR
    ]
    assert bool(faults) == ("fault" in request.node.name), [r.exc_text or r.message for r in faults]


@pytest.fixture
def clock(monkeypatch):
    """The monitor's time, in seconds. It passes only when a test adds to `now`."""

    class Clock:
        now = 0.0

    monkeypatch.setattr(recorder, "perf_counter", lambda: Clock.now)
    return Clock
