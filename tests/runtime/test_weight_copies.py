"""`freeze_weights` and ONNX Runtime both run on a copy of the weights, which must never be stale."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn
from torch._inductor import config as inductor_config
from torch.testing import assert_close

import compile_explorer as ce
from compile_explorer.runtime.weight_copies import MOST_COPIES_IN_A_ROW
from tests.models import build, tokens
from tests.runtime.blocks import states

pytestmark = pytest.mark.slow

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
WIDTH = 144
WEIGHT_BYTES = 4 * WIDTH**2
ROUTES = {"frozen": {"freeze_weights": True}, "onnxruntime": {"backend": "onnxruntime"}}
X = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=ROUTES.values(), ids=ROUTES)
def settings(request):
    with torch.no_grad():
        yield request.param


def copies(count):
    """The size of so many weights' copies. A packed one also has room for a bias."""
    return pytest.approx(count * WEIGHT_BYTES, rel=0.01)


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(3)))


def assert_eagers(applied, step):
    actual = step()
    with applied.paused():
        assert_close(actual, step(), **CLOSE)


def notes(applied):
    return " ".join(note for status in applied.status().values() for note in status.notes)


def fused_adam(model):
    model[1][0].weight.grad = torch.ones(WIDTH, WIDTH)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


def swap(model):
    first, second = model[0][0].weight, model[1][0].weight
    first.data, second.data = second.data, first.data


WRITES = [
    fused_adam,
    swap,
    lambda model: model.load_state_dict({name: -value for name, value in model.state_dict().items()}),
    lambda model: model.load_state_dict({n: -v for n, v in model.state_dict().items()}, assign=True),
    lambda model: model[1][0].weight.data[5, 7].add_(3),
    lambda model: model[2][0].weight.detach().numpy().__imul__(-1).size,
    lambda model: model.to(torch.bfloat16).to(torch.float32),
    lambda model: setattr(model[0][0], "weight", nn.Parameter(torch.eye(WIDTH))),
]


@pytest.mark.parametrize("scope", [ce.Plan.regional, ce.Plan.linked])
def test_the_call_after_any_write_gives_eagers_result_from_a_new_copy(settings, scope):
    model = stack()
    applied = ce.apply(model, scope(**settings))
    model(X)
    for write in WRITES:
        before = model(X)
        write(model)
        assert_eagers(applied, lambda: model(X))
        assert not torch.equal(model(X), before)
        assert applied.weight_copy_bytes == copies(3)
    assert (states(applied), notes(applied)) == ({"compiled": 1, "reused": 2}, "")
    assert applied.status()["1"].weight_copy_bytes == copies(1)


def test_a_write_that_one_graph_has_met_also_reaches_the_graph_for_another_shape(settings):
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(**settings, dynamic=False))
    model(X), model(X[:2])
    model[1][0].weight.data.neg_()
    assert_eagers(applied, lambda: (model(X), model(X[:2])))


@torch.no_grad()
def test_many_rows_run_on_the_weights_themselves_and_cost_another_graph_no_copy():
    applied = ce.apply(model := stack(), ce.Plan.regional(freeze_weights=True, dynamic=False))
    many = X.repeat(200, 1)
    assert_eagers(applied, lambda: model(many))
    assert applied.weight_copy_bytes == 0
    model(X)
    compilations = applied.compilations
    model(many), model(X)
    assert (applied.compilations, applied.weight_copy_bytes) == (compilations, copies(3))
    for write in WRITES:
        write(model)
        assert_eagers(applied, lambda: model(many))


class Products(nn.Module):
    """Sizes that fill no panel, block or stream evenly, and each way to give rows and a bias."""

    def __init__(self):
        super().__init__()
        self.deep, self.narrow, self.shallow = nn.Linear(301, 97), nn.Linear(301 * 8, 7), nn.Linear(3, 5501)
        self.by_line, self.shifts = nn.Parameter(torch.randn(97, 200) / 8), nn.Parameter(torch.randn(1, 200))

    def forward(self, x):
        deep = self.deep(x)
        strided = self.shallow(x[:, 1:7:2]), self.deep(x[:1].expand(2, len(x), -1)), self.deep(x[-1])
        joined = torch.cat([self.narrow(x.repeat(1, 8)), deep], 1)
        return joined, torch.addmm(self.shifts, deep, self.by_line), *strided


