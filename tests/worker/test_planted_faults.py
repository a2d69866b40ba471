"""Each kind of fault that once passed for eager's result, beside the sound plan that must not be accused."""

import math
import random
import time

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import compile_explorer as ce
from benchmarks.mutations import subjects
from benchmarks.mutations.trials import MutantsJob
from compile_explorer.sessions.session import Session
from compile_explorer.torch_private.measuring.precision import InWiderType, RoundedDifferently
from compile_explorer.worker.stepping.agreement import BUILT_AGAIN
from tests.models import build, tokens
from tests.toys import Block, changing_outputs, rows, stack

SOUND = ce.Plan().compile("*", backend="eager")


def measure(workload, plan):
    return ce.measure(workload, plan, sampling_s=0, warm_compile=False, in_process=True)


def verdicts(workload, backend):
    """Of `measure` under a sound plan and under `backend`, and the culprits that `blame` names."""
    plan = ce.Plan().compile("*", backend=backend)
    culprits = ce.blame(workload, plan, progress=False, in_process=True).culprits
    return measure(workload, SOUND).matches_eager, measure(workload, plan).matches_eager, culprits


def rewriting(target, replacement):
    def backend(graph, example_inputs):
        for node in graph.graph.nodes:
            if node.target == target:
                node.op, node.target = "call_function", replacement
        graph.recompile()
        return graph.forward

    return backend


def one(layer):
    torch.manual_seed(0)
    return nn.Sequential(layer())


def in_float32(graph, example_inputs):
    """Rounds less often than eager, as Inductor does."""
    dtype = example_inputs[0].dtype
    return lambda *inputs: [output.to(dtype) for output in graph(*(tensor.float() for tensor in inputs))]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_low_precision_the_yardstick_is_eagers_own_error(dtype):
    workload = ce.Workload(
        stack().to(dtype), rows(64).to(dtype), "train", loss=lambda y: y.float().square().sum()
    )
    assert verdicts(workload, in_float32) == (True, True, [])
    larger = changing_outputs(lambda y: y * (1 + 2 * torch.finfo(dtype).eps))
    assert verdicts(workload, larger) == (True, False, ["0", "1", "2"])


@pytest.mark.parametrize("where", ["workload", "step"])
def test_so_it_is_under_autocast(where):
    def step(model, x):
        with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
            return model(x)

    keywords = {"step": step} if where == "step" else {"autocast": torch.bfloat16}
    workload = ce.Workload(one(lambda: nn.Linear(16, 16)), rows(64), **keywords)
    result = measure(workload, ce.Plan.full(backend=changing_outputs(lambda y: y * (1 + 2**-6))))
    assert result.matches_eager is False
    assert "e-03 from float32" in result.notes[-1]


