"""The copies of weights that frozen graphs and ONNX Runtime run on. Each lasts until one of its weights changes."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compile_explorer.runtime.ledger import Compiled
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.weights import writes

MOST_COPIES_IN_A_ROW = 8
_lock = threading.RLock()


@dataclass(eq=False)
class _Copy:
    value: Any
    """None once it is stale."""
    nbytes: int
    storages: frozenset[int]

    def drop(self) -> None:
        self.value, self.nbytes = None, 0


class WeightCopies:
    """Those of one plan. Graphs outlive a plan, and so hold none themselves."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, _Copy] = {}
        self._streaks: dict[str, tuple[int, int]] = {}
        """For each region: the number of the last call that made a copy, and how many in a row did."""

    def get(self, kind: Hashable, weights: Sequence[Tensor], make: Callable[[], tuple[Any, int]]) -> Any:
        """What `make` gives for the present values of `weights`. It also gives that copy's size in bytes.

        `kind` has to tell apart all else that the copy depends on, the weights' shapes and strides too.
        """
        copy = self._copies.get(_key(kind, weights))
        if copy and all(map(writes.is_untouched, weights)) and (value := copy.value) is not None:
            return value
        with _lock, torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self._checked_or_new(kind, weights, make)

    def bytes_of(self, weights: Iterable[Tensor] | None = None) -> int:
        """Of all copies, or of those made from any of these."""
        copies = list(self._copies.values())
        if copies and weights is not None:
            own = {writes.storage_id(weight) for weight in weights if type(weight.data) is Tensor}
            copies = [copy for copy in copies if not own.isdisjoint(copy.storages)]
        return sum(copy.nbytes for copy in copies)

    def clear(self) -> None:
        if self._copies:
            with _lock:
                self._copies.clear()
                writes.stop_watching_unneeded()

    def _checked_or_new(
        self, kind: Hashable, weights: Sequence[Tensor], make: Callable[[], tuple[Any, int]]
    ) -> Any:
        call, start = current.call, time.perf_counter()
        # Watched before they are read, so that no write falls in between.
        why_not = next(filter(None, map(writes.watch, weights)), "")
        key = _key(kind, weights)
        if not why_not and key in self._copies and (value := self._copies[key].value) is not None:
            return value
        value, nbytes = make()
        if nbytes:
            call.report(Compiled(time.perf_counter() - start))
            if not call.region.context.freezes:
                call.start_compiling()
            why_not = why_not or self._why_too_often(call.region)
        if why_not:
            call.region.why_no_copy = why_not
            return value
        self._copies = {known: copy for known, copy in self._copies.items() if copy.value is not None}
        copy = self._copies[key] = _Copy(value, nbytes, frozenset(map(writes.storage_id, weights)))
        for weight in weights:
            writes.depend_on(weight, copy)
        return value

    def _why_too_often(self, region: Any) -> str:
        number = sum(dict(region.ledger.calls).values())
        last, streak = self._streaks.get(region.path, (-1, 0))
        streak = streak if number == last else streak + 1 if number == last + 1 else 1
        self._streaks[region.path] = number, streak
        if streak <= MOST_COPIES_IN_A_ROW:
            return ""
        return f"before each of {streak} calls in a row, a weight was written to, or handed to code that may write"


def _key(kind: Hashable, weights: Sequence[Tensor]) -> Hashable:
    return kind, *map(writes.storage_id, weights), *map(Tensor.storage_offset, weights)
