"""`ce.nsys_command`: the command line that shows a workload under a plan in Nsight Systems."""

import pickle
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from compile_explorer.errors import FileError
from compile_explorer.file_kinds import Kind, require_replaceable
from compile_explorer.files import FilePath, as_path, read_bytes
from compile_explorer.plans.plan import Plan, is_linkable, with_each_settings
from compile_explorer.protocol.context import Context, Mailbox, WorkerState
from compile_explorer.protocol.torch_settings import TorchSettings
from compile_explorer.protocol.transfer import JobPickler
from compile_explorer.results.events import Event
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.sessions.session import plan_checker, require_workload, write_with_patches
from compile_explorer.sessions.worker_process import search_path
from compile_explorer.worker.execution import LoadJob, execute
from compile_explorer.worker.jobs.replay_job import ReplayJob
from compile_explorer.workloads.subject import device_of
from compile_explorer.workloads.workload import Workload

_WORKLOAD, _JOB, _REPORT = "replay-workload.pt", "replay-job.pickle", "report"
_HEADER = b"compile_explorer.replay 1\n"


def nsys_command(
    workload: Workload, plan: Plan, folder: FilePath = "nsys-run", *, overwrite: bool = False
) -> str:
    """The `nsys` command that records `workload` under `plan` with NVTX on, quoted for this system's shell.

    The workload, with its weights unless the model is given by name, is written into `folder`. The report
    goes there too. Unless `overwrite` is true, they replace only the files of an earlier call.
    """
    require_nsys_folder(folder, overwrite)
    plan_checker(require_workload(workload))(plan)
    job = ReplayJob(_with_nvtx(plan))
    message = JobPickler(in_worker=False).dumps((job, TorchSettings.current()), job.plan)
    try:
        home = as_path(folder).resolve()
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as drafts:
            write_with_patches(workload, Path(drafts, _WORKLOAD))
            Path(drafts, _JOB).write_bytes(_HEADER + pickle.dumps((search_path(), message)))
            for name in (_WORKLOAD, _JOB):
                Path(drafts, name).replace(home / name)
    except (OSError, ValueError, TypeError) as error:
        raise FileError(f"Cannot write into {folder}: {error}. Name a folder that is writable.") from error
    return quoted(nsys_arguments(home, device_of(workload)))


def require_nsys_folder(folder: FilePath, overwrite: bool) -> None:
    """A workload and a report count as ours only beside a job of ours."""
    job = as_path(folder) / _JOB
    require_replaceable(job, Kind.REPLAY, overwrite)
    is_ours = job.is_file() and job.stat().st_size > 0
    for name in (_WORKLOAD, f"{_REPORT}.nsys-rep"):
        require_replaceable(job.with_name(name), None, overwrite or is_ours)


def nsys_arguments(folder: Path, device: torch.device) -> list[str]:
    # Only the steady steps are captured, and a CUDA graph is shown kernel by kernel.
    cuda = [
        "--trace=cuda,nvtx",
        "--capture-range=cudaProfilerApi",
        "--capture-range-end=stop",
        "--cuda-graph-trace=node",
    ]
    report = str(folder / _REPORT).replace("%", "%%")  # nsys expands %p, %h and so on.
    options = [
        *(cuda if device.type == "cuda" else ["--trace=nvtx"]),
        "--force-overwrite=true",
        f"--output={report}",
    ]
    return ["nsys", "profile", *options, sys.executable, "-m", "compile_explorer", "replay", str(folder)]


def quoted(arguments: Sequence[str], platform: str = sys.platform) -> str:
    """For a POSIX shell, or on Windows for PowerShell, which takes typographic quotes for quotes too."""
    if platform != "win32":
        return shlex.join(arguments)
    return "& " + " ".join("'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'" for word in arguments)


def replay(folder: Path, on_event: Callable[[Event], Any]) -> dict[str, RegionStatus]:
    """Runs what `nsys_command` wrote, in this process and thread, where the profiler looks."""
    content = read_bytes(folder / _JOB, max_bytes=2**30)
    if not content.startswith(_HEADER):
        raise FileError(f"{folder / _JOB} was not written by this release. Call ce.nsys_command again.")
    paths, message = pickle.loads(content.removeprefix(_HEADER))
    sys.path[:0] = [path for path in paths if path not in sys.path]
    job, settings = JobPickler(in_worker=True).loads(message)
    settings.set_globals()
    context = Context(WorkerState(in_process=False), Mailbox(), on_event)
    for step in (LoadJob(folder / _WORKLOAD), job):
        outcome = execute(step, context, settings)
        if outcome.error:
            raise outcome.error
    return dict(outcome.value)


def _with_nvtx(plan: Plan) -> Plan:
    marked = with_each_settings(plan, lambda settings: settings.model_copy(update={"nvtx": True}))
    # A range around each block would end the link, and so profile another plan.
    return replace(marked, rules=plan.rules) if plan.is_linked and is_linkable(plan) else marked