@pytest.mark.parametrize("options", [{}, {"cpp_wrapper": True}], ids=str)
@torch.no_grad()
def test_the_packed_product_gives_eagers_result_for_any_number_of_rows_and_follows_its_bias(options):
    torch.manual_seed(0)
    model = nn.Sequential(Products())
    applied = ce.apply(model, ce.Plan.full(freeze_weights=True, dynamic=True, options=options))
    for rows in (*range(2, 19), 95, 97, 700):
        x = torch.randn(rows, 301)
        x[1, 300] = torch.inf if rows % 2 else 0
        actual = model(x)
        with applied.paused():
            assert_close(actual, model(x), equal_nan=True, check_stride=True, **CLOSE)
    model[0].deep.bias.data.add_(1)
    assert_eagers(applied, lambda: model(torch.ones(2, 301)))
    assert (states(applied), notes(applied)) == ({"compiled": 1}, "")
    if not options:
        products = [kernel for kernel in applied.kernels("") if kernel.name == "cpp_packed_linear"]
        assert (len(products), products[0].lines[0].file) == (6, __file__)


def test_reading_the_weights_makes_no_new_copy_and_undo_frees_the_copy(settings):
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(**settings))
    model(X)
    compilations = applied.compilations
    assert_eagers(applied, lambda: model(X))
    copy.deepcopy(model), model.state_dict(), model(X)
    assert applied.compilations == compilations
    held = [weakref.ref(each) for each in applied._context.weight_copies._copies.values()]
    applied.undo()
    gc.collect()
    assert applied.weight_copy_bytes == 0
    assert held
    assert not any(each() for each in held)


def through_an_earlier_array(model):
    return model[1][0].weight.detach().numpy()


def through_the_array_that_it_was_made_from(model):
    array = model[1][0].weight.detach().numpy().copy()
    model[1][0].weight = nn.Parameter(torch.from_numpy(array))
    return array


@pytest.mark.parametrize("array_of", [through_an_earlier_array, through_the_array_that_it_was_made_from])
def test_a_weight_that_can_be_written_unseen_gets_no_copy_and_the_status_says_so(settings, array_of):
    model = stack()
    array = array_of(model)
    applied = ce.apply(model, ce.Plan.regional(**settings))
    for _ in range(3):
        assert_eagers(applied, lambda: model(X))
        array *= -1
    statuses = applied.status()
    assert [status.weight_copy_bytes for status in statuses.values()] == [copies(1), 0, copies(1)]
    assert "no copy of its weights" in statuses["1"].notes[0]
    assert (statuses["1"].eager_calls, statuses["2"].notes) == (0, ())


def test_weights_that_change_before_every_call_are_copied_only_so_often(settings):
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(**settings))
    for _ in range(MOST_COPIES_IN_A_ROW + 2):
        model[1][0].weight.neg_()
        assert_eagers(applied, lambda: model(X))
    assert "calls in a row" in applied.status()["1"].notes[0]
    assert applied.status()["1"].weight_copy_bytes == 0


def test_a_call_that_needs_gradients_gets_eagers_and_says_that_it_ran_on_no_copy(settings):
    model = stack()
    applied = ce.apply(model, ce.Plan.linked(**settings))

    def gradients():
        with torch.enable_grad():
            return torch.autograd.grad(model(X).sum(), list(model.parameters()))

    assert_eagers(applied, gradients)
    assert "needs gradients" in notes(applied)
    assert applied.weight_copy_bytes == 0
    assert_eagers(applied, lambda: model(X))
    assert applied.weight_copy_bytes == copies(3)


