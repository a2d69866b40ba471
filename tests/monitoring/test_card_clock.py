"""The monitor's times on a GPU. Without one, a planted card works off a queue that the test fills."""

from itertools import pairwise
from statistics import median

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.monitoring import card_clock
from compile_explorer.monitoring.digest import digest
from compile_explorer.ui.editing import editor
from compile_explorer.ui.monitor.step_plot import memory_figure, steps_figure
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

    class Stream:
        def query(self):
            assert not Card.is_capturing
            return Card.busy_until <= clock.now

    def memory(device):
        return {
            f"{name}_bytes": {"all": {"current": n * 2**30}}
            for name, n in (("allocated", 3), ("reserved", 4))
        }

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", memory)
    monkeypatch.setattr(card_clock.CardClock, "_device", lambda self: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream())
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


@pytest.mark.parametrize(
    ("card_s", "loading_s", "syncs", "waited", "said"),
    [
        (0.02, 0, False, "", None),
        (0.02, 0, True, "before_call", None),  # Only for a moment.
        (0.002, 0.02, False, "before_call", "waits for the host between calls"),
        (10e-6, 0, False, "in_call", "fewer launches help"),
    ],
)
def test_the_plot_has_both_times_and_says_when_the_card_waits(
    card, clock, card_s, loading_s, syncs, waited, said
):
    model = launching(card, card_s)
    with ce.monitor(model) as monitor:
        for _ in range(10):
            model(rows())
            clock.now = max(clock.now + loading_s, card.busy_until * syncs)
    clock.now += 1
    assert {step.card_waited for step in monitor.steps[1:]} == {waited}
    figure = steps_figure(found := digest(monitor._recorder))
    last = {series.name: series.points[-1][1] for series in figure.series if series.points[-1][0] == 9}
    step = monitor.steps[-1]
    assert (last["train (GPU)"], last["host, GPU waits" if waited else "host"]) == (
        step.device_ms,
        step.host_ms,
    )
    assert said in figure.caption if said else not figure.caption
    memory = memory_figure(found)
    assert [(series.name, series.points[0]) for series in memory.series] == [
        ("in tensors", (0, 3)),
        ("reserved", (0, 4)),
    ]


@pytest.mark.parametrize("card_s", [0.001, 0.02, 5])
def test_the_time_that_setting_a_plan_leaves_the_card_idle_is_in_no_step(card, clock, monkeypatch, card_s):
    monkeypatch.setattr(editor, "set_plan", lambda *_: setattr(clock, "now", clock.now + 0.1))
    model = launching(card, card_s)
    with ce.monitor(model) as monitor:
        for _ in range(3):
            model(rows())
            monitor.plan = ce.Plan()
    clock.now += 20
    assert [step.device_ms for step in monitor.steps] == [pytest.approx(1000 * card_s)] * 3


def test_steps_that_the_card_has_not_reached_are_summed_once_it_has(card, clock):
    model = launching(card, 0.02)
    with ce.monitor(model) as monitor, torch.no_grad():
        for _ in range(600):
            model(rows())
    clock.now += 20
    assert [(pace.steps, pace.ms) for pace in digest(monitor._recorder).paces] == [(600, 20)]


def test_an_allocator_without_counters_costs_only_the_memory_plot(card, clock, monkeypatch, caplog):
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", refuse)
    model = launching(card, 0.02)
    with ce.monitor(model) as monitor:
        for _ in range(3):
            model(rows())
            clock.now += 1
    assert [step.device_ms for step in monitor.steps] == [pytest.approx(1000, abs=1)] * 3
    assert caplog.text.count("getDeviceStats") == 1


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
