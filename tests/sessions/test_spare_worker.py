"""One call's worker serves the next, unless a new one would differ."""

import os
import sys

import pytest

import compile_explorer as ce
from compile_explorer.sessions import spare_worker
from compile_explorer.sessions.session import Session
from compile_explorer.sessions.worker_process import WorkerProcess
from tests.toys import CallJob, is_gone, rows, stack, stack_workload, wait_until


@pytest.fixture(autouse=True)
def _no_spare():
    spare_worker.end_spare()
    yield
    spare_worker.end_spare()


@pytest.mark.slow
def test_a_second_call_has_the_same_worker_its_own_model_and_a_cold_compile(tmp_path):
    log = tmp_path / "log"

    def logging(graph, example_inputs):
        with log.open("a") as file:
            file.write(
                f"{os.getpid()} {example_inputs[0].shape[-1]} {os.environ['TORCHINDUCTOR_CACHE_DIR']}\n"
            )
        return graph.forward

    for width in (16, 16, 8):
        workload = ce.Workload(stack(width), rows(width=width))
        ce.measure(workload, ce.Plan.regional(backend=logging), sampling_s=0, warm_compile=False)

    pids, widths, caches = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert (len(set(pids)), widths, len(set(caches))) == (1, ("16", "16", "8"), 3)
    worker = spare_worker.take_spare()
    assert (worker.pid, list(worker.folder.glob("*.pt"))) == (int(pids[0]), [])
    worker.stop()


@pytest.mark.parametrize("change", ["nothing", "environment", "source file", "size", "time"])
def test_a_spare_that_differs_from_a_new_worker_or_has_idled_is_ended(change, tmp_path, monkeypatch):
    module = type(sys)("the_users_model")
    module.__file__ = str(tmp_path / "model.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    if change in ("size", "time"):
        monkeypatch.setattr(spare_worker, "MAX_IDLE_BYTES" if change == "size" else "IDLE_S", -1)
    spare_worker.keep_as_spare(worker := WorkerProcess())
    if change == "environment":
        monkeypatch.setenv("OMP_NUM_THREADS", "77")
    elif change == "source file":
        (tmp_path / "model.py").write_text("edited")
    elif change == "time":
        wait_until(lambda: not worker.folder.exists())

    taken = spare_worker.take_spare()

    assert (taken, is_gone(worker.pid)) == ((worker, False) if change == "nothing" else (None, True))
    if taken:
        taken.stop()


@pytest.mark.slow
def test_a_worker_that_starts_early_has_imported_transformers_for_its_session(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "transformers.modeling_utils", raising=False)
        spare_worker.start_spare()
    with Session(stack_workload(), warm=False) as session:
        assert session.start(CallJob(lambda _: "transformers.modeling_utils" in sys.modules)).wait()
