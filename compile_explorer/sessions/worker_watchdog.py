"""Ends a worker, its compilers and its files. Run as a script, it does so when the kernel has ended.

It is a process of its own because a hung worker may hold the GIL, and it imports nothing of this package, so
that it starts at once.
"""

import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil


def clean_up(worker: psutil.Process, folder: str) -> None:
    family = [worker]
    with suppress(psutil.Error):
        worker.suspend()  # So that it starts no compiler while we list them.
        family += worker.children(recursive=True)
    # The children of a worker that crashed can only be found by their process group, which Windows lacks.
    if sys.platform != "win32" and (worker.is_running() or not psutil.pid_exists(worker.pid)):
        with suppress(OSError):
            os.killpg(worker.pid, signal.SIGKILL)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while any(map(_is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.005)
    shutil.rmtree(folder, ignore_errors=True)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _wait_for_end_of(kernel_pid: int) -> None:
    """The end of our input tells at once, unless a fork of the kernel still holds that pipe."""
    reader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    reader.start()
    with suppress(psutil.NoSuchProcess):
        kernel = psutil.Process(kernel_pid)
        while reader.is_alive() and _is_alive(kernel):
            reader.join(0.5)


if __name__ == "__main__":
    try:
        watched = psutil.Process(int(sys.argv[1]))
    except psutil.NoSuchProcess:
        _wait_for_end_of(int(sys.argv[3]))
        shutil.rmtree(sys.argv[2], ignore_errors=True)
    else:
        _wait_for_end_of(int(sys.argv[3]))
        clean_up(watched, sys.argv[2])
