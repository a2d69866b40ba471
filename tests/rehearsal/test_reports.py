"""`ce.check(..., device="cuda")` with the real Inductor, and torch's own rules for CUDA graphs."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import BackendError, ExplorerWarning, WorkloadError
from tests.models import build, tokens
from tests.rehearsal import blocks
from tests.rehearsal.blocks import EACH, FAULTS, RECORDED, HostTable, Plain, WritesInput, rehearse, stack

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cuda_build")]
X = torch.ones(2, 8)
INPUTS = {
    "forward": {},
    "generate": {"cache_implementation": "static", "max_new_tokens": 4, "disable_compile": True},
    "train": {"use_cache": False},
}


def found(report):
    return [(each.path, each.cause, each.source) for each in report.rehearsal.no_cuda_graph]


def decoder(kind, name="llama", inputs=None, **config):
    given = {"input_ids": tokens()} | (INPUTS[kind] if inputs is None else inputs)
    return ce.Workload(build(name, num_hidden_layers=2, **config), given, kind)


@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.linked])
@pytest.mark.parametrize("kind", INPUTS)
def test_a_llama_gets_triton_kernels_and_cuda_graphs(kind, preset):
    report = rehearse(decoder(kind), preset(**RECORDED))
    assert report.rehearsal.recorded_whole == ("model.layers.0", "model.layers.1")
    assert report.rehearsal.kernels["Triton"] >= 5
    assert report.rehearsal.kernels["library"] >= 7
    assert str(report).startswith("Rehearsal of LlamaForCausalLM")
    assert [status.cuda_graphs for status in report.regions.values()] == [None, None]
    if (kind, preset) == ("train", ce.Plan.linked):
        assert ["CUDA graphs with gradients" in problem for problem in report.problems] == [True, True]
    else:
        report.require()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_each_fault_is_named_with_its_region_cause_and_line(device):
    with torch.device(device):
        model = stack(Plain, *FAULTS)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    report = rehearse(ce.Workload(model, X), EACH)
    assert found(report) == [(str(at), *fault) for at, fault in enumerate(FAULTS.values(), 1)]
    assert report.rehearsal.recorded_whole == ("0",)
    lines = Path(blocks.__file__).read_text().splitlines()
    for problem, (_, source) in zip(report.problems, FAULTS.values(), strict=True):
        line = [each.strip() for each in lines].index(source) + 1
        assert f"{blocks.__file__}:{line}" in problem
    assert device == "meta" or all(map(torch.equal, before.values(), model.state_dict().values()))
    assert torch.equal(X, torch.ones(2, 8))


@pytest.mark.parametrize("block", FAULTS)
def test_under_a_linked_plan_each_fault_has_its_line_too(block):
    report = rehearse(ce.Workload(stack(block, block), X), ce.Plan.linked(**RECORDED))
    assert {(cause, source) for _, cause, source in found(report)} == {FAULTS[block]}
    assert all(f"{blocks.__file__}:" in problem for problem in report.problems)


@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.linked])
def test_a_growing_cache_is_a_changing_shape(preset):
    report = rehearse(decoder("generate", inputs={"max_new_tokens": 4}), preset(**RECORDED))
    assert {cause for _, cause, _ in found(report)} == {"a changing shape"}
    assert all("torch.cat" in source for *_, source in found(report))


def test_a_sliding_windows_count_is_one_too():
    inputs = INPUTS["generate"] | {"max_new_tokens": 6}
    report = rehearse(decoder("generate", "gemma2", inputs, sliding_window=12), ce.Plan.regional(**RECORDED))
    assert {cause for _, cause, _ in found(report)} == {"a changing shape"}


@pytest.mark.parametrize(("sizes", "is_ok"), [(3, True), (10, False)])
def test_a_few_sizes_are_shown_and_many_are_a_problem(sizes, is_ok):
    workload = ce.Workload(stack(Plain, Plain), batches=[torch.ones(2 + n, 8) for n in range(sizes)])
    report = rehearse(workload, ce.Plan.regional(dynamic=True, **RECORDED))
    assert report.ok == is_ok
    assert "from [2, 8] to [3, 8]" in str(report)


class ThroughHost(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return blocks.unsafe(gradient)


class UnsafeBackward(Plain):
    def forward(self, x):
        return ThroughHost.apply(self.linear(x))


def test_a_fault_in_the_backward_alone_and_one_in_the_loss_are_found():
    def loss(output):
        return (output.cpu() * 2).sum().to(output.device)

    model = stack(Plain, UnsafeBackward, UnsafeBackward)
    workload = ce.Workload(model, X, "train", loss=loss, optimizer=torch.optim.SGD(model.parameters()))
    report = rehearse(workload, EACH.compile_functions(**RECORDED))
    causes = {(path, cause) for path, cause, _ in found(report)}
    assert causes == {
        ("1", "an unsafe operation"),
        ("2", "an unsafe operation"),
        ("@loss", "a tensor on the host"),
    }, report.problems
    assert any("its backward" in problem for problem in report.problems if problem.startswith("2:"))


class Choosing(nn.Module):
    """Only its weights' values say which block runs."""

    def __init__(self, sign):
        super().__init__()
        self.first, self.good, self.bad = Plain(), Plain(), HostTable()
        nn.init.constant_(self.first.linear.weight, sign)

    def forward(self, x):
        x = self.first(x.to("cuda" if torch.cuda.is_available() else "cpu"))
        return self.good(x) if x.cpu().numpy().sum() < 0 and x[x < 0].numel() else self.bad(x)


