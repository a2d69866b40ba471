import math

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import TrialError
from compile_explorer.plans.regions import resolve
from compile_explorer.worker.diagnosing import eager_calls, judging
from compile_explorer.worker.jobs.blame_job import BlameJob
from compile_explorer.worker.stepping import initial_state
from tests.diagnoses import faults
from tests.diagnoses.blocks import Plain, Spare, rows, stack, workload
from tests.diagnoses.faults import scaled, wrong_with
from tests.models import DEVICE, build, tokens
from tests.planted import refusing
from tests.toys import changing_outputs


def blame(model, plan, rtol=None, **keywords):
    return ce.blame(workload(model, **keywords), plan, rtol=rtol, in_process=True)


def planted(model, layers, change, **more):
    return ce.Plan.regional(
        backend=wrong_with(model, [f"{layer}.linear" for layer in layers], change, **more)
    )


@pytest.mark.parametrize("layers", [["1"], ["0", "2"]])
def test_exactly_the_wrong_layers_are_named_and_the_proposal_mends_the_step(layers):
    model = stack(Plain, Plain, Plain, Plain)
    plan = planted(model, layers, scaled(1.01))
    found = blame(model, plan)
    assert found.culprits == layers
    assert found.errors == pytest.approx({path: 0.01 * (path in layers) for path in "0123"}, abs=1e-4)
    assert [(f.submodule, f.cause, f.where) for f in found.faults.values()] == [
        (f"{layer}.linear", "backend", "forward") for layer in layers
    ]
    assert (found.matches_eager, found.plan_matches_eager) == (False, True)
    assert found.plan == plan.eager(", ".join(layers))


def test_a_nan_is_blamed_on_its_source_and_not_on_the_layers_that_inherit_it():
    model = stack(Plain, Plain, Plain)
    found = blame(model, planted(model, ["0"], faults.with_a_nan))
    assert found.errors == {"0": math.inf, "1": 0, "2": 0}
    assert "NaN" in found.faults["0"].detail
    assert not found.why_no_reproducer


@pytest.mark.slow
def test_a_fault_in_the_backward_alone_of_checkpointed_layers():
    model = build("llama", num_hidden_layers=3)
    model.gradient_checkpointing_enable()
    backend = wrong_with(model, ["model.layers.1.mlp.up_proj"], faults.with_doubled_gradient)
    found = blame(model, ce.Plan.regional(backend=backend), inputs=tokens(), kind="train")
    assert {path: (f.where, f.submodule) for path, f in found.faults.items()} == {
        "model.layers.1": ("backward", "model.layers.1.mlp.up_proj")
    }
    assert not found.why_no_reproducer


@pytest.mark.slow
def test_a_fault_in_decoding_alone_is_found_in_the_worker(session):
    model = build("llama", num_hidden_layers=3)
    backend = wrong_with(model, ["model.layers.2.mlp.down_proj"], scaled(1.1), faults.is_decoding)
    session.workload = ce.Workload(model, {"input_ids": tokens(), "max_new_tokens": 3}, "generate")
    found = session.start(BlameJob(ce.Plan.regional(backend=backend))).wait()
    assert {path: (f.call, f.submodule) for path, f in found.faults.items()} == {
        "model.layers.2": (1, "model.layers.2.mlp.down_proj")
    }
    assert not found.why_no_reproducer


def test_in_a_whole_model_plan_it_goes_down_to_the_layer():
    model = stack(Plain, Plain, Plain)
    found = blame(model, ce.Plan.full(backend=wrong_with(model, ["1.linear", "2.linear"], scaled(1.01))))
    assert (found.culprits, found.faults[""].submodule, found.faults[""].also_in) == (
        [""],
        "1.linear",
        ("2",),
    )
    assert (found.plan.rules[-1].selector, found.plan_matches_eager) == ("1.linear, 2", True)
    assert list(resolve(model, found.plan)) == ["0"]


def test_a_whole_model_that_is_wrong_in_its_own_code_keeps_its_parts_compiled():
    model = TwoFaced()
    found = blame(model, ce.Plan.full(backend="eager", dynamic={"x": [0]}))
    assert (list(resolve(model, found.plan)), found.plan_matches_eager) == (["linear"], True)


class TwoFaced(Plain):
    def forward(self, x):
        return super().forward(x) + (1 if torch.compiler.is_compiling() else 0)