def test_a_relu_at_its_edge_excuses_a_jump_in_a_gradient_but_not_its_scale():
    class Edge(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return torch.relu(y - self.edge)

    def with_gradient(change):
        def linear(x, weight, bias):
            weight = weight.view_as(weight)
            weight.register_hook(change)
            return functional.linear(x, weight, bias)

        return rewriting(functional.linear, linear)

    model, x = one(lambda: Edge(16, 16)), rows(256)
    model[0].edge = torch.zeros(256, 16)
    model[0].edge[0] = functional.linear(x, model[0].weight, model[0].bias)[0].detach() + 3e-7
    workload = ce.Workload(model, x, "train", loss=lambda y: (y * rows(256).flip(0)).sum())
    tipped = rewriting(torch.relu, lambda y: torch.relu(y + 4e-7))
    assert measure(workload, ce.Plan.full(backend=tipped)).matches_eager is True
    assert measure(workload, ce.Plan.full(backend=with_gradient(lambda g: g * 1.03))).matches_eager is False


class Masked(nn.Linear):
    def __init__(self, mask, banned, is_added):
        super().__init__(16, 16)
        self.mask, self.banned, self.is_added = mask, banned, is_added

    def forward(self, x):
        logits, banned = torch.sin(super().forward(x)), torch.arange(16) < self.banned
        if self.is_added:
            return logits + torch.zeros_like(logits).masked_fill(banned, self.mask)
        return logits.masked_fill(banned, self.mask)


@pytest.mark.parametrize(
    ("dtype", "mask", "banned", "is_added"),
    [
        (torch.float32, -1e9, 1, False),
        (torch.float32, -math.inf, 8, True),
        (torch.bfloat16, torch.finfo(torch.bfloat16).min, 14, False),
        (torch.float16, -1e3, 8, True),
    ],
)
def test_a_mask_hides_nothing(dtype, mask, banned, is_added):
    workload = ce.Workload(one(lambda: Masked(mask, banned, is_added)).to(dtype), rows(32).to(dtype))
    assert verdicts(workload, rewriting(torch.sin, lambda x: 1.03 * x.sin())) == (True, False, ["0"])


def test_a_lost_mask_is_a_fault():
    workload = ce.Workload(one(lambda: Masked(-1e9, 1, False)), rows())
    assert verdicts(workload, rewriting("masked_fill", lambda x, *_: x)) == (True, False, ["0"])


class Writer(Block):
    def __init__(self, where):
        super().__init__()
        self.where, self.plain, self.held = where, torch.zeros(16), {"state": [torch.zeros(16)]}
        self.register_buffer("buffer", torch.zeros(16))
        self.frozen = nn.Parameter(torch.zeros(16), requires_grad=False)

    def forward(self, x):
        y = super().forward(x)
        if self.where == "replaced":
            self.replaced = torch.add(self.plain, y.detach()[0])
        else:
            held = {"input": x, "held": self.held["state"][0]}
            (held[self.where] if self.where in held else getattr(self, self.where)).add_(y.detach()[0])
        return y


@pytest.mark.parametrize("where", ["buffer", "plain", "held", "frozen", "input", "replaced"])
def test_a_dropped_write_is_a_fault(where):
    backend = rewriting(torch.add if where == "replaced" else "add_", lambda old, _: old)
    assert verdicts(ce.Workload(one(lambda: Writer(where)), rows()), backend) == (True, False, ["0"])


def test_a_write_to_a_weight_that_eager_only_reads_is_a_fault():
    def clamping(x, weight, bias):
        return functional.linear(x, weight.clamp_(-0.1, 0.1), bias)

    plan = ce.Plan.full(backend=rewriting(functional.linear, clamping))
    result = measure(ce.Workload(one(Block), rows()), plan)
    assert (result.matches_eager, "weight 0.linear.weight" in result.notes[-1]) == (False, True)


def test_lost_statistics_of_batch_norm_are_a_fault():
    def forgetting(x, mean, variance, *rest):
        return functional.batch_norm(x, None, None, *rest)

    workload = ce.Workload(one(lambda: nn.BatchNorm1d(16)), rows(), "train", loss=lambda y: y.sin().sum())
    assert verdicts(workload, rewriting(functional.batch_norm, forgetting)) == (True, False, ["0"])


def test_a_wrong_entry_in_a_kv_cache_is_a_fault_in_a_step_that_returns_nothing():
    def step(model, ids):
        model(ids, use_cache=True)

    workload = ce.Workload(build("llama", num_hidden_layers=1), tokens(), step=step)
    plan = ce.Plan().compile("model.layers.0", backend=changing_outputs(lambda y: y + (y.ndim == 4)))
    result = measure(workload, plan)
    assert result.matches_eager is False
    assert "layers[0].keys" in result.notes[-1]


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.main(x), self.side(x)


def test_a_zero_gradient_is_not_a_missing_one():
    def tying(graph, example_inputs):
        def run(*inputs):
            first, second = graph(*inputs)
            return first + 0 * second, second

        return run

    workload = ce.Workload(one(TwoOutputs), rows(), "train", loss=lambda outputs: outputs[0].sum())
    assert verdicts(workload, tying) == (True, False, ["0"])
    assert verdicts(workload, "aot_eager") == (True, True, [])


@pytest.mark.parametrize(
    "dropout",
    [
        lambda x, p, *_: functional.dropout(x, 0.9),
        lambda x, p, *_: functional.dropout(x, p).detach() + (x - x.detach()),
        lambda x, *_: x,
    ],
    ids=["another rate", "a backward without the mask", "none at all"],
)
def test_wrong_dropout_is_a_fault(dropout):
    workload = ce.Workload(one(lambda: Block(dropout=0.3)), rows(), "train", loss=torch.sum)
    assert verdicts(workload, rewriting(functional.dropout, dropout)) == (True, False, ["0"])


def test_a_backend_with_random_numbers_of_its_own_is_neither_cleared_nor_accused():
    def own(x, p, *_):
        return x * (torch.rand_like(x) > p) / (1 - p)

    workload = ce.Workload(one(lambda: Block(dropout=0.3)), rows(), "train", loss=torch.sum)
    assert verdicts(workload, rewriting(functional.dropout, own)) == (True, None, [])


class Random(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        y = self.linear(x)[:, None, None]
        y = functional.scaled_dot_product_attention(y, y, y, dropout_p=0.5)[:, 0, 0]
        kept = (torch.rand(len(x), 1, dtype=x.dtype) + 0.7).floor()  # Stochastic depth.
        return x + functional.dropout(y) * kept * (random.random() + float(numpy.random.rand()))


@pytest.mark.slow
def test_inductor_is_compared_with_every_kind_of_random_number(measured):
    workload = ce.Workload(one(Random).bfloat16(), rows(16).bfloat16(), "train", loss=torch.sum)
    result = measured(workload, ce.Plan().compile("0", backend="inductor"))
    assert (result.matches_eager, result.notes[-1]) == (True, BUILT_AGAIN)


def test_noise_from_outside_compiled_code_costs_no_second_compile():
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return lambda *inputs: [output + 1 for output in graph(*inputs)]

    workload = ce.Workload(one(Block), rows(), step=lambda model, x: model(x + torch.randn_like(x)))
    assert (measure(workload, ce.Plan.full(backend=backend)).matches_eager, len(graphs)) == (False, 1)


def test_the_wider_run_draws_eagers_numbers_and_reaches_into_a_checkpoint():
    def run():
        torch.manual_seed(0)
        x = rows(64).bfloat16().requires_grad_()
        y = checkpoint(
            lambda x: functional.dropout(x.bfloat16().exp() + torch.randn_like(x)), x, use_reentrant=False
        )
        return y, *torch.autograd.grad(y.sum(), x)

    with (rounded := RoundedDifferently(2, 0)).on():
        run()
    with InWiderType(torch.float32, rounded.draws).on():
        wide = run()
    for eagers, exact in zip(run(), wide, strict=True):
        assert exact.dtype == torch.float32
        assert 0 < (eagers - exact).norm() / exact.norm() < 0.01


def ignoring(model, x):
    model(x)


@pytest.mark.parametrize(
    "step",
    [
        ignoring,
        lambda model, x: {"rows": len(model.forward(x)), "seconds": time.time()},
        lambda model, x: model[0](x).isfinite().all(),
    ],
    ids=["nothing", "numbers", "a part of the model"],
)
def test_a_step_that_returns_little_is_compared_at_the_models_outputs(step):
    workload = ce.Workload(one(Block), rows(), step=step)
    assert verdicts(workload, changing_outputs(lambda y: y * 1.01)) == (True, False, ["0"])


def test_the_state_of_a_steps_own_optimizer_is_no_obstacle():
    model = one(Block).bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    def step(model, x):
        model(x).square().mean().backward()
        optimizer.step()
        assert model[0].linear.weight.grad is not None
        optimizer.zero_grad()

    workload = ce.Workload(model, rows(32).bfloat16(), step=step)
    assert verdicts(workload, in_float32) == (True, True, [])
    assert verdicts(workload, changing_outputs(lambda y: 2 * y - y.detach())) == (True, False, ["0"])


@pytest.mark.slow
def test_the_mutation_benchmark_catches_each_fault_in_a_vision_transformer():
    with Session(
        subjects.workload("vit", torch.bfloat16, "forward", 0), in_process=True, warm=False
    ) as session:
        found = session.start(MutantsJob(None)).wait()
    assert set(found.values()) == {False}


def keeping_its_first_weights(graph, example_inputs):
    kept = {}

    def run(*inputs):
        stale = [
            value + (kept.setdefault(id(value), value.detach().clone()) - value).detach()
            if isinstance(value, nn.Parameter)
            else value
            for value in inputs
        ]
        return graph(*stale)

    return run


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_stale_weights_are_a_fault_also_with_dropout(dropout):
    model = one(lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout)))
    workload = ce.Workload(model, torch.ones(16, 8), "train", loss=lambda y: y.square().mean())
    assert measure(workload, ce.Plan().compile("*", backend=keeping_its_first_weights)).matches_eager is False