def test_weights_on_the_cpu_decide_a_branch_and_without_them_nothing_is_ok():
    assert found(rehearse(ce.Workload(Choosing(-1), X), EACH)) == []
    assert found(rehearse(ce.Workload(Choosing(1), X), EACH)) == [("bad", *FAULTS[HostTable])]
    report = rehearse(ce.Workload(Choosing(-1).to("meta"), X), EACH)
    assert (report.ok, "numpy()" in report.needs_values.source) == (False, True)


class Convolving(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(0.1))


def test_autotuning_and_autocast_need_no_card():
    model, images = stack(Convolving, Convolving), torch.ones(2, 3, 8, 8)
    workload = ce.Workload(model, images, "train", loss=torch.sum, autocast=torch.bfloat16)
    report = rehearse(workload, ce.Plan.regional(mode="max-autotune"))
    report.require()
    assert "to BFloat16" in report.regions["1"].recompiles[0].cause
    assert model[0][1].num_batches_tracked == 0


def test_experts_that_ask_for_the_cards_properties_stay_one_graph():
    report = rehearse(decoder("forward", "mixtral"), ce.Plan.regional(**RECORDED))
    assert {status.state for status in report.regions.values()} == {"compiled", "reused"}


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        return super().forward(x)[0].repeat(4, 1)


class Inverting(Plain):
    def forward(self, x):
        return torch.linalg.inv(self.linear(x))


def test_an_lstm_and_an_operator_with_an_effect_are_rehearsed_and_a_line_that_needs_a_card_is_named():
    report = rehearse(ce.Workload(stack(Recurrent, Inverting), X), ce.Plan().compile("1", **RECORDED))
    assert report.regions["1"].state == "compiled"
    with pytest.raises(BackendError, match=r"needs a real card.*mem_get_info"):
        rehearse(ce.Workload(stack(Plain), X, step=lambda model, x: torch.cuda.mem_get_info()), EACH)


def test_a_baseline_accepts_the_known_lines_and_no_other(tmp_path):
    known = rehearse(ce.Workload(stack(Plain, WritesInput), X), EACH)
    known.save(path := tmp_path / "ok.json")
    report = rehearse(ce.Workload(stack(HostTable, WritesInput), X), EACH, baseline=path)
    assert [problem.partition(" at ")[0] for problem in report.problems] == [
        "0: no CUDA graph: a tensor on the host"
    ]


def test_a_baseline_notices_each_way_to_lose_cuda_graphs(tmp_path):
    workload = ce.Workload(stack(Plain, HostTable), X)
    rehearse(workload, EACH).save(path := tmp_path / "ok.json")
    rehearse(ce.Workload(stack(Plain, HostTable, HostTable), X), EACH, baseline=path).require()
    spread = rehearse(ce.Workload(stack(HostTable, HostTable), X), EACH, baseline=path)
    assert [problem.partition(" at ")[0] for problem in spread.problems] == [
        "0: no CUDA graph: a tensor on the host"
    ]
    without_mode = rehearse(workload, ce.Plan().compile("*"), baseline=path)
    assert [problem[:16] for problem in without_mode.problems] == ["0: no CUDA graph", "1: no CUDA graph"]
    [problem] = ce.check(workload, EACH, baseline=path, in_process=True).problems
    assert problem.startswith("not rehearsed")


