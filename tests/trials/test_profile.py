import json
import time

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import FileError, TrialError
from compile_explorer.results import trace
from compile_explorer.results.events import Progress
from compile_explorer.results.work_kinds import KINDS
from compile_explorer.sessions.session import Session
from compile_explorer.worker.jobs.profile_job import ProfileJob
from tests.models import CountingBackend, build, tokens
from tests.planted import HOSTILE, Waiting, refusing, waiting_workload
from tests.toys import stack_workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def profiled(workload, plan=None, **keywords):
    return ce.profile(workload, plan, in_process=True, **keywords)


def range_names(path):
    events = json.loads(path.read_bytes())["traceEvents"]
    return [event["name"] for event in events if event.get("cat", "").startswith(trace.MODULE)]


class SlowBackward(nn.Linear):
    class Wait(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            time.sleep(0.05)
            return gradient

    def forward(self, x):
        return self.Wait.apply(super().forward(x))


@pytest.mark.slow
def test_a_llama_in_the_worker_gives_both_sides_and_a_trace(tmp_path):
    model = build("llama", num_hidden_layers=2).to(DEVICE)
    workload = ce.Workload(model, {"input_ids": tokens().to(DEVICE)}, "train")
    plan = ce.Plan.regional(backend="inductor" if DEVICE == "cuda" else "aot_eager")
    found = ce.profile(workload, plan, trace=tmp_path / "trace.json", repeats=2)

    assert set(found.eager) == {path for path, _ in model.named_modules()}
    assert set(found.eager) - set(found.planned) == set(ce.select(model, "model.layers.*.*.**"))
    assert [status.state for status in found.regions.values()] == ["compiled", "reused"]
    for costs in (found.eager, found.planned):
        layers = [costs[f"model.layers.{index}"] for index in range(2)]
        assert [layer.calls for layer in layers] == [1, 1]
        assert costs["model.layers"].ms == pytest.approx(sum(layer.ms for layer in layers))
        assert costs[""].ms > costs["model"].ms > costs["model.layers"].ms > 0
    assert found.eager[""].host_ms < found.eager_step_ms
    if DEVICE == "cuda":
        assert found.eager["model.layers.1"].kernels > found.planned["model.layers.1"].kernels > 0
    else:
        assert found.eager[""].kernels is None
    names = range_names(tmp_path / "trace.json")
    assert names.count("model.layers.1") == 4
    assert names.count("model.layers.1.mlp") == 2
    assert names.count("model.layers.1 backward") >= 2


@pytest.mark.timed
def test_time_goes_to_the_module_that_spends_it():
    model = nn.Sequential(Waiting(0), Waiting(0.05), Waiting(0)).to(DEVICE)
    found = profiled(
        ce.Workload(model, torch.ones(2, 8, device=DEVICE)), ce.Plan().compile("1", backend="eager")
    )
    assert found.eager["1"].host_ms > 0.7 * found.eager[""].host_ms
    assert found.planned["1"].host_ms < 0.5 * found.eager["1"].host_ms


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.timed
def test_backward_time_goes_to_its_module(checkpointed):
    def step(model, x):
        output = (
            torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
        )
        output.sum().backward()

    model = nn.Sequential(nn.Linear(8, 8), SlowBackward(8, 8), nn.Linear(8, 8)).to(DEVICE)
    found = profiled(ce.Workload(model, torch.ones(2, 8, device=DEVICE), step=step))
    assert found.eager[""].host_ms >= found.eager["1"].host_ms > 0.7 * found.eager_step_ms
    assert (found.planned, found.step_ms) == ({}, None)


def test_profiling_changes_neither_what_runs_nor_the_model(tmp_path):
    model = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2).eval().to(DEVICE)
    )
    counting = CountingBackend()
    workload = ce.Workload(model, torch.ones(1, 4, 16, device=DEVICE))
    found = profiled(workload, ce.Plan.regional(backend=counting), trace=tmp_path / "trace.json")
    assert (len(counting.graphs), found.notes) == (1, ())
    assert "_transformer_encoder_layer_fwd" in (tmp_path / "trace.json").read_text()
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_shared_module_is_charged_to_each_caller():
    shared = Waiting(0.02)
    found = profiled(ce.Workload(nn.Sequential(nn.Sequential(shared), nn.Sequential(shared)), torch.ones(8)))
    assert found.eager["0.0"].calls == 2
    assert found.eager["0.0"].ms > max(found.eager["0"].ms, found.eager["1"].ms)