def test_a_model_from_from_pretrained_is_copied_once_with_tied_weights_and_follows_a_lora_merge(
    settings, tmp_path
):
    build("gpt2", n_layer=2, n_embd=WIDTH, vocab_size=200).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    parameters = list(map(id, model.parameters()))
    applied = ce.apply(model, ce.Plan.linked(**settings))

    def logits():
        return model(tokens(), use_cache=False).logits

    before = logits()
    compilations = applied.compilations
    assert_eagers(applied, logits)
    assert_eagers(applied, logits)
    assert (applied.compilations, notes(applied)) == (compilations, "")
    assert applied.weight_copy_bytes > 4 * 24 * WIDTH**2 + 4 * 200 * WIDTH - 1
    assert list(map(id, model.parameters())) == parameters

    lora = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
    peft.get_peft_model(model, lora).merge_and_unload()
    assert_eagers(applied, logits)
    assert not torch.allclose(logits(), before, **CLOSE)


def test_folded_batch_norms_follow_their_statistics_and_outputs_keep_their_format(settings):
    model = build("resnet", hidden_sizes=[16], depths=[3]).resnet
    image = torch.randn(1, 3, 32, 32)
    applied = ce.apply(model, ce.Plan.regional(**settings))

    def features():
        return model(image).last_hidden_state

    before = features()
    assert before.is_contiguous()
    with applied.paused():
        model.train()(image * 3 + 1)
        model.eval()
    assert_eagers(applied, features)
    assert not torch.allclose(features(), before, **CLOSE)
    assert applied.weight_copy_bytes
    assert not notes(applied)
    assert all(weight.is_contiguous() for weight in model.parameters())


@pytest.mark.parametrize("sees_every_block", [False, True])
@torch.no_grad()
def test_linked_blocks_pass_images_as_channels_last_where_no_other_code_sees_them(sees_every_block):
    model = build("resnet", hidden_sizes=[16], depths=[4]).resnet
    image = torch.randn(2, 3, 32, 32)
    seen = []
    if sees_every_block:
        for layer in model.encoder.stages[0].layers:
            layer.register_forward_hook(lambda module, args, output: seen.append(output))
    applied = ce.apply(model, ce.Plan.linked(freeze_weights=True))

    def features():
        seen.clear()
        return [model(image).last_hidden_state, *seen]

    assert all(output.is_contiguous() for output in features())
    assert_eagers(applied, features)
    assert applied.weight_copy_bytes
    assert not any(status.not_linked for status in applied.status().values())