STATIC = {"cache_implementation": "static", "max_new_tokens": 2}


@pytest.mark.parametrize("way", ["keywords", "config", "model", "custom step"])
@pytest.mark.parametrize("disabled", [None, False, True])
def test_a_generate_that_would_compile_by_itself_is_a_problem(way, disabled):
    model, settings = build("llama", num_hidden_layers=1), STATIC | {"disable_compile": disabled}
    if way == "model":
        model.generation_config.disable_compile = settings.pop("disable_compile")
    elif way == "config":
        settings = {"generation_config": transformers.GenerationConfig(**settings)}
    workload = ce.Workload(model, {"input_ids": tokens(), **settings}, "generate")
    if way == "custom step":
        workload = ce.Workload(model, tokens(), step=lambda model, ids: model.generate(ids, **settings))
    report = rehearse(workload, ce.Plan().compile("lm_head", backend="eager"))
    assert ["Pass disable_compile=True" in problem for problem in report.problems] == [True] * (not disabled)


def test_a_baseline_accepts_that_generate_compiles_only_if_it_did_and_still_says_so(tmp_path):
    plan = ce.Plan().compile("lm_head", **RECORDED)
    rehearse(decoder("generate"), plan).save(path := tmp_path / "ok.json")
    report = rehearse(decoder("generate", inputs=STATIC), plan, baseline=path)
    assert [problem[:10] for problem in report.problems] == ["taken over"]
    report.save(path)
    report = rehearse(decoder("generate", inputs=STATIC), plan, baseline=path)
    assert report.ok
    assert "but generate compiles the model" in " ".join(str(report).split())


class Growing(Plain):
    seen = None

    def forward(self, x):
        self.seen = x if self.seen is None else torch.cat([self.seen, x])
        return self.linear(x) + self.seen.sum(0)


class Shifting(Plain):
    def forward(self, x, shift):
        x = self.linear(x)
        x = x + shift
        return x.sin()


class Counting(nn.Module):
    def __init__(self, shifts):
        super().__init__()
        self.block, self.shifts = Shifting(), list(shifts)

    def forward(self, x):
        return self.block(x, self.shifts.pop(0))


@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.linked])
def test_a_cache_that_grows_from_step_to_step_is_a_problem(preset):
    report = rehearse(ce.Workload(stack(Growing, Growing), X), preset(**RECORDED))
    assert {cause for _, cause, _ in found(report)} == {"a changing shape"}
    assert all("the same batch" in problem and "torch.cat" in problem for problem in report.problems)


@pytest.mark.parametrize(
    ("shifts", "options", "cause"),
    [
        (range(2, 40), {}, "a changing shape"),
        ([2, 3, 4] * 9, {}, None),
        ([n + 0.5 for n in range(40)], {}, "a changing float"),
        ([n + 0.5 for n in range(40)], {"graph_partition": False}, "a changing float"),
    ],
)
def test_a_number_that_keeps_changing_has_its_line_and_its_own_remedy(shifts, options, cause):
    plan = ce.Plan().compile("block", options={"triton.cudagraphs": True} | options)
    report = rehearse(ce.Workload(Counting(shifts), X), plan)
    assert found(report) == ([("block", cause, "x = x + shift")] if cause else [])
    assert all("in a tensor on the card" in each.remedy for each in report.rehearsal.no_cuda_graph)


class Item(Plain):
    def forward(self, x):
        x = self.linear(x)
        x = x * x.sum().item()
        return x.sin()


def test_what_item_gives_is_such_a_float():
    report = rehearse(ce.Workload(stack(Item, Item), X), EACH)
    assert {each[1:] for each in found(report)} == {("a changing float", "x = x * x.sum().item()")}


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = WritesInput()
        self.register_buffer("kept", torch.ones(2, 8))

    def forward(self, x):
        return self.block(self.kept) + x