def test_a_wrong_trace_is_not_the_backends_fault():
    found = blame(stack(Plain, TwoFaced), ce.Plan().compile("*", backend="aot_eager"))
    assert {path: (f.cause, f.submodule) for path, f in found.faults.items()} == {"1": ("tracing", "1")}


class Writing(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += 2 if torch.compiler.is_compiling() else 1
        return super().forward(x)


def test_a_wrong_write_to_a_buffer_is_a_fault_and_the_users_model_is_left_alone():
    model = stack(Plain, Writing)
    found = blame(model, ce.Plan().compile("*", backend="eager"))
    assert ({path: f.tensor for path, f in found.faults.items()}, model[1].seen) == ({"1": "buffer seen"}, 0)


def test_a_backward_that_raises_is_a_fault():
    def raising(output):
        output.register_hook(lambda gradient: 1 / 0)
        return output

    model = stack(Plain, Plain)
    found = blame(model, planted(model, ["1"], raising), kind="train", loss=torch.mean)
    assert found.culprits == ["1"]
    assert "ZeroDivisionError" in found.faults["1"].detail
    assert not found.why_no_reproducer


def test_a_step_whose_copies_do_not_fit_at_once_gives_the_same_answer(monkeypatch):
    monkeypatch.setattr(eager_calls, "MOST_BYTES", 1)
    model = stack(Plain, Plain, Plain)
    plan = planted(model, ["2"], scaled(2), when=lambda tensors: any(t.shape == (3, 8) for t in tensors))
    found = blame(model, plan, batches=[rows(2), rows(3)])
    assert ({path: f.call for path, f in found.faults.items()}, len(found.errors)) == ({"2": 1}, 3)


def test_rtol_moves_the_line_for_blame_and_measure_alike():
    model = stack(Plain, Plain)
    for factor, rtol, passes in (
        (1.001, None, False),
        (1.001, 1e-2, True),
        (1.00002, None, True),
        (1.00002, 1e-6, False),
    ):
        plan = planted(model, ["1"], scaled(factor))
        result = ce.measure(
            workload(model), plan, sampling_s=0, warm_compile=False, rtol=rtol, in_process=True
        )
        assert (result.matches_eager, blame(model, plan, rtol).culprits) == (passes, [] if passes else ["1"])


@pytest.mark.parametrize("call", [ce.blame, ce.measure])
@pytest.mark.parametrize("rtol", [-1, math.nan, "0.1", True])
def test_a_wrong_rtol_is_refused(call, rtol):
    with pytest.raises(TrialError, match="rtol is"):
        call(workload(stack(Plain)), ce.Plan.full(), rtol=rtol, in_process=True)


class Cancelling(nn.Module):
    """Eager loses most of its digits, which the compiled form keeps."""

    def forward(self, x):
        return x * 1 if torch.compiler.is_compiling() else (x.float() + 1e5) - 1e5


def test_eagers_own_rounding_is_no_fault_with_or_without_room_for_float64(monkeypatch):
    plan = ce.Plan.full(backend="eager")
    found = blame(Cancelling(), plan)
    assert found.culprits == []
    assert found.errors[""] > 1e-3

    monkeypatch.setattr(initial_state, "free_bytes", lambda device: 2 * 8 * 9 * 8)
    model = stack(Plain, Cancelling)
    assert blame(model, plan, kind="train", loss=torch.sum).culprits == []
    found = blame(
        model, ce.Plan().compile("0", backend=changing_outputs(scaled(2))), kind="train", loss=torch.sum
    )
    assert "float64 run was not possible (it does not fit in memory)" in found.faults["0"].detail


def test_what_could_not_be_compared_is_said_and_not_cleared():
    found = blame(Spare(), ce.Plan().compile("*", backend=refusing))
    assert (found.errors, found.not_compared["spare"]) == ({}, "The step never calls it.")
    assert "no such kernel" in found.not_compared["linear"]
    assert "No region could be compared" in repr(found)


def test_a_wrong_loss_is_left_out_of_the_proposal():
    def doubling(graph, example_inputs):
        return lambda *inputs: [2 * output for output in graph(*inputs)]

    plan = ce.Plan.regional(backend="eager")
    found = blame(
        stack(Plain, Plain), plan.compile_functions(backend=doubling), kind="train", loss=lambda y: y.mean()
    )
    assert (found.culprits, found.matches_eager, found.plan, found.plan_matches_eager) == (
        [],
        False,
        plan,
        True,
    )


@pytest.mark.slow
def test_inductor_is_not_blamed_for_rounding_or_for_its_own_random_numbers(session):
    """benchmarks/blaming.py does the same for real architectures."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Softmax(-1), nn.Dropout()) for _ in range(2))
    session.workload = ce.Workload(nn.Sequential(*blocks).bfloat16(), rows().bfloat16())
    found = session.start(BlameJob(ce.Plan.regional(backend="inductor"))).wait()
    assert (found.culprits, list(found.errors)) == ([], ["0", "1"])
    assert any(found.errors.values())


def test_the_same_numbers_in_another_dtype_are_a_fault():
    model = stack(Plain, Plain, Plain)
    found = blame(model, ce.Plan().compile("1", backend=changing_outputs(torch.Tensor.double)))
    assert found.culprits == ["1"]
    assert "torch.float64" in found.faults["1"].detail
    assert not found.why_no_reproducer


@pytest.mark.parametrize("also_draws", [False, True])
def test_a_kernel_whose_rounding_varies_is_compared_in_training_mode(also_draws):
    calls = iter(range(10**6))

    @torch.library.custom_op(f"blame::like_atomics_{also_draws}", mutates_args=())
    def like_atomics(x: torch.Tensor) -> torch.Tensor:
        moved = torch.rand(x.shape, generator=torch.Generator().manual_seed(next(calls))) < 0.1
        torch.rand(int(also_draws))
        return torch.where(moved, x.nextafter(x + 1), x)

    like_atomics.register_fake(torch.empty_like)
    like_atomics.register_autograd(lambda context, gradient: gradient)

    class Noisy(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return like_atomics(torch.tanh(x) if self.training else x)

    def careless(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
            node.target = torch.sin
        graph.recompile()
        return graph.forward

    torch.manual_seed(0)
    job = ce.Workload(
        nn.Sequential(Noisy(16, 16), Noisy(16, 16)), torch.randn(8, 16), "train", loss=torch.sum
    )
    found = ce.blame(job, ce.Plan.regional(backend=careless), in_process=True)
    assert found.culprits == ["0", "1"]


class Scattering(Plain):
    def forward(self, x):
        """On a card, the order of these sums differs from run to run."""
        x = self.linear(x)
        many = x.repeat(512, 1)
        targets = torch.arange(len(many), device=x.device) // 512
        return torch.zeros_like(x).index_add(0, targets, many) / 512


def test_a_cards_own_atomics_are_compared_and_not_blamed():
    model = stack(Scattering, Scattering).to(DEVICE)
    job = ce.Workload(model, rows().detach().to(DEVICE), "train", loss=torch.sum)
    assert ce.blame(job, planted(model, ["1"], scaled(1.5)), in_process=True).culprits == ["1"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_are_drawn_on_the_models_device_and_a_fault_in_them_is_found(dtype):
    model = stack(Plain, Plain).to(DEVICE, dtype)
    job = ce.Workload(model, rows().detach().to(DEVICE, dtype), "train", loss=torch.sum)
    assert ce.blame(job, planted(model, ["1"], scaled(1.5)), in_process=True).culprits == ["1"]
    drawn = judging._upstream(torch.empty(1000, device=DEVICE, dtype=dtype), 0)
    assert (drawn.device.type, drawn.dtype) == (DEVICE, dtype)
    assert torch.equal(drawn.double(), judging._upstream(drawn.double(), 0))


def keeping_weights():
    def backend(graph, example_inputs):
        """Its gradients are right for the values that it kept."""
        kept = {}

        def stale(value):
            if not isinstance(value, nn.Parameter):
                return value
            return value + (kept.setdefault(id(value), value.detach().clone()) - value.detach())

        return lambda *inputs: graph(*map(stale, inputs))

    return backend


def test_a_backend_that_keeps_stale_weights_is_wrong_in_training():
    plan = ce.Plan().compile("0", backend="eager").compile("1", backend=keeping_weights())
    found = blame(stack(Plain, Plain), plan, kind="train", loss=torch.sum)
    assert (found.ok, found.matches_eager, found.plan_matches_eager) == (False, False, True)
    assert {path: (f.submodule, f.cause) for path, f in found.faults.items()} == {
        "1": ("1.linear", "backend")
    }
    assert blame(stack(Plain, Plain), plan).ok
