"""The processor time that a kernel spends on a part of the widget. The benchmarks import this in their kernel."""

import time
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython


class DrawingTime:
    """Of the functions that it has wrapped, and of the thread that sends all the kernel's messages."""

    def __init__(self) -> None:
        shell: Any = get_ipython()
        self._sender = time.pthread_getcpuclockid(shell.kernel.iopub_thread.thread.ident)
        self._seconds = -time.clock_gettime(self._sender)

    def wrapped(self, function: Callable[..., None]) -> Callable[..., None]:
        def timed(*args: Any) -> None:
            started = time.thread_time()
            function(*args)
            self._seconds += time.thread_time() - started

        return timed

    def seconds(self) -> float:
        return self._seconds + time.clock_gettime(self._sender)
