"""The monitor's times on a GPU. Without one, a planted card works off a queue that the test fills."""

from itertools import pairwise
from statistics import median

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.monitoring import card_clock
from tests.models import DEVICE
from tests.toys import rows, stack

on_a_card = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")


@pytest.fixture
def card(monkeypatch, clock):
    class Card:
        busy_until = 0.0
        is_capturing = False
        events = 0

        @classmethod
        def launch(cls, seconds):
            cls.busy_until = max(cls.busy_until, clock.now) + seconds
            clock.now += 50e-6

    class Event:
        def __init__(self, enable_timing):
            Card.events += 1

        def record(self, stream):
            assert not Card.is_capturing
            self.time = max(Card.busy_until, clock.now)

        def query(self):
            assert not Card.is_capturing
            return self.time <= clock.now

        def elapsed_time(self, later):
            assert later.query()
            return 1000 * (later.time - self.time)

    monkeypatch.setattr(card_clock.CardClock, "_device", lambda self: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: Card.is_capturing)
    return Card


def launching(card, seconds):
    model = stack()
    model[0].register_forward_hook(lambda *_: card.launch(seconds))
    return model


def test_queued_steps_get_the_cards_time_once_it_has_finished_them(card, clock):
    model = launching(card, 0.02)
    with ce.monitor(model) as monitor:
        for _ in range(10):
            model(rows())
            card.launch(0.01)
    assert {step.device_ms for step in monitor.steps} == {None}
    assert "a step" not in repr(monitor)
    clock.now += 1
    found = [(step.ms, step.device_ms, step.call_ms, step.host_ms) for step in monitor.steps]
    assert found == [pytest.approx((30, 30, 20, 0.1))] * 10
    assert "30 ms a step" in repr(monitor)


def test_waiting_for_the_card_is_no_pause(card, clock):
    model = launching(card, 0.5)
    with ce.monitor(model) as monitor:
        for index in range(12):
            model(rows())
            if index % 6 == 5:
                clock.now = card.busy_until  # As loss.item() does.
    assert [(step.ms, step.paused) for step in monitor.steps] == [(pytest.approx(500), False)] * 12


def test_events_are_bounded_and_none_is_recorded_under_capture(card, clock, monkeypatch):
    monkeypatch.setattr(card_clock, "MOST_EVENTS", 8)
    model = launching(card, 0.02)
    with ce.monitor(model) as monitor:
        for index in range(9):
            card.is_capturing = index == 6
            clock.now += index == 5
            model(rows())
    clock.now += 1
    assert [step.index for step in monitor.steps if step.is_ordinary] == [0, 1, 7, 8]
    assert card.events == 8


def test_an_explicit_step_sums_its_calls(card, clock):
    model = launching(card, 0.001)
    applied = ce.apply(model, ce.Plan())
    with ce.monitor(model) as monitor, applied.step():
        for _ in range(100):
            model(rows())
        card.launch(0.05)
    clock.now += 1
    assert [(step.ms, step.call_ms) for step in monitor.steps] == [pytest.approx((150, 100))]
    assert card.events < 100


@pytest.mark.gpu
@on_a_card
@torch.no_grad()
def test_a_real_card_is_not_waited_for_and_its_times_are_those_of_other_events():
    model, x = nn.Linear(8, 8).cuda(), torch.ones(8, device="cuda")
    model(x)
    model.register_forward_hook(lambda *_: torch.cuda._sleep(50_000_000))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(20)]
    with ce.monitor(model) as monitor:
        for event in events:
            event.record()
            model(x)
    assert not events[-1].query()
    torch.cuda.synchronize()
    own = median(start.elapsed_time(end) for start, end in pairwise(events))
    assert median(step.ms for step in monitor.steps) == pytest.approx(own, rel=0.05)


@pytest.mark.gpu
@on_a_card
@torch.no_grad()
def test_a_watched_model_can_be_captured_by_hand():
    model, x, graph = nn.Linear(8, 8).cuda(), torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with ce.monitor(model) as monitor:
        for _ in range(3):
            model(x)
        with torch.cuda.graph(graph):
            output = model(x)
        x.mul_(2)
        graph.replay()
        torch.testing.assert_close(output, model(x))
    torch.cuda.synchronize()
    assert [step.device_ms is not None for step in monitor.steps] == [True, True, False, False, True]
