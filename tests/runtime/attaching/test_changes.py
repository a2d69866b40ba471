"""The model changes after `apply`: the result is eager's, copies run themselves, and the status tells."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import cloudpickle
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import compile_explorer as ce
from tests.models import CountingBackend, build, tokens
from tests.runtime.blocks import Block, BreaksInChild, rows, stack, states


@pytest.fixture
def accelerator():
    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


class Shifted(Block):
    def forward(self, x):
        return self.linear(x) + 5


def shifted_by(module, x, shift):
    return module.linear(x) + shift


@pytest.mark.parametrize(
    ("cls", "forward"),
    [
        (Block, Shifted.forward),
        (Block, functools.partialmethod(shifted_by, shift=5)),
        (nn.Linear, lambda self, x: x * self.bias),
    ],
    ids=["a region's", "by a descriptor", "a child's"],
)
@pytest.mark.parametrize("nvtx", [False, True])
@pytest.mark.parametrize("selector", ["@repeated", "@root"])
def test_a_forward_patched_on_the_class_counts_until_it_is_taken_back(
    cls, forward, selector, nvtx, monkeypatch
):
    model, reference, backend = stack(), stack(), CountingBackend()
    applied = ce.apply(model, ce.Plan().compile(selector, backend=backend, nvtx=nvtx))
    before = model(rows())
    with monkeypatch.context() as patch:
        patch.setattr(cls, "forward", forward)
        assert_close([model(rows()), model(rows())], [reference(rows())] * 2)
        assert not torch.allclose(reference(rows()), before)
    assert_close(model(rows()), before)
    # Dynamo cannot trace a child's `partialmethod`. In torch 2.14 it fails on one.
    if not (isinstance(forward, functools.partialmethod) and selector == "@root"):
        assert all(status.ran_compiled and not status.eager_calls for status in applied.status().values())
    applied.undo()
    assert vars(model.layers[0]).keys() == vars(reference.layers[0]).keys()


def test_any_other_method_patched_on_the_class_counts_too(monkeypatch):
    class Helped(Block):
        def forward(self, x):
            return self.scaled(self.linear(x))

        def scaled(self, x):
            return x * 2

    model = stack(Helped)
    applied = ce.apply(model, ce.Plan.regional(backend="eager"))
    model(rows())
    monkeypatch.setattr(Helped, "scaled", lambda self, x: x * 3)
    assert_close(model(rows()), stack(Helped)(rows()))
    assert "Helped.scaled was replaced" in applied.status()["layers.0"].reason


def test_a_patched_class_counts_inside_the_users_own_compile(monkeypatch):
    model = stack()
    ce.apply(model, ce.Plan.regional(backend="eager"))
    monkeypatch.setattr(Block, "forward", Shifted.forward)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(rows()), stack()(rows()))


def test_a_swapped_class_that_calls_the_forward_from_before_the_swap():
    class Doubles(Block):
        def forward(self, x):
            return self.earlier(x) * 2

    model, reference, backend = stack(), stack(), CountingBackend()
    ce.apply(model, ce.Plan.regional(backend=backend))
    model(rows())
    for layer in (model.layers[1], reference.layers[1]):
        layer.earlier, layer.__class__ = layer.forward, Doubles
    assert_close(model(rows()), reference(rows()))
    assert backend.calls == 6


def replace_layer(model):
    model.layers[1] = Block()


def replace_forward(model):
    model.layers[1].forward = torch.sin


def delete_forward(model):
    del model.layers[1].forward


@pytest.mark.parametrize("change", [replace_layer, replace_forward, delete_forward])
def test_a_region_that_calls_no_longer_reach_says_so_and_applying_again_mends_it(change):
    model, backend = stack(), CountingBackend()
    plan = ce.Plan.regional(backend=backend)
    applied = ce.apply(model, plan)
    model(rows())
    change(model)
    expected = model(rows())
    assert [status.state for status in applied.status().values()] == ["compiled", "pending", "reused"]
    assert "replaced" in applied.status()["layers.1"].reason
    assert backend.calls == 5
    applied = ce.apply(model, plan)
    assert_close(model(rows()), expected)
    assert backend.calls == 8


def test_a_layer_that_is_wrapped_in_place_goes_on_running_and_its_new_path_is_given():
    model, backend = stack(), CountingBackend()
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    model.layers[1] = nn.Sequential(model.layers[1])
    model(rows())
    assert (backend.calls, applied.status()["layers.1"].state) == (3, "reused")
    assert "'layers.1.0'" in applied.status()["layers.1"].notes[0]


def test_a_wrapper_is_not_trusted_before_a_call_has_come_through_it():
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend="eager"))
    model(rows())
    forward = model.layers[1].forward
    model.layers[1].forward = functools.wraps(forward)(lambda x: forward(x))
    model.layers[2].forward = functools.wraps(model.layers[2].forward)(lambda x: x)
    model(rows())
    assert ["replaced" in status.reason for status in applied.status().values()] == [False, False, True]


@pytest.mark.parametrize("hooked_first", [False, True])
def test_accelerates_hooks_come_and_go_and_the_plan_stays(hooked_first):
    class Doubles(ModelHook):
        def post_forward(self, module, output):
            return output * 2

    def add_hooks(model):
        for layer in model.layers:
            add_hook_to_module(layer, Doubles())

    model, reference, backend = stack(), stack(), CountingBackend()
    changes = [functools.partial(remove_hook_from_module, recurse=True), add_hooks] * 2
    for each in (model, reference) if hooked_first else ():
        add_hooks(each)
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    model(rows())
    for change in changes:
        change(model), change(reference)
        assert [status.reason for status in applied.status().values()] == [""] * 3
        assert_close(model(rows()), reference(rows()))
        with applied.paused():
            assert_close(model(rows()), reference(rows()))
    assert (len(backend.graphs), backend.calls) == (1, 15)
    applied.undo()
    assert inspect.ismethod(model.layers[0]._old_forward)


def test_accelerate_wraps_and_unwraps_and_copies_in_between_are_independent(accelerator):
    model, backend = stack(), CountingBackend()
    reference = accelerator.prepare(stack())
    applied = ce.apply(model, ce.Plan.full(backend=backend))
    model = accelerator.prepare(model)
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)
    assert_close(model(rows()), reference(rows()))
    average = torch.optim.swa_utils.AveragedModel(model)
    nn.init.zeros_(model.layers[0].linear.weight)
    assert_close(average(rows()), reference(rows()))
    assert (backend.calls, states(applied)) == (1, {"compiled": 1})
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    expected = model(rows())
    assert (backend.calls, states(applied)) == (2, {"compiled": 1})
    for twin in (pickle.loads(pickle.dumps(model)), cloudpickle.loads(cloudpickle.dumps(model))):
        assert_close(twin(rows()), expected)
    assert backend.calls == 2
    original = weakref.ref(model)
    accelerator.free_memory()
    del model, applied, expected
    gc.collect()
    assert original() is None


def test_another_plan_compiles_through_what_accelerate_has_wrapped(accelerator):
    model, backend = stack(), CountingBackend()
    ce.apply(model, ce.Plan.full(backend="eager"))
    expected = accelerator.prepare(model)(rows())
    applied = ce.apply(model, ce.Plan.full(backend=backend))
    assert_close(model(rows()), expected)
    assert (backend.calls, states(applied)) == (1, {"compiled": 1})


def replica(module):
    twin = module._replicate_for_data_parallel()
    twin._parameters = dict(module._parameters)
    return twin


@pytest.mark.parametrize("duplicate", [copy.copy, replica, copy.deepcopy])
def test_a_copy_of_a_region_runs_itself(duplicate):
    class Scales(Block):
        scale = 1.0

        def forward(self, x):
            return x * self.scale

    model, backend = stack(Scales), CountingBackend()
    ce.apply(model, ce.Plan.regional(backend=backend))
    twin = duplicate(model.layers[0])
    twin.scale = 9.0
    assert_close([twin(rows()), twin.forward(rows()), model(rows())], [rows() * 9, rows() * 9, rows()])
    assert backend.calls == 3
    assert not {"forward", "__getstate__"} & vars(twin).keys()


def test_a_region_with_a_deepcopy_of_its_own_is_copied_whole():
    model = stack()
    ce.apply(model, ce.Plan().compile(":Linear", backend="eager"))
    parametrize.register_parametrization(model.layers[0].linear, "weight", nn.Tanh())
    expected, twin = model(rows()), copy.deepcopy(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert_close([twin(rows()), model(rows())], [expected, rows()])


def test_the_forward_can_be_inspected_as_a_method():
    model = stack()
    ce.apply(model, ce.Plan.full(backend="eager"))
    assert (model.forward.__code__.co_varnames[:2], model.forward.__self__) == (("self", "x"), model)


@torch.no_grad()
def test_weights_that_are_tensor_subclasses_can_be_moved_after_a_call():
    """Quantised weights are such, and `.to()` swaps them, which no weak reference may be left to hinder."""
    model, backend = stack(), CountingBackend()
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    for layer in model.layers:
        layer.linear.weight = nn.Parameter(TwoTensor(layer.linear.weight + 0, layer.linear.weight + 1))
    expected = model(rows().detach())
    assert_close(model.to("cpu")(rows().detach()).b, expected.b)
    assert all(status.ran_compiled and not status.eager_calls for status in applied.status().values())


@torch.no_grad()
def test_the_backend_is_chosen_for_the_device_of_the_call(monkeypatch):
    from compile_explorer.torch_private import compilers

    monkeypatch.setattr(compilers, "why_inductor_cannot_run", lambda kind: "no kernels" * (kind == "meta"))
    model = stack()
    applied = ce.apply(model, ce.Plan.regional())
    assert applied.status()["layers.0"].backend == "inductor"
    assert model.to("meta")(rows().to("meta")).is_meta
    for status in applied.status().values():
        assert (status.backend, status.ran_compiled) == ("aot_eager", True)
        assert "cannot run on meta" in status.notes[0]


@torch.no_grad()
def test_the_whole_model_plan_compiles_the_encoder_that_generate_calls():
    model, backend = build("t5", num_layers=1), CountingBackend()
    generate = functools.partial(model.generate, tokens(), min_new_tokens=1, max_new_tokens=1)
    forward = functools.partial(model, tokens(), decoder_input_ids=tokens(2), use_cache=False)
    expected = generate(), forward().logits
    applied = ce.apply(model, ce.Plan.full(backend=backend))
    assert_close((generate(), forward().logits), expected)
    [status] = applied.status().values()
    assert (backend.calls, status.graphs_built, status.state) == (3, 3, "compiled")
    assert status.notes == ("'encoder' is called past the region's forward, and ran by itself, compiled.",)
    applied.undo()
    assert "forward" not in vars(model.encoder)


@torch.no_grad()
def test_the_whole_model_plan_leaves_no_part_of_a_vision_language_model_eager():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=4, patch_size=2, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=8, **sizes),
        image_token_id=7,
        vision_feature_layer=-1,
    )
    model, backend = transformers.LlavaForConditionalGeneration(config).eval(), CountingBackend()
    inputs = {"input_ids": torch.tensor([[1, 7, 7, 7, 7, 3]]), "pixel_values": torch.randn(1, 3, 4, 4)}
    expected = model.generate(**inputs, max_new_tokens=1)
    applied = ce.apply(model, ce.Plan.full(backend=backend))
    assert_close(model.generate(**inputs, max_new_tokens=1), expected)
    code = applied.artifacts("")["FX graph"]
    assert ("conv2d" in code, "linear_2" in code, "lm_head" in code) == (True, True, True)


def test_a_region_that_has_run_says_when_an_enclosing_compile_takes_it_over():
    model = stack(BreaksInChild)
    applied = ce.apply(model, ce.Plan().compile(":Linear", backend="eager"))
    model(rows())
    torch.compile(model.layers[0], backend="eager")(rows())
    assert ["enclosing" in " ".join(s.notes) for s in applied.status().values()] == [True, False, False]


def nested(levels):
    return functools.reduce(lambda inner, _: nn.Sequential(inner), range(levels), nn.Linear(2, 2))


def test_nesting_up_to_the_limit_is_applied_and_past_it_refused():
    with ce.apply(nested(500), ce.Plan.full(backend="eager").eager(":Linear").compile(":Linear")) as applied:
        assert [path.count(".") for path in applied.status()] == [499]
    with pytest.raises(ce.ExplorerError, match="more than 500 levels"):
        ce.apply(nested(501), ce.Plan.full(backend="eager"))


def test_applying_visits_each_module_a_fixed_number_of_times(monkeypatch):
    visits, named_modules = [], nn.Module.named_modules
    monkeypatch.setattr(
        nn.Module, "named_modules", lambda *a, **k: visits.append(a[0]) or named_modules(*a, **k)
    )

    def count(blocks):
        visits.clear()
        model = nn.Sequential(*(nn.Sequential(nn.ReLU(), nn.ReLU()) for _ in range(blocks)))
        with ce.apply(model, ce.Plan.regional(backend="eager")) as applied:
            applied.status()
        own = set(model.modules())  # Plans that other tests left on their models are looked at too.
        return sum(module in own for module in visits)

    assert count(80) <= 4 * count(20)
