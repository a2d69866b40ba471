"""The kernel's end of one worker: its process, its pipes and its private folder.

It is a new interpreter, since Windows has no `fork`, and on macOS or with CUDA that is unsafe.
"""

import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import IO, Any, cast

import psutil

from compile_explorer.errors import TrialError
from compile_explorer.protocol.device_lock import FOLDER_VARIABLE, lock_folder
from compile_explorer.protocol.imported_code import Catalogue, Place
from compile_explorer.protocol.patches import identity_at
from compile_explorer.protocol.user_code import is_installed
from compile_explorer.sessions import worker_watchdog

# The pipes are moved aside before any import, so that nothing printed or read can disturb them.
_BOOTSTRAP = """\
import gc, os, sys
gc.disable()  # Until `serve` has its imports.
pipes = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:] = sys.argv[2:]
from compile_explorer.worker.serving import serve
serve(*pipes, preload=sys.argv[1])
"""
_LOG_TAIL_BYTES = 2**16
_PRIVATE_FOLDERS = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def search_path() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]


class WorkerProcess:
    def __init__(self, preload: str = "") -> None:
        """`preload` names a module to import while it waits for its first job."""
        self._started, self._conditions = time.time(), _conditions()
        self.folder = Path(tempfile.mkdtemp(prefix="compile-explorer-"))
        self.messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        """What the worker has sent. None follows the last message."""
        self._logged_bytes = 0
        self.code: Catalogue = {}
        """What it has imported for its workload, as that is without patches."""
        self.patched: dict[Place, tuple[int, str]] = {}
        """The patches that it has ever run under, by their identity in this process."""
        environment = os.environ | dict.fromkeys(_PRIVATE_FOLDERS, str(self.folder))
        environment |= {FOLDER_VARIABLE: str(lock_folder()), "PYTHONFAULTHANDLER": "1"}
        environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # They would bury the cause of a crash in the log.
        try:
            with (self.folder / "worker.log").open("wb") as log:
                command = ["-c", _BOOTSTRAP, preload, *search_path()]
                self._process = _python(command, stdout=subprocess.PIPE, stderr=log, env=environment)
        except OSError:
            shutil.rmtree(self.folder)
            raise
        self.pid = self._process.pid
        self._handle = psutil.Process(self.pid)
        self._watchdog = _python(
            [worker_watchdog.__file__, str(self.pid), str(self.folder), str(os.getpid())],
            stdout=subprocess.DEVNULL,
        )
        threading.Thread(target=self._read, name="compile-explorer-pipe", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def is_up_to_date(self) -> bool:
        """Whether a new worker would start in the same environment, and import the same code."""
        files = [
            vars(module).get("__file__")
            for module in list(sys.modules.values())
            if isinstance(module, ModuleType)
        ]
        # Installing a library changes its folder, so only the user's own files are looked at one by one.
        own = [file for file in files if isinstance(file, str) and not is_installed(file)]
        libraries = [folder for folder in sys.path if is_installed(folder)]
        return self._conditions == _conditions() and not any(map(self._has_changed, own + libraries))

    def has_stale_patch(self) -> bool:
        """A module that it imported meanwhile, or Dynamo's tables, may hold on to a patch that is gone here."""
        return any(identity_at(place) != identity for place, identity in self.patched.items())

    def memory_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return self._handle.memory_info().rss
        return 0

    def send(self, *message: object) -> None:
        pipe = cast(IO[bytes], self._process.stdin)
        # If the worker has died, the end of `messages` tells.
        with suppress(OSError):
            pickle.dump(message, pipe)
            pipe.flush()

    def pass_on_torch_logs(self) -> None:
        """With `TORCH_LOGS` set, what the worker has printed since the last call goes to our own stderr."""
        if os.environ.get("TORCH_LOGS"):
            with (self.folder / "worker.log").open("rb") as log:
                log.seek(self._logged_bytes)
                self._logged_bytes += len(printed := log.read())
            sys.stderr.write(printed.decode(errors="replace"))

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
        worker_watchdog.clean_up(self._handle, str(self.folder))
        self._watchdog.kill()
        for process in (self._watchdog, self._process):
            process.wait()
            with suppress(OSError):
                cast(IO[bytes], process.stdin).close()

    def _has_changed(self, path: str) -> bool:
        with suppress(OSError):
            return Path(path).stat().st_mtime >= self._started
        return False

    def _read(self) -> None:
        with cast(IO[bytes], self._process.stdout) as pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self.messages.put(pickle.load(pipe))
        self.messages.put(None)


def _conditions() -> tuple[Any, ...]:
    variables = {name: value for name, value in os.environ.items() if name not in _PRIVATE_FOLDERS}
    return variables, tempfile.gettempdir()


def _python(arguments: list[str], **keywords: Any) -> "subprocess.Popen[bytes]":
    """In a process group of its own, which an interrupt of the kernel does not reach."""
    if sys.platform == "win32":
        keywords["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    else:
        keywords["start_new_session"] = True
    return subprocess.Popen([sys.executable, "-P", *arguments], stdin=subprocess.PIPE, **keywords)
