"""The worker process: it takes jobs from one pipe, and writes their events and outcomes to another."""

import ctypes
import gc
import os
import pickle
import queue
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import IO, Any

import psutil
import torch

from compile_explorer.errors import Cancelled, ExplorerWarning, TrialError
from compile_explorer.protocol.context import Context, Mailbox, Outcome, WorkerState
from compile_explorer.protocol.failures import explained
from compile_explorer.protocol.transfer import JobPickler, NotTransferable
from compile_explorer.results.events import Notice
from compile_explorer.worker.execution import ImportJob, execute

# A process never unloads a compiled kernel, so a worker that has grown by this much is replaced.
MAX_GROWTH_BYTES = 2 * 2**30
_WATCHDOG_PATIENCE_S = 10

_QueuedJob = tuple[bytes, JobPickler, Mailbox]


def serve(input_descriptor: int, output_descriptor: int, preload: str = "") -> None:
    output, output_lock = os.fdopen(output_descriptor, "wb"), threading.Lock()
    jobs: queue.SimpleQueue[_QueuedJob] = queue.SimpleQueue()

    def send(message: bytes) -> None:
        with output_lock:
            pickle.dump(message, output)
            output.flush()

    threading.Thread(
        target=_listen, args=(os.fdopen(input_descriptor, "rb"), jobs, send), daemon=True
    ).start()
    if preload:
        with suppress(ImportError):  # The job that needs it meets the same error, and reports it.
            import_module(preload)
    # Imports leave objects that live for ever, and each collection would go through them all.
    gc.freeze()
    gc.enable()
    worker = WorkerState(in_process=False)
    while True:
        _serve_job(worker, *jobs.get(), send)


def _listen(pipe: IO[bytes], jobs: "queue.SimpleQueue[_QueuedJob]", send: Callable[[bytes], None]) -> None:
    pickler, mailbox = JobPickler(in_worker=True), Mailbox()
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            match pickle.load(pipe):
                case ("job", search_path, folder, message):
                    sys.path[:] = search_path
                    with suppress(OSError):
                        os.chdir(folder)
                    pickler, mailbox = JobPickler(in_worker=True), Mailbox()
                    jobs.put((message, pickler, mailbox))
                case ("plan", message):
                    try:
                        mailbox.plans.put(pickler.loads(message))
                    except NotTransferable as error:
                        send(pickler.dumps(Notice(f"{error} The earlier plan stays.")))
                case ("cancel",):
                    mailbox.cancelled.set()
    # The caller is gone. Its watchdog process ends us and removes our files, unless that has been killed too.
    time.sleep(_WATCHDOG_PATIENCE_S)
    os._exit(1)


def _serve_job(
    worker: WorkerState, message: bytes, pickler: JobPickler, mailbox: Mailbox, send: Callable[[bytes], None]
) -> None:
    context = Context(worker, mailbox, lambda event: send(pickler.dumps(event)))
    try:
        job, settings = pickler.loads(message)
    except NotTransferable as error:
        send(pickler.dumps(Outcome(error=explained(error))))
        return
    settings.set_globals()
    _turn_warnings_into_notices(context)
    outcome = execute(job, context, settings)
    context.report_imports()
    if not (outcome.ends_worker or isinstance(job, ImportJob)):
        # A cancelled job has a second to answer, and collecting garbage can take as long.
        _free_memory(worker, thoroughly=not isinstance(outcome.error, Cancelled))
        outcome = replace(outcome, ends_worker=_has_grown_too_much(worker))
    try:
        send(pickler.dumps(outcome))
    except NotTransferable as error:
        send(pickler.dumps(Outcome(error=TrialError(str(error)), ends_worker=outcome.ends_worker)))


def _turn_warnings_into_notices(context: Context) -> None:
    def show(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
        if issubclass(category, ExplorerWarning):
            context.notice(str(message))
        else:
            sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))

    warnings.simplefilter("always", ExplorerWarning)
    warnings.showwarning = show


def _free_memory(worker: WorkerState, thoroughly: bool) -> None:
    if thoroughly and (worker.trials or worker.subject is None):
        gc.collect()
        # glibc keeps freed tensors' pages for itself, and more of them with each trial.
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
    if worker.subject and worker.subject.device.type in ("cuda", "xpu"):
        torch.accelerator.empty_cache()  # The kernel may need the card while we are idle.


def _has_grown_too_much(worker: WorkerState) -> bool:
    if not worker.trials:
        return False
    size = psutil.Process().memory_info().rss
    worker.first_size = worker.first_size or size
    return size - worker.first_size > max(MAX_GROWTH_BYTES, worker.first_size)
