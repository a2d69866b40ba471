"""Runs on CUDA where there is one, and on the CPU otherwise. It needs no network and no widgets."""

import copy
import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import TrialError, WorkloadError
from compile_explorer.protocol.context import WorkerState
from compile_explorer.torch_private.measuring.trials import allow_cuda_graphs_in_this_thread
from compile_explorer.worker import execution
from compile_explorer.worker.jobs.profile_job import ProfileJob
from compile_explorer.worker.stepping import initial_state, steps
from compile_explorer.worker.stepping.splitting import retire_after_profiling
from compile_explorer.workloads import room
from compile_explorer.workloads.clocks import Stopwatch
from compile_explorer.workloads.environment import lacks_bf16
from tests.models import build, tokens
from tests.toys import TRACED, CallJob, changing_outputs, rows, stack, states

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
MIB = 2**20


def needs_cuda(test):
    return pytest.mark.gpu(pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA device")(test))


def on_device(width=16, count=4, dtype=torch.float32, **keywords):
    return ce.Workload(stack(width).to(DEVICE, dtype), rows(count, width).to(DEVICE, dtype), **keywords)


def test_the_stopwatch_counts_the_hosts_time_too():
    stopwatch = Stopwatch(DEVICE)
    torch.ones(1, device=DEVICE)
    time.sleep(0.05)
    assert stopwatch.read_ms() >= 45


@needs_cuda
def test_the_stopwatch_counts_queued_work_and_no_earlier_work():
    cycles = 10**9  # A third of a second or more, on a card of up to 3 GHz.
    stopwatch = Stopwatch(DEVICE)
    torch.cuda._sleep(cycles)
    assert stopwatch.read_ms() >= 250

    torch.cuda._sleep(cycles)
    Stopwatch(DEVICE)
    assert torch.cuda.current_stream().query()


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_other_accelerators_are_waited_for_on_both_sides(kind, monkeypatch):
    waited = []
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda d: waited.append(d.type) or time.sleep(0.02))

    stopwatch = Stopwatch(torch.device(kind))
    assert waited == [kind]
    assert stopwatch.read_ms() >= 20


@pytest.mark.parametrize(("precision", "tf32"), [("highest", False), ("high", True)])
def test_card_dtype_and_tf32_are_stored(measured, precision, tf32):
    torch.set_float32_matmul_precision(precision)
    try:
        environment = measured(on_device(dtype=torch.float16), ce.Plan()).environment
    finally:
        torch.set_float32_matmul_precision("highest")

    assert (environment.device, environment.dtype, environment.in_process) == (str(DEVICE), "float16", False)
    if DEVICE.type == "cuda":
        assert (environment.card, environment.tf32) == (torch.cuda.get_device_name(), tf32)
    else:
        assert environment.card
        assert environment.tf32 is None


def test_tf32_asked_for_in_the_newer_way_reaches_the_worker(session):
    session.workload = on_device()
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert session.start(CallJob(lambda _: torch.backends.cuda.matmul.fp32_precision)).wait() == "tf32"
    finally:
        matmul.fp32_precision = before


def test_peak_memory_is_weights_plus_what_a_step_allocates(measured):
    def wasteful(output):
        torch.ones(64 * MIB, dtype=torch.uint8, device=output.device)
        return output

    result = measured(on_device(512, 512), ce.Plan.regional(backend=changing_outputs(wasteful)))

    # Three weights of 1 MiB, and activations of 1 MiB each. cuBLAS may add a small workspace.
    assert 5 * MIB <= result.eager_peak_memory_bytes <= 12 * MIB
    assert result.peak_memory_bytes - result.eager_peak_memory_bytes == pytest.approx(64 * MIB, abs=4 * MIB)


def test_peak_memory_of_training_counts_gradients_and_optimizer_state(measured):
    result = measured(on_device(512, kind="train"), ce.Plan())
    assert 4 * 3 * MIB <= result.eager_peak_memory_bytes <= 7 * 3 * MIB