class UsesItsImageAgain(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.first, self.second, self.third = (nn.Conv2d(50, 50, size, padding=size // 2) for _ in range(3))
        self.norm = nn.BatchNorm2d(50).eval()
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(1, 2), self.norm.bias.data.normal_()
        self.register_buffer("state", torch.zeros(2, 50, 6, 6))

    def forward(self, x):
        transposed = x.as_strided(x.shape, (1800, 36, 1, 6)) + 1
        x += self.second(self.norm(self.first(x)).relu())
        self.state.add_(self.third(self.state).clamp(-1, 1))
        product = self.third(x)
        product[:, :8] += transposed[:, 8:16]
        return product + self.state


@pytest.mark.parametrize(("scope", "size"), [(ce.Plan.regional, 3), (ce.Plan.linked, 3), (ce.Plan.linked, 1)])
@torch.no_grad()
def test_a_write_to_a_convolutions_image_is_kept(scope, size):
    torch.manual_seed(0)
    model = nn.Sequential(*(UsesItsImageAgain(size) for _ in range(2)))
    twin, images = copy.deepcopy(model), torch.randn(2, 2, 50, 6, 6)
    applied = ce.apply(model, scope(freeze_weights=True))
    for given, twins in zip(map(torch.clone, images), map(torch.clone, images), strict=True):
        assert_close((model(given), given), (twin(twins), twins), check_stride=True, **CLOSE)
    assert_close(model.state_dict(), twin.state_dict(), **CLOSE)
    assert all(s.ran_compiled and s.weight_copy_bytes and not s.not_linked for s in applied.status().values())


@torch.no_grad()
def test_a_convolution_of_few_pixels_runs_as_a_packed_product():
    layers = (
        nn.Conv2d(4, 60, (3, 2), (2, 1), (1, 0), (1, 2)),
        nn.Conv2d(60, 60, 1, 2),
        nn.Conv2d(60, 60, 1, groups=2),
    )
    model, image = nn.Sequential(*layers), torch.randn(2, 4, 6, 7)
    expected = model(image)
    applied = ce.apply(model, ce.Plan.full(freeze_weights=True))
    assert_close(model(image), expected, check_stride=True, **CLOSE)
    assert [kernel.name for kernel in applied.kernels("")].count("cpp_packed_linear") == 2


def test_a_nan_passes_the_activation_after_a_convolution(settings):
    activations = nn.ReLU(), nn.ReLU6(), nn.Hardsigmoid()
    model = nn.Sequential(*(layer for each in activations for layer in (nn.Conv2d(4, 4, 3), each)))
    image = torch.randn(1, 4, 16, 16)
    image[0, 0, 0, 0] = torch.nan
    expected = model(image)
    ce.apply(model, ce.Plan.full(**settings))
    assert_close(model(image), expected, equal_nan=True, **CLOSE)
    assert expected.isnan().any()


class Renormalises(nn.Linear):
    def forward(self, x):
        before = super().forward(x)
        self.weight.data.mul_(0.5)
        return before + super().forward(x)


def test_a_forward_that_writes_to_its_own_weight_gives_eagers_result(settings):
    model = nn.Sequential(Renormalises(WIDTH, WIDTH))
    twin = copy.deepcopy(model)
    ce.apply(model, ce.Plan.full(**settings))
    for _ in range(3):
        assert_close(model(X), twin(X), **CLOSE)


def test_a_compiled_file_serves_a_model_with_other_weights_and_holds_none(settings, tmp_path):
    plan, model, other = ce.Plan.linked(**settings), stack(), stack()
    with ce.apply(model, plan) as applied:
        model(X)
        applied.save_compiled(tmp_path / "model.ce")
    other[1][0].weight.neg_()
    applied = ce.apply(other, plan, compiled=tmp_path / "model.ce")
    assert_eagers(applied, lambda: other(X))
    assert all(status.graphs_from_file == status.graphs != () for status in applied.status().values())
    assert (tmp_path / "model.ce").stat().st_size < 2 * WEIGHT_BYTES


def test_exported_code_and_a_plan_file_give_the_same_plan(settings, tmp_path):
    plan, model = ce.Plan().compile("0", **settings), stack()
    plan.save(tmp_path / "plan.json")
    assert ce.Plan.load(tmp_path / "plan.json") == plan
    expected = model(X)
    with inductor_config.patch(freezing=False), torch.profiler.profile() as profile:
        exec(plan.to_code(model), {"model": model})
        assert_close(model(X), expected, **CLOSE)
    assert any("Torch-Compiled" in event.name for event in profile.events())


def test_a_trial_makes_its_copy_once_and_counts_its_memory(settings, tmp_path):
    workload, plan = ce.Workload(stack(), X), ce.Plan.regional(**settings)
    result = ce.measure(workload, plan, sampling_s=0.1, warm_compile=False, in_process=True)

    assert result.matches_eager
    assert not any(sample.recompiled for sample in result.samples)
    assert 2.5 < (result.peak_memory_bytes - result.eager_peak_memory_bytes) / WEIGHT_BYTES < 3.5
    assert "with a copy of the weights" in repr(result)
    result.save(tmp_path / "result.json")
    assert ce.Result.load(tmp_path / "result.json").regions["0"].weight_copy_bytes == copies(1)


def test_blame_and_nvtx_work_on_a_copy(settings):
    found = ce.blame(ce.Workload(stack(), X), ce.Plan.regional(**settings, nvtx=True), in_process=True)
    assert (found.ok, found.not_compared) == (True, {})


def test_freezing_as_an_option_is_the_setting():
    plan = ce.Plan.regional(options={"freezing": True}, mode="max-autotune")
    assert plan == ce.Plan.regional(freeze_weights=True, mode="max-autotune")


def test_a_setting_that_packs_nothing_says_so():
    model = nn.Sequential(nn.Tanh())
    with torch.no_grad(), ce.apply(model, ce.Plan.full(freeze_weights=True)) as applied:
        model(X)
    assert "nothing to pack" in notes(applied)
    with torch.no_grad(), ce.apply(model, ce.Plan.full(freeze_weights=True, backend="eager")) as applied:
        model(X)
    assert "is not used by eager" in notes(applied)
