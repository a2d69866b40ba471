"""Telling the other ranks what this one has recorded.

It goes through the process group's key-value store and not through a collective, which would hang wherever one
rank has crashed or does not ask. The store also outlives `destroy_process_group`.
"""

import time
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from pydantic import TypeAdapter

from compile_explorer.monitoring.digest import Digest, digest
from compile_explorer.monitoring.guard import log
from compile_explorer.monitoring.recorder import Recorder
from compile_explorer.torch_private.watching.group_store import group_store

_EVERY_S = 10.0
_ALIKE = 1.05
_JSON = TypeAdapter(Digest)
_opened: Counter[str] = Counter()


class Ranks:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.name = weakref.ref(recorder), recorder.name
        self._last = digest(recorder)
        self._remembered: object = None
        _opened[recorder.name] += 1  # Every rank opens its monitors in the same order.
        self._key = f"compile_explorer/{recorder.name}/{_opened[recorder.name]}"
        self._store: Any = None
        self.rank, self.count = 0, 1
        self._next_step, self._next_time = 0, 0.0
        recorder.between_steps.append(self._publish_if_due)

    def remember(self) -> None:
        """For `publish` after the model is gone."""
        if (recorder := self.recorder()) is None or recorder.is_in_call:
            return
        if (progress := (recorder.timeline.count, recorder.is_closed)) != self._remembered:
            self._remembered, self._last = progress, digest(recorder)

    def publish(self, is_final: bool = False) -> Digest:
        self._join()
        if recorder := self.recorder():
            if is_final:
                recorder.keeper.try_remedies()
            self._last = digest(recorder)
        own = replace(self._last, rank=self.rank, ranks=self.count, is_final=is_final)
        if self._store:
            try:
                self._store.set(f"{self._key}/{self.rank}", _JSON.dump_json(own))
            except RuntimeError as error:
                self._lose_store(error)
        return own

    def gather(self, own: Digest, wait_s: float = 0) -> list[Digest]:
        """What each rank has last published, by rank. It waits that long for their final ones."""
        found, deadline = {own.rank: own}, time.monotonic() + wait_s
        while self._store:
            try:
                for rank in set(range(self.count)) - {own.rank}:
                    if self._store.check([key := f"{self._key}/{rank}"]):
                        found[rank] = _JSON.validate_json(self._store.get(key))
            except RuntimeError as error:
                self._lose_store(error)
            if sum(each.is_final for each in found.values()) == self.count or time.monotonic() >= deadline:
                break
            time.sleep(0.05)
        return [found[rank] for rank in sorted(found)]

    @property
    def is_cut_off(self) -> bool:
        return self.count > 1 and self._store is None

    def _publish_if_due(self) -> None:
        """Often at first, so that a short run is not missing from another rank's report."""
        steps = recorder.timeline.count if (recorder := self.recorder()) else 0
        if steps >= self._next_step or (self._store and time.monotonic() >= self._next_time):
            self._next_step, self._next_time = 2 * steps + 1, time.monotonic() + _EVERY_S
            self._join()
            if self._store:
                self.publish()

    def _join(self) -> None:
        distributed = torch.distributed
        if self.count == 1 and distributed.is_available() and distributed.is_initialized():
            self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
            self._store = group_store() if self.count > 1 else None

    def _lose_store(self, error: RuntimeError) -> None:
        self._store = None
        log.warning("Rank %d's monitor can no longer reach the other ranks: %s", self.rank, error)


def slowest(digests: Sequence[Digest]) -> Digest:
    """Ranks wait for each other, so their steps are often alike. Then the one longest in the model is."""
    paces = [(pace, each) for each in digests if (pace := each.main_pace)]
    longest = max((pace.ms for pace, _ in paces), default=0.0)
    close = [(pace.call_ms, each) for pace, each in paces if pace.ms * _ALIKE >= longest]
    return max(close, key=lambda pair: pair[0])[1] if close else digests[0]