@pytest.mark.parametrize("keywords", [{"dtype": torch.bfloat16}, {"autocast": torch.bfloat16}])
def test_bf16_on_a_card_that_lacks_it_gets_a_warning(keywords, monkeypatch):
    assert lacks_bf16(DEVICE) == (DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 0))
    monkeypatch.setattr(steps, "lacks_bf16", lambda device: True)

    with pytest.warns(ce.ExplorerWarning, match="only emulates bfloat16"):
        ce.measure(on_device(**keywords), ce.Plan(), sampling_s=0, in_process=True)


def test_training_in_the_worker_leaves_the_users_weights_alone(measured):
    workload = on_device(kind="train", optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))

    result = measured(workload, TRACED)

    assert (result.matches_eager, result.environment.in_process) == (True, False)
    torch.testing.assert_close(workload.model.state_dict(), stack().to(DEVICE).state_dict(), rtol=0, atol=0)


def test_only_what_a_step_writes_is_copied(session):
    def copied_bytes(context):
        with steps.prepared_steps(context) as prepared:
            return sum(p.nbytes for p in prepared.model.parameters() if prepared.state.is_written(p))

    def writes_a_bias(model, x):
        model[1].linear.bias.data.add_(1)
        return model(x)

    frozen = on_device(kind="train")
    frozen.model.requires_grad_(False)[2].linear.weight.requires_grad_()
    copied = []
    for session.workload in (on_device(), frozen, on_device(step=writes_a_bias)):
        copied.append(session.start(CallJob(copied_bytes)).wait())

    assert copied == [0, 16 * 16 * 4, 16 * 4]
    assert torch.equal(session.workload.model[1].linear.bias.cpu(), stack()[1].linear.bias)


def test_a_copy_that_would_not_fit_is_refused_before_it_is_made():
    model = stack().to(DEVICE)
    model.huge = nn.Parameter(torch.zeros(1, device=DEVICE).expand(2**40))
    workload = ce.Workload(model, rows().to(DEVICE), kind="train")

    with pytest.raises(TrialError, match=r"writes to 4096\.0 GiB of weights"):
        ce.measure(workload, ce.Plan(), in_process=True)


@pytest.mark.slow
def test_after_running_out_of_memory_the_next_trial_works(measured):
    workload = on_device(step=lambda model, x: model(x) + x.new_empty(2**50).sum())

    with pytest.raises(TrialError, match="ran out of memory"):
        measured(workload, TRACED)

    assert measured(on_device(), TRACED).matches_eager is True


@pytest.mark.slow
def test_after_a_dead_context_the_next_trial_gets_a_new_worker(measured, session):
    def kill_the_context(model, x):
        if not x.is_cuda:
            execution._responds = lambda device: False  # A CPU has no context to lose.
        return x[torch.tensor([99], device=x.device)]

    with pytest.raises(TrialError, match="unusable in the measuring process"):
        measured(on_device(step=kill_the_context), ce.Plan())

    assert session.worker_pid is None
    assert measured(on_device(), TRACED).matches_eager is True


