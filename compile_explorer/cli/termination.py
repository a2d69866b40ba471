"""Writing a report before SIGTERM ends the process, unseen by the script that runs in it.

Our handler is installed only while the script wants SIGTERM's default action, and `signal` shows it as `SIG_DFL`.
Python runs a handler only when the main thread returns from C code. So faulthandler also tells a watchdog process
of the signal at once, and that wakes a thread of ours.
"""

import _signal
import _thread
import ctypes
import faulthandler
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from compile_explorer.cli import watchdog
from compile_explorer.monitoring.guard import log
from compile_explorer.torch_private.enclosing import never_compile

_WAIT_FOR_MAIN_THREAD_S = 0.5
_set_handler, _get_handler = _signal.signal, _signal.getsignal


class Termination:
    """In its body, `report` is called before SIGTERM's default action. Windows has no such moment."""

    def __init__(self, report: Callable[[], object]) -> None:
        self._report = report
        self._handler = self._terminate  # One object, to know it again.
        self._lock = threading.RLock()
        self._before_fork = threading.local()
        self._is_on = self._is_reporting = self._has_come = False

    def __enter__(self) -> Self:
        if sys.platform == "win32":
            return self
        never_compile(Termination._terminate)  # SIGTERM may come in the middle of a compiled call.
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-I", "-S", watchdog.__file__, str(os.getpid())]
            quiet = subprocess.DEVNULL
            subprocess.run(
                command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, start_new_session=True, check=True
            )
        # The thread takes none of the script's signals, and is not among those that the script may join.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(self._wait_for_watchdog, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._is_on = True
        if _get_handler(signal.SIGTERM) == signal.SIG_DFL:
            self._set(signal.SIGTERM, _signal.SIG_DFL)
        _signal.signal, _signal.getsignal = self._set, self._get
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._in_child)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_on:
            self._socket.shutdown(socket.SHUT_RD)  # It ends the thread.
            self._switch_off()
        if self._has_come:
            _die()

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """For the last report: SIGTERM waits for it, and writes no other."""
        with self._lock:
            self._is_reporting = True
            yield

    def _get(self, number: int, /) -> Any:
        handler = _get_handler(number)
        return _signal.SIG_DFL if handler is self._handler else handler

    def _set(self, number: int, handler: Any, /) -> Any:
        if self._is_on and number == signal.SIGTERM and handler is _signal.SIG_DFL:
            handler = self._handler
        if (previous := _set_handler(number, handler)) is self._handler:
            faulthandler.unregister(number)
            _set_handler(number, handler)  # That has put back what it found.
        if handler is self._handler:
            faulthandler.register(number, self._socket, all_threads=False, chain=True)
        return _signal.SIG_DFL if previous is self._handler else previous

    def _switch_off(self) -> None:
        self._is_on = False
        _signal.signal, _signal.getsignal = _set_handler, _get_handler
        if _get_handler(signal.SIGTERM) is self._handler:
            self._set(signal.SIGTERM, _signal.SIG_DFL)
        self._socket.close()

    def _block(self) -> None:
        """A child that is terminated at once must not meet our handler."""
        self._before_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._before_fork.mask)

    def _in_child(self) -> None:
        self._has_come, self._lock = False, threading.RLock()
        if self._is_on:
            self._switch_off()
        self._unblock()

    def _wait_for_watchdog(self) -> None:
        try:
            if not self._socket.recv(1):
                return
            self._socket.sendall(watchdog.ANSWER)
        except OSError:
            return  # The script has ended, or has closed every file. The handler alone is left.
        # The main thread goes first, since it may hold a lock that the report needs.
        time.sleep(_WAIT_FOR_MAIN_THREAD_S)
        self._terminate()

    def _terminate(self, *_: object) -> None:
        self._has_come = True
        with self._lock:
            if not self._is_reporting:
                self._is_reporting = True
                try:
                    self._report()
                except Exception:
                    log.exception("The report could not be written after SIGTERM.")
                finally:
                    _die()


def _die() -> None:
    """From any thread. It returns only in a container's first process, which ignores SIGTERM by default."""
    ctypes.pythonapi.PyOS_setsig(signal.SIGTERM.value, None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)
