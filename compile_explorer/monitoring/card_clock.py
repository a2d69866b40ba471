"""A CUDA device's own time for each step. Events are read once they are done, so the loop is never synchronised."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any

import torch
from torch import nn

from compile_explorer.torch_private.modules import own_tensors

MOST_EVENTS = 4096
"""CUDA itself holds the host back long before it is that far ahead."""
_MOST_CALLS = 32
"""Of one step that are timed apart. The later ones count as one, with what lies between them."""
_SEARCH_EVERY_S = 1.0


@dataclass(slots=True)
class _Marks:
    owner: Any
    device: torch.device
    events: list[Any]
    """The step's start, the start and the end of each call of the model, and the step's end."""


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

    def start(self, step: Any) -> bool:
        """Whether the step runs on a card, so that the host's time is not its own."""
        if (device := self._device()) is None:
            return False
        self._open = _Marks(step, device, [])
        self._mark()
        return True

    def enter_call(self) -> None:
        if self._open is None or len(self._open.events) % 2 == 0:
            return
        if len(self._open.events) > 2 * _MOST_CALLS:
            self._free[self._open.device].append(self._open.events.pop())
        else:
            self._mark()

    def leave_call(self, step: Any) -> None:
        if self._open and self._open.owner is step and len(self._open.events) % 2 == 0:
            self._mark()

    def end(self) -> None:
        if self._open:
            self.leave_call(self._open.owner)  # Another thread may still be in the model.
        self._mark()
        if self._open:
            self._waiting.append(self._open)
        self._open = None

    def read(self) -> Iterator[tuple[Any, float, float]]:
        """Each step that the card has finished, with its milliseconds in all and inside the model."""
        if not self._waiting or torch.cuda.is_current_stream_capturing():
            return
        while self._waiting and all(event.query() for event in reversed(self._waiting[0].events)):
            marks = self._waiting.popleft()
            first, *calls, last = marks.events
            inside = sum(start.elapsed_time(end) for start, end in zip(calls[::2], calls[1::2], strict=True))
            whole = max(first.elapsed_time(last), inside)  # The model may have run on another stream.
            self._free[marks.device].extend(marks.events)
            yield marks.owner, whole, inside

    def _mark(self) -> None:
        if (marks := self._open) is None:
            return
        free = self._free.setdefault(marks.device, [])
        # An event inside a CUDA graph has no time, and would be replayed.
        if torch.cuda.is_current_stream_capturing() or (not free and self._made >= MOST_EVENTS):
            free += marks.events
            self._open = None
            return
        self._made += not free
        event = free.pop() if free else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(marks.device))
        marks.events.append(event)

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


def _card_of(module: nn.Module) -> torch.device | None:
    return next((tensor.device for _, tensor in own_tensors(module) if tensor.is_cuda), None)
