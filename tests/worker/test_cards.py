"""Figures cover every card of a model. The cards here are fake tensors, with the driver's answers planted."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode

import compile_explorer as ce
from compile_explorer.protocol.context import Context, Mailbox, WorkerState
from compile_explorer.results.events import CardMemory
from compile_explorer.worker.stepping.memory import peak_memory_bytes
from compile_explorer.workloads.clocks import Stopwatch
from compile_explorer.workloads.subject import Subject

GIB = 2**30
CARDS = (torch.device("cuda", 1), torch.device("cuda", 0))


@pytest.fixture
def waited(monkeypatch):
    waited = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    return waited


@pytest.fixture
def subject(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ((70 + device.index) * GIB, 80 * GIB))
    model, mode = nn.Module(), FakeTensorMode()
    for index, device in enumerate([*CARDS, CARDS[0], torch.device("cpu")]):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            model.register_buffer(f"part_{index}", FakeTensor(mode, torch.empty(256, device="meta"), device))
    return Subject(ce.Workload(nn.Identity(), torch.ones(1)), model, (0,), (), CARDS[0])


def test_a_job_reports_the_names_and_memory_of_all_its_cards(subject):
    events = []
    context = Context(WorkerState(False, subject), Mailbox(), events.append)
    context.check_cancelled()
    context.check_cancelled()
    assert [event for event in events if isinstance(event, CardMemory)] == [
        CardMemory("2 × Card", 19 * GIB, 160 * GIB)
    ]


def test_peak_memory_adds_up_the_cards(subject, waited, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.accelerator, "memory_allocated", lambda device: 100)
    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", lambda device: 110 + device.index)
    context = Context(WorkerState(False, subject), Mailbox(), lambda event: None)
    steps = SimpleNamespace(
        subject=subject, model=subject.model, context=context, batches=[0], optimizer=None, run=abs
    )
    assert peak_memory_bytes(steps) == 10 + 11 + 3 * 1024
    assert waited == [*CARDS, *CARDS]


def test_the_stopwatch_waits_for_every_card_on_both_sides(waited):
    cards = torch.device("xpu", 0), torch.device("xpu", 1)
    Stopwatch(*cards).read_ms()
    assert (waited.count(cards[0]), waited.count(cards[1])) == (2, 2)
