"""At most one idle worker, which holds no model: started ahead of its session, or kept from an earlier one.

Starting one costs more than most trials.
"""

import atexit
import os
import sys
import threading

from compile_explorer.sessions.worker_process import WorkerProcess

IDLE_S = 600.0
MAX_IDLE_BYTES = 2 * 2**30
_MODEL_LIBRARY = "transformers.modeling_utils"


class _Slot:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: tuple[WorkerProcess, threading.Timer] | None = None

    @property
    def is_empty(self) -> bool:
        return self._held is None

    def swap(self, worker: WorkerProcess | None) -> WorkerProcess | None:
        timer = threading.Timer(IDLE_S, end_spare)
        timer.name, timer.daemon = "compile-explorer-spare", True
        with self._lock:
            earlier, self._held = self._held, (worker, timer) if worker else None
            if worker:
                timer.start()
        if earlier is None:
            return None
        earlier[1].cancel()
        return earlier[0]


_slot = _Slot()


def start_spare() -> None:
    """Call it ahead of importing transformers, so that the worker does the same meanwhile."""
    if _MODEL_LIBRARY not in sys.modules and _slot.is_empty:
        _replace(WorkerProcess(preload=_MODEL_LIBRARY))


def keep_as_spare(worker: WorkerProcess) -> None:
    if worker.memory_bytes() <= MAX_IDLE_BYTES:
        _replace(worker)
    else:
        worker.stop()


def take_spare() -> WorkerProcess | None:
    """One that differs from a new worker is ended."""
    worker = _slot.swap(None)
    if worker is None or (worker.is_alive and worker.is_up_to_date() and not worker.has_stale_patch()):
        return worker
    worker.stop()
    return None


@atexit.register
def end_spare() -> None:
    _replace(None)


def _replace(worker: WorkerProcess | None) -> None:
    if earlier := _slot.swap(worker):
        earlier.stop()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_slot.__init__)  # type: ignore[misc]  # It stays the parent's.
