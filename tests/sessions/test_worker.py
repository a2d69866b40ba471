"""The worker survives what users do."""

import gc
import os
import re
import signal
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch

import compile_explorer as ce
from compile_explorer.errors import Cancelled, StillRunning, TrialError
from compile_explorer.results.events import Finished, Progress, Sample
from compile_explorer.sessions.session import Session
from compile_explorer.worker.jobs.measure_job import MeasureJob
from tests.toys import (
    TRACED,
    CallJob,
    endless_compiler,
    is_gone,
    rows,
    stack,
    stack_workload,
    wait_until,
)

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals or limits")


def quick(plan=TRACED):
    return MeasureJob(plan, sampling_s=0, warm_compile=False)


def folder_of(session):
    return Path(session.start(CallJob(lambda context: os.environ["TMPDIR"])).wait())


def start_endless_compile(session, tmp_path):
    """Gives the run, once its compiler has started a child, and that child's id."""
    note = tmp_path / "compiler"
    session.workload = stack_workload()
    run = session.start(quick(ce.Plan.regional(backend=endless_compiler(note))))
    return run, int(wait_until(lambda: note.exists() and note.read_text()))


@pytest.mark.slow
def test_a_crash_is_reported_with_its_place_and_the_next_trial_works(measured):
    def crashing_backend(graph, example_inputs):
        os.abort()

    with pytest.raises(TrialError, match="The worker process died") as caught:
        measured(stack_workload(), ce.Plan.regional(backend=crashing_backend))

    assert "in crashing_backend" in caught.value.__notes__[0]
    assert measured(stack_workload(), TRACED).matches_eager is True


@pytest.mark.slow
def test_a_killed_worker_leaves_no_compiler_and_no_file(session, tmp_path):
    run, compiler = start_endless_compile(session, tmp_path)
    worker = psutil.Process(session.worker_pid)
    folder = Path(worker.environ()["TMPDIR"])

    worker.kill()

    with pytest.raises(TrialError, match="The worker process died"):
        run.wait()
    wait_until(lambda: is_gone(compiler))
    assert not folder.exists()


@pytest.mark.slow
def test_cancel_ends_a_compile_with_its_children_and_a_queued_trial_goes_on(session, tmp_path):
    run, compiler = start_endless_compile(session, tmp_path)
    worker, queued, dropped = session.worker_pid, session.start(quick()), session.start(quick())
    with pytest.raises(StillRunning):
        run.wait(timeout=0)

    dropped.cancel()
    assert dropped.done
    assert not run.done
    run.cancel()

    with pytest.raises(Cancelled):
        run.wait(timeout=30)
    assert is_gone(worker)
    assert is_gone(compiler)
    assert queued.wait().matches_eager is True


@pytest.mark.slow
def test_a_hang_is_ended_at_the_time_limit(session, monkeypatch):
    # A regular expression that backtracks holds the GIL, so the worker cannot even listen.
    session.workload = stack_workload(step=lambda model, x: re.match("(a+)+b", "a" * 99))
    monkeypatch.setattr(session, "time_limit_s", 1)

    with pytest.raises(TrialError, match="time limit of 1 s"):
        session.start(quick()).wait()

    assert session.worker_pid is None


@pytest.mark.timed
def test_cancel_between_steps_keeps_the_worker(session):
    session.workload, events = stack_workload(step=lambda model, x: time.sleep(0.02)), []
    run = session.start(MeasureJob(ce.Plan(), sampling_s=600), events.append)
    wait_until(lambda: any(isinstance(event, Sample) for event in events))
    worker = session.worker_pid

    run.cancel()

    with pytest.raises(Cancelled):
        run.wait()
    assert events[-1] == Finished()
    assert session.worker_pid == worker


def test_a_step_that_exits_is_an_error_like_any_other(measured):
    with pytest.raises(TrialError, match="SystemExit: 3"):
        measured(stack_workload(step=lambda model, x: sys.exit(3)), ce.Plan())


def test_what_a_listener_raises_is_raised_from_wait(measured):
    with pytest.raises(ZeroDivisionError):
        measured(stack_workload(), ce.Plan(), on_event=lambda event: 1 / 0)


