"""A CUDA device's own time for each step. Events are read once they are done, so the loop is never synchronised."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import torch
from torch import nn

from compile_explorer.monitoring.step import CardWait, Step
from compile_explorer.torch_private.modules import own_tensors

MOST_EVENTS = 4096
"""CUDA itself holds the host back long before it is that far ahead."""
_MOST_CALLS = 32
"""Of one step that are timed apart. The later ones count as one, with what lies between them."""
_SEARCH_EVERY_S = 1.0
_KEEPS_UP = 1.1
"""A card that was idle, and took at most this many times the host's time for a call, kept up with its launches."""


@dataclass(slots=True)
class _Marks:
    owner: Step
    device: torch.device
    events: list[Any]
    """The step's start, the start and the end of each call of the model, and the step's end."""
    own_work: list[tuple[Any, Any, bool]] = field(default_factory=list)
    """Events around the monitor's own work, and whether that was inside the model."""
    was_idle_before: bool = False
    was_idle_after_call: bool = False

    @property
    def all_events(self) -> list[Any]:
        return [*self.events, *(event for start, end, _ in self.own_work for event in (start, end))]


class CardClock:
    """It follows the current stream of the first card that holds a weight."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # Listeners to compiles hold the timeline, and keep no model alive.
        self._holder: Callable[[], nn.Module | None] = lambda: None
        self._next_search = 0.0
        self._open: _Marks | None = None
        self._waiting: deque[_Marks] = deque()
        self._free: dict[torch.device, list[Any]] = {}
        self._made = 0

    def start(self, step: Step) -> bool:
        """Whether the step runs on a card, so that the host's time is not its own."""
        if (device := self._device()) is None:
            return False
        self._open = marks = _Marks(step, device, [])
        marks.was_idle_before = _is_idle(device)
        self._mark()
        return True

    @property
    def measured_device(self) -> torch.device | None:
        """Of the open step, unless that is being captured."""
        return self._open.device if self._open else None

    def enter_call(self) -> None:
        if self._open is None or len(self._open.events) % 2 == 0:
            return
        if len(self._open.events) > 2 * _MOST_CALLS:
            self._free[self._open.device].append(self._open.events.pop())
        else:
            self._mark()

    def leave_call(self, step: Step) -> None:
        if self._open and self._open.owner is step and len(self._open.events) % 2 == 0:
            self._open.was_idle_after_call = _is_idle(self._open.device)
            self._mark()

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """The open step does not count the time for which its body leaves the card without work."""
        marks = self._open
        start = self._record() if marks and len(marks.own_work) < _MOST_CALLS else None
        try:
            yield
        finally:
            if marks and start is not None:
                if self._open is marks and (end := self._record()) is not None:
                    marks.own_work.append((start, end, len(marks.events) % 2 == 0))
                else:
                    self._free[marks.device].append(start)

    def oldest_unread(self) -> Step | None:
        return next((marks.owner for marks in self._waiting.copy()), None)

    def end(self) -> None:
        if self._open:
            self.leave_call(self._open.owner)  # Another thread may still be in the model.
        self._mark()
        if self._open:
            self._waiting.append(self._open)
        self._open = None

    def read(self) -> Iterator[tuple[Step, float, float, CardWait]]:
        """Each step that the card has finished, with its milliseconds in all and inside the model."""
        if not self._waiting or torch.cuda.is_current_stream_capturing():
            return
        while self._waiting and all(event.query() for event in reversed(self._waiting[0].all_events)):
            marks = self._waiting[0]
            first, *calls, last = marks.events
            inside = sum(start.elapsed_time(end) for start, end in zip(calls[::2], calls[1::2], strict=True))
            whole = first.elapsed_time(last)
            for start, end, is_inside in marks.own_work:
                whole -= (own_ms := start.elapsed_time(end))
                inside -= own_ms * is_inside
            # The model may have run on another stream, and so for longer than the step.
            yield marks.owner, max(whole, inside), inside, _wait(marks, inside)
            self._free[marks.device].extend(self._waiting.popleft().all_events)

    def _mark(self) -> None:
        if (marks := self._open) and (event := self._record()) is not None:
            marks.events.append(event)

    def _record(self) -> Any:
        """Where it can record no event, it gives up the open step."""
        if (marks := self._open) is None:
            return None
        free = self._free.setdefault(marks.device, [])
        # An event inside a CUDA graph has no time, and would be replayed.
        if torch.cuda.is_current_stream_capturing() or (not free and self._made >= MOST_EVENTS):
            free += marks.all_events
            self._open = None
            return None
        self._made += not free
        event = free.pop() if free else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(marks.device))
        return event

    def _device(self) -> torch.device | None:
        if not torch.cuda.is_initialized():
            return None
        if (holder := self._holder()) is not None and (device := _card_of(holder)):
            return device
        # A search goes through every module of a model that is on the host.
        if (model := self._model()) is None or monotonic() < self._next_search:
            return None
        if (holder := next(filter(_card_of, model.modules()), None)) is None:
            self._next_search = monotonic() + _SEARCH_EVERY_S
            return None
        self._holder = weakref.ref(holder)
        return _card_of(holder)


def _is_idle(device: torch.device) -> bool:
    """A stream must not be asked while it is capturing."""
    return not torch.cuda.is_current_stream_capturing() and torch.cuda.current_stream(device).query()


def _wait(marks: _Marks, call_ms: float) -> CardWait:
    """The step still has the host's `call_ms`. `generate` reads each token back, so its card always keeps up."""
    has_kept_up = marks.was_idle_before and call_ms <= _KEEPS_UP * marks.owner.call_ms
    if marks.owner.kind != "generate" and (marks.was_idle_after_call or has_kept_up):
        return "in_call"
    return "before_call" if marks.was_idle_before else ""


def _card_of(module: nn.Module) -> torch.device | None:
    return next((tensor.device for _, tensor in own_tensors(module) if tensor.is_cuda), None)
