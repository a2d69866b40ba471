"""Whether many trials leave memory flat, and how soon Cancel ends a compile: python -m benchmarks.worker_memory"""

import argparse
import gc
import sys
import time
from contextlib import suppress

import psutil
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import Cancelled
from compile_explorer.runtime.backends import default_device
from compile_explorer.sessions.session import Session
from compile_explorer.worker.jobs.measure_job import MeasureJob

MOST_GROWTH, LONGEST_CANCEL_S = 1.05, 2.0


def measure_memory(session: Session, trials: int, backend: str) -> bool:
    """Each trial compiles from nothing. The first tenth fill the caches, and so set the baseline."""
    plans = [ce.Plan.regional(backend=backend), ce.Plan().compile("**.0", backend=backend), ce.Plan()]
    sizes, workers = [], set()
    print("| After trial | Worker, MiB | Caller, MiB |\n|---|---|---|")
    for number in range(1, trials + 1):
        session.start(MeasureJob(plans[number % len(plans)], sampling_s=0, warm_compile=False)).wait()
        workers.add(session.worker_pid)
        if number in (max(1, trials // 10), trials // 2, trials):
            gc.collect()
            sizes.append(
                [psutil.Process(pid).memory_info().rss / 2**20 for pid in (session.worker_pid, None)]
            )
            print(f"| {number} | {sizes[-1][0]:.0f} | {sizes[-1][1]:.0f} |", flush=True)
    worker, caller = (last / first for first, last in zip(sizes[0], sizes[-1], strict=True))
    print(
        f"\nGrowth: worker {worker:.3f}×, caller {caller:.3f}× (target {MOST_GROWTH}×); {len(workers)} worker(s)."
    )
    return max(worker, caller) <= MOST_GROWTH and len(workers) == 1


def measure_cancel(session: Session) -> bool:
    """Cancels once Inductor has a child process running."""
    worker = psutil.Process(session.worker_pid)
    run = session.start(MeasureJob(ce.Plan.full(backend="inductor")))
    while not run.done and not worker.children():
        time.sleep(0.01)
    family, begin = [worker, *worker.children(recursive=True)], time.perf_counter()
    run.cancel()
    with suppress(Cancelled):
        run.wait()
    seconds, left = time.perf_counter() - begin, sum(map(_runs, family))
    print(f"Cancel in a compile: {seconds:.2f} s (target {LONGEST_CANCEL_S} s); {left} process(es) left.")
    return seconds <= LONGEST_CANCEL_S and not left


def _runs(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--backend", default="aot_eager", help="with inductor, a trial takes seconds")
    options = parser.parse_args()
    # 8 MiB of weights, which training copies: keeping one copy for each trial would show at once.
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(8)))
    inputs = torch.randn(8, 512, device=default_device(), requires_grad=True)
    workload = ce.Workload(model.to(inputs.device), inputs, kind="train", loss=lambda output: output.mean())
    with Session(workload, warm=False) as session:
        met = [measure_memory(session, options.trials, options.backend), measure_cancel(session)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
