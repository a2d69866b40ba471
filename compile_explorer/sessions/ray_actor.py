"""The far end of `executor="ray"`: a session on one device, which its caller polls."""

import os
import queue
import socket
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from compile_explorer.errors import ExplorerError
from compile_explorer.protocol.context import Outcome
from compile_explorer.protocol.transfer import JobPickler, read_workload
from compile_explorer.results.events import Event, Finished, Notice, Progress
from compile_explorer.results.result import Result
from compile_explorer.runtime.backends import default_device
from compile_explorer.sessions.run import Run
from compile_explorer.sessions.session import Session
from compile_explorer.torch_private.measuring.trials import compiler_configs


class DeviceActor:
    """Trials run in the session's own worker, so a crash or a Cancel costs the actor nothing."""

    def __init__(self, workload: bytes, search_path: list[str], time_limit_s: float) -> None:
        sys.path += [path for path in search_path if path not in sys.path]
        self._packed, self._time_limit_s = workload, time_limit_s
        self._folder = tempfile.TemporaryDirectory(prefix="compile-explorer-", ignore_cleanup_errors=True)
        self._session: Session | None = None
        self._run: Run[Any] | None = None
        self._pickler = JobPickler(in_worker=True)
        self._events: queue.SimpleQueue[Event | Outcome] = queue.SimpleQueue()

    def start(self, message: bytes) -> None:
        self._pickler, self._run = JobPickler(in_worker=True), None
        try:
            job, settings = self._pickler.loads(message)
            settings.set_globals()
            self._session = self._session or self._open()
            with compiler_configs(settings.compiler_configs):
                self._run = self._session.start(job, self._events.put)
        except ExplorerError as error:
            self._events.put(Outcome(error=error))

    def poll(self, cancel: bool) -> bytes:
        """The events since the last call. An `Outcome` is the last of a job."""
        if cancel and self._run:
            self._run.cancel()
        events = [self._events.get() for _ in range(self._events.qsize())]
        events = [self._outcome() if isinstance(event, Finished) else event for event in events]
        return self._pickler.dumps(
            [event for event in events if isinstance(event, Progress | Notice | Outcome)]
        )

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._folder.cleanup()

    def _open(self) -> Session:
        file = Path(self._folder.name, "workload.pt")
        file.write_bytes(self._packed)
        # Ray shows an actor its own GPU only, as number 0.
        device = torch.device(default_device().type, 0)
        workload = read_workload(file, device)
        if workload.device is not None and workload.device.type != "cpu":
            workload.device = device
        workload.default_device = workload.default_device and device
        self._packed = b""
        return Session(workload, warm=False, time_limit_s=self._time_limit_s)

    def _outcome(self) -> Outcome:
        assert self._run is not None
        try:
            value = self._run.wait()
        except ExplorerError as error:
            return Outcome(error=error)
        if isinstance(value, Result):
            card = os.environ.get("CUDA_VISIBLE_DEVICES")
            place = f"Measured through Ray on {socket.gethostname()}{f', CUDA_VISIBLE_DEVICES={card}' if card else ''}."
            value = replace(value, notes=(*value.notes, place))
        return Outcome(value)