@pytest.mark.parametrize(("is_frozen", "matches"), [(False, False), (True, True)])
def test_a_backbone_that_loaded_in_eval_mode_is_trained_unless_it_is_frozen(is_frozen, matches):
    backbone = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)).eval().requires_grad_(not is_frozen)
    model = nn.Sequential(backbone, nn.Linear(8, 2))
    workload = ce.Workload(model, torch.ones(4, 8), "train", loss=lambda y: y.square().mean())
    result = measure(workload, ce.Plan().compile("0", backend=rewriting(functional.dropout, lambda x, *_: x)))
    assert (result.matches_eager, backbone.training) == (matches, False)
    assert any("3 modules stayed in eval mode" in note for note in result.notes) == is_frozen


@pytest.mark.parametrize(("loudness", "matches"), [(6, True), (1000, False)])
def test_a_gradient_that_is_only_rounding_may_be_louder_than_eagers(loudness, matches):
    class Shifted(nn.Linear):
        """Softmax ignores a shift, as it does a key's bias."""

        def __init__(self):
            super().__init__(8, 64)
            self.shift = nn.Parameter(torch.ones(32, 1))

        def forward(self, x):
            return (super().forward(x) + self.shift).softmax(-1)

    def louder(graph, example_inputs):
        def scaled(shift):
            shift = shift * 1
            shift.register_hook(lambda gradient: gradient * loudness)
            return shift

        return lambda *inputs: graph(*(scaled(each) if each.shape == (32, 1) else each for each in inputs))

    model = one(Shifted).bfloat16()
    workload = ce.Workload(
        model, torch.randn(32, 8).bfloat16(), "train", loss=lambda y: y.float().square().sum()
    )
    assert measure(workload, ce.Plan().compile("*", backend=louder)).matches_eager is matches
