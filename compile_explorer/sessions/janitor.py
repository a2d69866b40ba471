"""Ends a worker, its compilers and its files. Run as a script, it does so when its standard input closes.

That happens however the kernel ends. It is a process of its own because a hung worker may hold the GIL,
and it imports nothing of this package, so that it starts at once.
"""

import os
import shutil
import signal
import sys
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


if __name__ == "__main__":
    try:
        watched = psutil.Process(int(sys.argv[1]))
    except psutil.NoSuchProcess:
        sys.stdin.buffer.read()
        shutil.rmtree(sys.argv[2], ignore_errors=True)
    else:
        sys.stdin.buffer.read()
        clean_up(watched, sys.argv[2])
