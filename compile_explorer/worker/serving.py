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
from compile_explorer.protocol.context import Context, Host, Mailbox, Outcome
from compile_explorer.protocol.failures import explained
from compile_explorer.protocol.transfer import Courier, NotTransferable
from compile_explorer.results.events import Notice
from compile_explorer.worker.execution import ImportJob, execute

# A process never unloads a compiled kernel, so a worker that has grown by this much is replaced.
MAX_GROWTH_BYTES = 2 * 2**30
_WATCHDOG_PATIENCE_S = 10

_Order = tuple[bytes, Courier, Mailbox]


def serve(input_descriptor: int, output_descriptor: int, preload: str = "") -> None:
    output, output_lock = os.fdopen(output_descriptor, "wb"), threading.Lock()
    orders: queue.SimpleQueue[_Order] = queue.SimpleQueue()

    def send(message: bytes) -> None:
        with output_lock:
            pickle.dump(message, output)
            output.flush()

    threading.Thread(
        target=_listen, args=(os.fdopen(input_descriptor, "rb"), orders, send), daemon=True
    ).start()
    if preload:
        with suppress(ImportError):  # The job that needs it meets the same error, and reports it.
            import_module(preload)
    # Imports leave objects that live for ever, and each collection would go through them all.
    gc.freeze()
    gc.enable()
    host = Host(in_process=False)
    while True:
        _serve_order(host, *orders.get(), send)


def _listen(pipe: IO[bytes], orders: "queue.SimpleQueue[_Order]", send: Callable[[bytes], None]) -> None:
    courier, mailbox = Courier(in_worker=True), Mailbox()
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            match pickle.load(pipe):
                case ("job", search_path, folder, message):
                    sys.path[:] = search_path
                    with suppress(OSError):
                        os.chdir(folder)
                    courier, mailbox = Courier(in_worker=True), Mailbox()
                    orders.put((message, courier, mailbox))
                case ("plan", message):
                    try:
                        mailbox.plans.put(courier.loads(message))
                    except NotTransferable as error:
                        send(courier.dumps(Notice(f"{error} The earlier plan stays.")))
                case ("cancel",):
                    mailbox.cancelled.set()
    # The caller is gone. Its watchdog process ends us and removes our files, unless that has been killed too.
    time.sleep(_WATCHDOG_PATIENCE_S)
    os._exit(1)


def _serve_order(
    host: Host, message: bytes, courier: Courier, mailbox: Mailbox, send: Callable[[bytes], None]
) -> None:
    context = Context(host, mailbox, lambda event: send(courier.dumps(event)))
    try:
        job, settings = courier.loads(message)
    except NotTransferable as error:
        send(courier.dumps(Outcome(error=explained(error))))
        return
    settings.set_globals()
    _turn_warnings_into_notices(context)
    outcome = execute(job, context, settings)
    context.report_imports()
    if not (outcome.spent or isinstance(job, ImportJob)):
        # A cancelled job has a second to answer, and collecting garbage can take as long.
        _free_memory(host, thoroughly=not isinstance(outcome.error, Cancelled))
        outcome = replace(outcome, spent=_has_grown_too_much(host))
    try:
        send(courier.dumps(outcome))
    except NotTransferable as error:
        send(courier.dumps(Outcome(error=TrialError(str(error)), spent=outcome.spent)))


def _turn_warnings_into_notices(context: Context) -> None:
    def show(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
        if issubclass(category, ExplorerWarning):
            context.notice(str(message))
        else:
            sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))

    warnings.simplefilter("always", ExplorerWarning)
    warnings.showwarning = show


def _free_memory(host: Host, thoroughly: bool) -> None:
    if thoroughly and (host.trials or host.subject is None):
        gc.collect()
        # glibc keeps freed tensors' pages for itself, and more of them with each trial.
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
    if host.subject and host.subject.device.type in ("cuda", "xpu"):
        torch.accelerator.empty_cache()  # The kernel may need the card while we are idle.


def _has_grown_too_much(host: Host) -> bool:
    if not host.trials:
        return False
    size = psutil.Process().memory_info().rss
    host.first_size = host.first_size or size
    return size - host.first_size > max(MAX_GROWTH_BYTES, host.first_size)
