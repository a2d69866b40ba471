"""What makes compiling and calls quicker changes no result: kernels built together, and the shortcut past Dynamo."""

import copy
import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import compile_explorer as ce
from compile_explorer.torch_private.measuring.trials import empty_compile_caches
from compile_explorer.torch_private.optimisations.shortcuts import Shortcut
from tests.models import build, tokens
from tests.runtime.blocks import Block, rows, stack, states


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def taken(monkeypatch):
    """For each try of a shortcut, whether it held."""
    answers, holds = [], Shortcut.holds
    monkeypatch.setattr(Shortcut, "holds", lambda *args: answers.append(holds(*args)) or answers[-1])
    return answers


def test_a_blocks_kernels_are_built_as_one_library_for_each_thread_and_found_again_on_disk(
    monkeypatch, taken
):
    from torch._inductor.cpp_builder import CppBuilder

    built, build_library = [], CppBuilder.build
    monkeypatch.setattr(
        CppBuilder, "build", lambda self: built.append(self.get_target_file_path()) or build_library(self)
    )
    with empty_compile_caches(), torch._inductor.config.patch(compile_threads=2):
        for _ in range(2):
            model = build("llama", num_hidden_layers=2)
            expected = model(tokens()).logits
            applied = ce.apply(model, ce.Plan.regional(backend="inductor"))
            assert_close([model(tokens()).logits for _ in range(2)], [expected] * 2)
            assert states(applied) == {"compiled": 1, "reused": 1}
            torch._inductor.utils.clear_caches()
    assert applied.artifacts("model.layers.0")["Inductor code"].count("cpp_pybinding(") > 2
    assert sum(path.endswith(".main.so") for path in built) == 2
    assert taken == [True] * 4


class Scales(Block):
    scale = 2.0

    def forward(self, x):
        return self.linear(x) * self.scale


CHANGES = {
    "a hook": lambda layer: layer.linear.register_forward_hook(lambda module, inputs, output: -output),
    "an attribute": lambda layer: setattr(layer, "scale", 3.0),
    "a child": lambda layer: setattr(layer, "linear", torch.nn.Tanh()),
    "no bias": lambda layer: setattr(layer.linear, "bias", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_shortcut_sees_a_change_to_one_block(change, taken):
    model, x = stack(Scales, 2), rows().detach()
    reference = copy.deepcopy(model)
    ce.apply(model, ce.Plan.regional(backend="inductor"))
    model(x), model(x)
    for each in (model, reference):
        CHANGES[change](each.layers[1])
    assert_close(model(x), reference(x))
    assert taken == [True, True, True, False]


def test_the_shortcut_yields_to_a_stance_a_dispatch_mode_and_a_reset(taken):
    model, x = stack(Scales, 1), rows().detach()
    applied = ce.apply(model, ce.Plan().compile("layers", backend="inductor"))
    model(x), model(x)
    with torch.compiler.set_stance("force_eager"):
        model(x)
    model(x)
    with FlopCounterMode(display=False) as counter:
        model(x)
    model(x)
    torch.compiler.reset()
    model(x)
    assert taken == [True, True, True, False]  # Under the stance and the mode it is not even tried.
    assert counter.get_total_flops() == 2 * 4 * 8 * 8
    assert (applied.status()["layers.0"].eager_calls, applied.compilations) == (2, 2)


def test_the_shortcut_holds_where_guards_have_no_link_to_their_cache_entry(monkeypatch, taken):
    model, x = stack(Scales, 1), rows().detach()
    applied = ce.apply(model, ce.Plan().compile("layers", backend="aot_eager"))
    expected = model(x)
    [shortcut] = applied._runners["layers.0"].forward.entry.shortcuts.values()
    monkeypatch.delattr(shortcut._guards, "cache_entry", raising=False)
    assert_close(model(x), expected)
    assert taken == [True]


def test_shortcuts_keep_neither_the_model_nor_its_graphs_alive():
    model, x = stack(Scales, 2), rows().detach()
    applied = ce.apply(model, ce.Plan.regional(backend="inductor"))
    model(x), model(x)
    [graph] = applied._runners["layers.0"].forward.entry.shortcuts
    references = [weakref.ref(part) for part in (model.layers[0], model.layers[0].linear.weight, graph)]
    del model, applied, graph
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_graph_that_enters_a_mode_takes_no_shortcut_and_a_plain_one_does(taken):
    class Maps(Block):
        def forward(self, x):
            return torch.vmap(torch.sin)(self.linear(x))

    for block, expected in ((Maps, []), (Scales, [True])):
        model, x = stack(block, 1), rows().detach()
        eager = model(x)
        applied = ce.apply(model, ce.Plan().compile("layers", backend="eager"))
        assert_close([model(x), model(x)], [eager, eager])
        assert (states(applied), taken) == ({"compiled": 1}, expected)


@torch.enable_grad()
def test_with_gradients_each_graph_has_a_shortcut_and_gradients_equal_eagers(taken):
    model, reference = stack(depth=1), stack(depth=1)
    ce.apply(model, ce.Plan().compile("layers", backend="aot_eager"))
    for each in (model, reference):
        for count in (4, 4, 6, 6):
            each(rows(count)).sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert taken == [True, False, True]


@torch.enable_grad()
@pytest.mark.parametrize("depth", [1, 2])
def test_a_weight_that_is_unfrozen_between_steps_gets_its_gradient(depth):
    model, reference = stack(depth=depth), stack(depth=depth)
    ce.apply(model, ce.Plan().compile("layers", backend="aot_eager"))
    for each in (model, reference):
        for is_trained in (False, False, False, True):
            each.layers[0].linear.weight.requires_grad_(is_trained)
            each(rows()).sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def test_a_weight_whose_data_is_swapped_for_another_layout_is_read_as_it_is():
    model, x = stack(depth=1), rows().detach()
    reference = copy.deepcopy(model)
    applied = ce.apply(model, ce.Plan().compile("layers", backend="inductor"))
    model(x), model(x), model(x)
    for each in (model, reference):
        weight = each.layers[0].linear.weight
        weight.data = weight.data.t()
    assert_close(model(x), reference(x))
    assert states(applied) == {"compiled": 1}
