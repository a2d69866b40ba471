"""The kernel's end of one worker: its process, its pipes and its private folder."""

import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

import psutil

from compile_explorer.errors import TrialError
from compile_explorer.protocol.device_lock import FOLDER_VARIABLE, lock_folder
from compile_explorer.sessions import janitor

# The pipes are moved aside before any import, so that nothing printed or read can disturb them.
_BOOTSTRAP = """\
import os, sys
pipes = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:] = sys.argv[1:]
from compile_explorer.worker.serving import serve
serve(*pipes)
"""
_LOG_TAIL_BYTES = 2**16


def search_path() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]


class WorkerProcess:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="compile-explorer-"))
        self.messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        """What the worker has sent. None follows the last message."""
        private = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        environment = os.environ | dict.fromkeys(private, str(self.folder))
        environment |= {FOLDER_VARIABLE: str(lock_folder()), "PYTHONFAULTHANDLER": "1"}
        environment |= {
            "HF_HUB_DISABLE_PROGRESS_BARS": "1"
        }  # They would bury the cause of a crash in the log.
        try:
            with (self.folder / "worker.log").open("wb") as log:
                command = ["-c", _BOOTSTRAP, *search_path()]
                self._process = _python(command, stdout=subprocess.PIPE, stderr=log, env=environment)
        except OSError:
            shutil.rmtree(self.folder)
            raise
        self.pid = self._process.pid
        self._handle = psutil.Process(self.pid)
        self._janitor = _python(
            [janitor.__file__, str(self.pid), str(self.folder)], stdout=subprocess.DEVNULL
        )
        threading.Thread(target=self._read, name="compile-explorer-pipe", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, *message: object) -> None:
        pipe = cast(IO[bytes], self._process.stdin)
        # If the worker has died, the end of `messages` tells.
        with suppress(OSError):
            pickle.dump(message, pipe)
            pipe.flush()

    def death(self) -> TrialError:
        """Why the worker ended, with the last that it printed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        code = self._process.returncode or 0
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        cause = "That is often the system ending it for lack of memory. " if code == -9 else ""
        error = TrialError(
            f"The worker process died ({how}). {cause}Earlier results are kept, and the next trial starts a "
            "new worker. If it happens again, try a smaller batch or another backend."
        )
        with suppress(OSError), (self.folder / "worker.log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            # A crash's traceback is long, and starts with the place that matters.
            before, heading, traceback = log.read().decode(errors="replace").partition("Fatal Python error")
            error.add_note(f"Its last output:\n{before[-1500:]}{heading}{traceback[:2500]}")
        return error

    def stop(self) -> None:
        janitor.clean_up(self._handle, str(self.folder))
        self._janitor.kill()
        for process in (self._janitor, self._process):
            process.wait()
            with suppress(OSError):
                cast(IO[bytes], process.stdin).close()

    def _read(self) -> None:
        with cast(IO[bytes], self._process.stdout) as pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self.messages.put(pickle.load(pipe))
        self.messages.put(None)


def _python(arguments: list[str], **keywords: Any) -> "subprocess.Popen[bytes]":
    """In a process group of its own, which an interrupt of the kernel does not reach."""
    if sys.platform == "win32":
        keywords["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    else:
        keywords["start_new_session"] = True
    return subprocess.Popen([sys.executable, "-P", *arguments], stdin=subprocess.PIPE, **keywords)