@pytest.mark.slow
def test_trials_leave_nothing_behind_in_the_worker(measured, session):
    def census(context):
        gc.collect()
        kinds = [type(held) for held in gc.get_objects()]
        guards = sum(kind.__name__ == "CheckFunctionManager" for kind in kinds)
        return kinds.count(torch.Tensor), guards, sum(issubclass(kind, torch.nn.Module) for kind in kinds)

    def after_a_trial():
        measured(workload, TRACED)
        return session.start(CallJob(census)).wait(), len(list(folder_of(session).rglob("*")))

    workload = stack_workload(kind="train")
    after_a_trial()  # A process's first compile holds a graph until the next.
    assert after_a_trial() == after_a_trial()


@posix_only
def test_a_full_disk_is_named_and_the_next_trial_works(measured, session):
    import resource

    measured(stack_workload(), ce.Plan())
    folder, large = folder_of(session), ce.Workload(stack(512), rows(width=512))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(TrialError, match="no room in the temporary folder"):
            measured(large, ce.Plan())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert list(folder.glob("*.pt")) == []
    assert not measured(large, ce.Plan()).environment.in_process


@pytest.mark.timed
def test_two_sessions_never_time_steps_at_once(session, tmp_path):
    def logging_as(name):
        def step(model, x):
            with (tmp_path / "steps").open("a") as log:
                log.write(name)
            time.sleep(0.05)
            return model(x)

        return stack_workload(step=step)

    session.workload, events = logging_as("a"), []
    with Session(logging_as("b"), in_process=True) as other:
        first = session.start(quick(ce.Plan()))
        wait_until((tmp_path / "steps").exists)
        other.start(quick(ce.Plan()), events.append).wait()
        first.wait()

    order = (tmp_path / "steps").read_text()
    assert [turn for turn in pairwise(order) if turn[0] != turn[1]] == [("a", "b")]
    assert Progress("Waiting for another trial on this device", is_waiting=True) in events


def test_a_closed_session_refuses_jobs():
    with Session(stack_workload(), in_process=True) as session:
        pass
    with pytest.raises(TrialError, match="closed"):
        session.start(quick())


KERNEL = """
import sys
from pathlib import Path
import compile_explorer as ce
from tests.toys import endless_compiler, stack_workload

try:
    ce.measure(stack_workload(), ce.Plan.regional(backend=endless_compiler(Path(sys.argv[1]))))
except KeyboardInterrupt:
    print("interrupted", flush=True)
    input()
"""


@posix_only
@pytest.mark.parametrize("how", ["interrupt", "restart"])
@pytest.mark.slow
def test_no_process_or_file_outlives_an_interrupt_or_a_restart(how, tmp_path):
    note, temporary = tmp_path / "compiler", tmp_path / "temporary"
    temporary.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", KERNEL, note],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        # A job in the background of a shell inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as kernel:
        try:
            compiler = int(wait_until(lambda: note.exists() and note.read_text()))
            family = [child.pid for child in psutil.Process(kernel.pid).children(recursive=True)]
            assert compiler in family
            assert list(temporary.iterdir())

            # As Jupyter does it: to the kernel's process group.
            os.killpg(kernel.pid, signal.SIGINT if how == "interrupt" else signal.SIGKILL)

            assert kernel.stdout.readline() == (b"interrupted\n" if how == "interrupt" else b"")
            wait_until(lambda: all(map(is_gone, family)), seconds=30)
            assert list(temporary.iterdir()) == []
        finally:
            kernel.kill()


FORKING_KERNEL = """
import os, sys
from compile_explorer.sessions.worker_process import WorkerProcess

worker = WorkerProcess()
if os.fork():
    print(worker.pid, worker.folder, flush=True)
sys.stdin.read()
"""


@posix_only
@pytest.mark.slow
def test_a_worker_ends_with_its_kernel_although_a_fork_of_that_lives_on():
    command = [sys.executable, "-c", FORKING_KERNEL]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as kernel:
        worker, folder = kernel.stdout.readline().strip().split(maxsplit=1)
        [fork] = [child for child in psutil.Process(kernel.pid).children() if child.cmdline() == command]

        kernel.kill()

        wait_until(lambda: is_gone(int(worker)) and not Path(folder).exists(), seconds=30)
        assert not is_gone(fork.pid)


@pytest.mark.slow
def test_torch_logs_reach_our_stderr_once(monkeypatch, capsys):
    monkeypatch.setenv("TORCH_LOGS", "graph_code")
    with Session(stack_workload()) as session:
        session.start(quick()).wait()
        assert "TRACED GRAPH" in capsys.readouterr().err
        folder_of(session)
        assert "TRACED GRAPH" not in capsys.readouterr().err