@pytest.mark.parametrize("is_buffer", [True, False])
def test_the_remedy_for_a_written_input_works(is_buffer):
    model, x = Keeping() if is_buffer else stack(WritesInput), X.clone()
    assert not rehearse(ce.Workload(model, x), EACH).ok
    torch._dynamo.mark_static_address(model.kept if is_buffer else x)
    assert len(rehearse(ce.Workload(model, x), EACH).rehearsal.recorded_whole) == 1


class Mixing(HostTable):
    def forward(self, x):
        return self.linear(x) + self.table


def test_a_step_that_mixes_host_and_card_gets_its_line_and_the_remedy():
    with pytest.raises(WorkloadError, match=r"test_reports.py:\d+ mixes.*\+ self.table`.*as a buffer"):
        rehearse(ce.Workload(stack(Mixing), X), EACH)


class Synchronising(Plain):
    def forward(self, x):
        x = self.linear(x)
        torch.cuda.synchronize()
        return x.relu()


def test_synchronize_blames_only_its_own_line():
    report = rehearse(ce.Workload(stack(Synchronising), X), EACH)
    assert found(report) == [("0", "an unsafe operation", "torch.cuda.synchronize()")]
    assert "None" not in report.problems[0]


class Factoring(nn.Module):
    def forward(self, x):
        free = torch.linalg.inv_ex(x).inverse + torch.linalg.cholesky_ex(x).L
        waits = torch.linalg.inv(x)
        waits = waits + torch.linalg.inv_ex(x * 2, check_errors=True).inverse
        waits = waits + torch.linalg.solve(x, x)
        waits = waits + torch.linalg.svdvals(x)
        waits = waits + torch.linalg.pinv(x)
        waits = waits + torch.linalg.matrix_exp(x)
        waits = waits + torch.cholesky_inverse(x)
        return x + (free + waits) * 0.0


@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.linked])
def test_operators_that_wait_for_the_card_are_problems_only_under_cuda_graphs(preset):
    workload = ce.Workload(
        nn.Sequential(*(nn.Sequential(Factoring(), nn.Linear(8, 8)) for _ in "ab")), torch.eye(8)
    )
    lines = {line.strip() for line in inspect.getsource(Factoring).splitlines() if "waits = " in line}
    assert {each[1:] for each in found(rehearse(workload, preset(**RECORDED)))} == {
        ("an operator that waits for the card", line) for line in lines
    }
    assert found(rehearse(workload, preset())) == []


def test_what_works_on_the_cpu_only_says_so():
    workload = ce.Workload(stack(Plain, Plain), X)
    assert "packed on the CPU only" in str(rehearse(workload, ce.Plan.regional(freeze_weights=True)))
    with pytest.raises(BackendError, match=r"runs on the CPU only|needs the onnx"):
        rehearse(workload, ce.Plan.regional(backend="onnxruntime"))
    with pytest.raises(BackendError, match="With cpp_wrapper"):
        rehearse(workload, ce.Plan.regional(options={"cpp_wrapper": True}))
    with pytest.warns(ExplorerWarning, match="thunder cannot compile without a card"):
        rehearse(workload, ce.Plan.regional(backend="thunder"))


def test_afterwards_the_process_knows_its_own_machine_again():
    from transformers.utils import is_torch_cuda_available

    def answers():
        return (
            torch.cuda.is_available(),
            torch.cuda.device_count(),
            is_torch_cuda_available(),
            ce.backends("cuda"),
        )

    before, model = answers(), stack(Plain, Plain)
    rehearse(
        ce.Workload(model, X, step=lambda model, x: (answers(), model(x).sum().backward())), EACH
    ).require()
    assert answers() == before
    with ce.apply(model, ce.Plan.regional(backend="aot_eager")):
        model(X).sum().backward()
    assert model[0].linear.weight.grad.abs().sum() > 0


def test_the_command_rehearses_in_a_worker():
    command = [sys.executable, "-m", "compile_explorer", "check", "tests.rehearsal.blocks:faulty", "--json"]
    command += ["--mode", "reduce-overhead", "--device", "cuda"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    assert [each["source"] for each in json.loads(done.stdout)["rehearsal"]["no_cuda_graph"]] == [
        "x.mul_(2)"
    ] * 2
