"""One trial at a time on a device, across all of a user's processes, since two would slow each other."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import filelock
import torch

FOLDER_VARIABLE = "COMPILE_EXPLORER_LOCK_DIR"
_PATIENCE_S = 0.5


def lock_folder() -> Path:
    user = hashlib.blake2s(os.fsencode(Path.home()), digest_size=4).hexdigest()
    return Path(
        os.environ.get(FOLDER_VARIABLE) or Path(tempfile.gettempdir(), f"compile-explorer-locks-{user}")
    )


def lock_name(device: torch.device) -> str:
    # Indices depend on CUDA_VISIBLE_DEVICES.
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else device.type


def device_lock(device: torch.device, while_waiting: Callable[[], None]) -> AbstractContextManager[object]:
    """Blocks, and calls `while_waiting()` twice a second. The system frees the lock of a process that dies."""

    def acquired(part: str) -> AbstractContextManager[object]:
        lock = filelock.FileLock(lock_folder() / f"{lock_name(device)}.{part}")
        while True:
            try:
                return lock.acquire(timeout=_PATIENCE_S, poll_interval=0.01)
            except filelock.Timeout:
                while_waiting()

    # Whoever waits holds the first, so a live job that lets go for a moment cannot jump the queue.
    with acquired("next"):
        return acquired("lock")