class WritesLate(nn.Linear):
    """No probe of the first steps sees its write."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 9:
            self.weight.data.mul_(0.5)
        return super().forward(x)


def writing_late(**keywords):
    return ce.Workload(WritesLate(1024, 1024).to(DEVICE), rows(width=1024).to(DEVICE), **keywords)


STEPS = [pytest.param(None, id="forward"), pytest.param(lambda model, x: model(x), id="custom")]


@pytest.mark.gpu
@pytest.mark.parametrize("step", STEPS)
def test_a_late_write_in_the_worker_misses_the_users_weights(measured, step):
    workload = writing_late(step=step)
    before = workload.model.weight.clone()

    assert not measured(workload, ce.Plan()).environment.in_process
    assert torch.equal(workload.model.weight, before)


@pytest.mark.gpu
@pytest.mark.parametrize("step", STEPS)
def test_weights_that_do_not_fit_twice_in_this_process_are_refused(step, monkeypatch):
    workload = writing_late(step=step)
    monkeypatch.setattr(room, "free_bytes", lambda device: 3 * MIB)

    with pytest.raises(WorkloadError, match=rf"copy of WritesLate.* on {DEVICE}.*name or folder"):
        ce.measure(workload, ce.Plan(), in_process=True)
    assert workload.model.calls == 0


@needs_cuda
@pytest.mark.parametrize("step", STEPS)
def test_weights_that_do_not_fit_twice_on_the_card_are_refused_and_the_remedy_works(step):
    gc.collect()
    torch.cuda.empty_cache()
    workload = writing_late(step=step)
    model = workload.model
    model.large = nn.Parameter(torch.zeros(2**30, device=DEVICE), requires_grad=False)
    before = model.weight.clone()
    filler = torch.empty(torch.cuda.mem_get_info()[0] - 3 * 2**30, dtype=torch.uint8, device=DEVICE)
    try:
        with pytest.raises(WorkloadError, match=r"needs 4\.0 GiB on cuda:0.*device='cuda:0'"):
            ce.measure(workload, ce.Plan())
        moved = ce.Workload(model.cpu(), rows(width=1024), step=step, device=DEVICE)
        result = ce.measure(moved, ce.Plan(), sampling_s=0)
    finally:
        del filler
        torch.cuda.empty_cache()

    assert (result.environment.device, result.environment.in_process) == ("cuda:0", False)
    assert torch.equal(model.weight, before.cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("in_process", [False, True])
def test_device_moves_the_trials_copy_with_its_optimizer(measured, in_process):
    model = stack()
    optimizer = torch.optim.Adam(model.parameters())
    model(rows()).sum().backward()
    optimizer.step()
    workload = ce.Workload(model, rows(), "train", loss=torch.mean, optimizer=optimizer, device=DEVICE)

    result = (
        ce.measure(workload, TRACED, sampling_s=0, in_process=True)
        if in_process
        else measured(workload, TRACED)
    )

    assert (result.environment.device, result.matches_eager) == (str(DEVICE), True)
    assert all(p.is_cpu and optimizer.state[p]["exp_avg"].is_cpu for p in model.parameters())


@needs_cuda
def test_on_a_crowded_card_the_first_weights_are_kept_on_the_host(monkeypatch):
    monkeypatch.setattr(
        initial_state, "free_bytes", lambda device: 4 * MIB if device.type == "cuda" else 2**40
    )
    model = stack(512).to(DEVICE)
    weight, allocated = model[0].linear.weight, torch.cuda.memory_allocated()
    first = weight.detach().cpu()

    with initial_state.restoring(model) as state:
        state.copy(model.parameters())
        assert torch.cuda.memory_allocated() <= allocated
        weight.data.add_(1)
        state.rewind()
        assert torch.equal(weight.cpu(), first)
        weight.data.add_(1)

    assert weight.is_cuda
    assert torch.equal(weight.cpu(), first)


@needs_cuda
def test_the_default_device_around_the_call_holds_in_the_step(measured):
    workload = on_device(step=lambda model, x: model(x + torch.ones(16)))
    with DEVICE:
        assert measured(workload, TRACED).matches_eager is True


@needs_cuda
def test_a_write_to_weights_on_a_card_reaches_the_worker(session):
    def total(context):
        return context.subject.model[0].linear.bias.sum().item()

    session.workload = on_device(2048)
    session.start(CallJob(total)).wait()
    session.workload.model[0].linear.bias.data.fill_(1)  # Torch counts no write through `.data`.
    assert session.start(CallJob(total)).wait() == 2048


@pytest.mark.parametrize("kind", ["forward", "generate", "train"])
def test_cuda_graphs_on_chained_blocks_match_eager(measured, kind):
    """A CPU has no CUDA graphs, so there the blocks are only traced."""
    model = build("llama", num_hidden_layers=3).to(DEVICE)
    inputs = {"input_ids": tokens().to(DEVICE)} | ({"max_new_tokens": 3} if kind == "generate" else {})
    plan = ce.Plan.regional(mode="reduce-overhead") if DEVICE.type == "cuda" else TRACED

    result = measured(ce.Workload(model, inputs, kind), plan)

    assert states(result) == ["compiled", "reused", "reused"]
    assert (result.matches_eager, result.environment.in_process) == (True, False)


def test_a_thread_that_may_use_cuda_graphs_gives_back_only_the_references_that_it_took():
    from torch._inductor import cudagraph_trees

    def own_managers():
        allow_cuda_graphs_in_this_thread()
        managers = cudagraph_trees.local.tree_manager_containers
        kept.extend([managers] * 10)  # So that a wrong count fails the test, and not the process.
        return threading.get_native_id()

    kept, untouched = [], [{}] * 10
    with ThreadPoolExecutor(1) as thread:
        identity = thread.submit(own_managers).result()
    # Torch lets go only after Python has called the thread ended.
    while identity in {each.id for each in psutil.Process().threads()}:
        time.sleep(0.01)
    assert sys.getrefcount(kept[0]) == sys.getrefcount(untouched[0])


def test_a_trial_in_this_process_can_use_cuda_graphs_from_its_thread():
    from torch._inductor import cudagraph_trees

    def own_managers():
        allow_cuda_graphs_in_this_thread()
        return cudagraph_trees.get_obj(cudagraph_trees.local, "tree_manager_containers")

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(own_managers).result() is not own_managers()
    plan = ce.Plan.regional(mode="reduce-overhead") if DEVICE.type == "cuda" else TRACED

    result = ce.measure(on_device(), plan, sampling_s=0, warm_compile=False, in_process=True)

    assert (states(result), result.matches_eager) == (["compiled", "reused", "reused"], True)


@needs_cuda
def test_a_custom_step_leaves_the_users_optimizer_alone(measured):
    model = stack().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())

    def step(model, x):
        model(x).sum().backward()
        optimizer.step()

    step(model, rows().to(DEVICE))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))

    assert not measured(ce.Workload(model, rows().to(DEVICE), step=step), TRACED).environment.in_process
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def test_the_kernel_empties_its_cache_before_each_job_in_the_worker(session, monkeypatch):
    emptied = []
    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.xpu, "empty_cache", lambda: emptied.append(True))
    session.workload = on_device()
    for _ in range(2):
        session.start(CallJob(lambda context: None)).wait()
    assert len(emptied) == 2


@needs_cuda
def test_memory_that_the_kernel_has_cached_is_released_for_the_worker(measured):
    torch.empty(512 * MIB, dtype=torch.uint8, device=DEVICE)
    cached = torch.cuda.memory_reserved()
    measured(on_device(), ce.Plan())
    assert torch.cuda.memory_reserved() <= cached - 400 * MIB


@pytest.mark.slow
def test_after_profiling_cuda_the_next_job_gets_a_new_worker(session):
    session.workload = on_device()
    session.start(ProfileJob(ce.Plan())).wait()
    if DEVICE.type != "cuda":
        assert session.worker_pid is not None
        session.start(CallJob(lambda context: retire_after_profiling(context, torch.device("cuda")))).wait()
    assert session.worker_pid is None


@needs_cuda
def test_after_profiling_cuda_in_this_process_a_trial_here_gives_no_verdict(monkeypatch):
    monkeypatch.setattr(WorkerState, "has_profiled_cuda", False)
    ce.profile(on_device(), in_process=True, progress=False)

    result = ce.measure(on_device(), TRACED, sampling_s=0, warm_compile=False, in_process=True)

    assert (result.verdict, result.reason.startswith("CUDA was profiled")) == (None, True)