def test_odd_names_stay_text_and_a_region_that_fell_back_says_so(tmp_path):
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Linear(8, 8))
    plan = ce.Plan().compile([HOSTILE], backend=refusing)
    found = profiled(ce.Workload(model, torch.ones(8)), plan, trace=tmp_path / "trace.json")
    assert set(range_names(tmp_path / "trace.json")) == {"@root", HOSTILE}
    assert "fell_back" in repr(found)
    assert "no such kernel" in repr(found)
    assert "\x1b" not in repr(found)


def test_kernels_go_to_the_module_that_launched_them():
    def span(category, name, start, length, thread=1, **arguments):
        place = {"ph": "X", "pid": 0, "tid": thread, "ts": start, "dur": length}
        return place | {"cat": category, "name": name, "args": arguments}

    number = {"Sequence number": 5}
    events = [
        span(trace.MODULE, "a", 0, 100, path="a"),
        span("cpu_op", "aten::mm", 10, 50, **number),
        span("cuda_runtime", "cudaLaunchKernel", 20, 5, correlation=1),
        span(trace.MODULE, "b", 100, 40, path="b"),
        span("cuda_runtime", "cudaGraphLaunch", 110, 5, correlation=2),
        span("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 200, 60, thread=2, **number),
        span("cuda_driver", "cuLaunchKernel", 210, 5, thread=2, correlation=3),
        span("cuda_runtime", "cudaLaunchKernel", 300, 5, correlation=4),
        # The card runs them later, while the host is elsewhere.
        *(span("kernel", "k", 2000, 1000 * id_, thread=7, correlation=id_) for id_ in (1, 2, 3, 4)),
        span("kernel", "ampere_sgemm_64x32", 2000, 2000, thread=7, correlation=2),
        span("gpu_memcpy", "Memcpy DtoD", 2000, 500, thread=7, correlation=2),
    ]
    reading = trace.read(events, [{"ts": 0, "dur": 400}], {"": (), "a": ("",), "b": ("",)})
    kernels = {path: reading.tallies[path].kernels for path in ("", "a", "b")}
    assert (kernels, reading.calls) == ({"": 4, "a": 2, "b": 2}, {"a": 1, "b": 1})
    assert [(event["name"], event["tid"]) for event in reading.backward_ranges] == [("a backward", 2)]

    nothing, parts = dict.fromkeys(KINDS, 0), reading.step_parts(step_ms=20.5)
    assert parts == nothing | {"products": 3, "elementwise": 9, "copies": 0.5, "overhead": 8}
    shares = reading.shares_of(parts)
    # Waiting is shared out by the host's time: 160 and 40 of 400 µs.
    assert shares["a"] == pytest.approx(nothing | {"products": 1, "elementwise": 3, "overhead": 3.2})
    assert shares["b"] == pytest.approx(
        nothing | {"products": 2, "elementwise": 2, "copies": 0.5, "overhead": 0.8}
    )


def test_modules_never_add_up_to_more_than_the_step():
    """Recording seems to explain all the time of "a", and little of that of "b"."""
    spans = [(trace.MODULE, "a", 0, 100), (trace.MODULE, "b", 100, 900)]
    spans += [("cpu_op", "aten::view", start, 1) for start in range(99)]
    events = [
        {
            "ph": "X",
            "pid": 0,
            "tid": 0,
            "cat": cat,
            "name": name,
            "ts": ts,
            "dur": dur,
            "args": {"path": name},
        }
        for cat, name, ts, dur in spans
    ]
    reading = trace.read(events, [{"ts": 0, "dur": 1000}], {"": (), "a": ("",), "b": ("",)})
    shares = reading.shares_of(reading.step_parts(step_ms=0.5))
    assert 0.49 < shares["a"]["overhead"] + shares["b"]["overhead"] <= 0.5


def test_unlike_modules_at_the_same_place_get_a_row_each():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), kind()) for kind in (nn.ReLU, nn.Tanh, nn.ReLU)))
    layers = ce.profile(ce.Workload(model, torch.ones(8)), in_process=True, progress=False).layers
    assert {name: list(alike.paths) for name, alike in layers.items() if name.startswith("*.")} == {
        name: ce.select(model, name) for name in ("*.0", "*.1:ReLU", "*.1:Tanh")
    }


def test_mistakes_are_refused_before_anything_runs(tmp_path):
    with pytest.raises(FileError, match="folder that exists"):
        ce.profile(waiting_workload(), trace=tmp_path / "nowhere" / "trace.json")
    with pytest.raises(TrialError, match="repeats"):
        ce.profile(waiting_workload(), repeats=0)


def test_the_toolchain_starts_before_any_region_compiles():
    events = []
    with Session(stack_workload(), in_process=True) as session:
        session.start(ProfileJob(ce.Plan.regional(backend="eager"), 1), events.append).wait()
    assert events.index(Progress("Starting the toolchain")) < events.index(Progress("Compiling"))
