import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import ModelError
from compile_explorer.plans.regions import resolve
from compile_explorer.structure.repeats import holders, repeated_nodes
from compile_explorer.structure.tree import ModuleTree
from tests.models import ARCHITECTURES, build
from tests.shapes import Block, linear, models_with_aliases, skeleton


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_meta_model_has_the_paths_classes_and_sizes_that_torch_reports(name):
    model = skeleton(name)
    assert [(n.path, n.class_name, n.parameters) for n in ModuleTree(model).nodes.values()] == [
        (path, type(module).__name__, sum(p.numel() for p in module.parameters()))
        for path, module in model.named_modules()
    ]


@given(models_with_aliases())
def test_any_model_is_listed_in_named_modules_order_and_parents_can_go_first(model):
    tree = ModuleTree(model)
    assert [(path, node.module) for path, node in tree.nodes.items()] == list(model.named_modules())
    position = {node: index for index, node in enumerate(tree.parents_first())}
    assert set(position) == set(tree.nodes.values())
    assert all(position[node] < position[child] for node in position for child in node.children.values())


def test_tied_weights_name_each_other():
    assert ModuleTree(skeleton("gpt2")).tied_weights == {
        "transformer.wte": ("lm_head",),
        "lm_head": ("transformer.wte",),
    }


def test_a_child_that_holds_its_parent_ends_the_walk():
    model = Block(child=Block())
    model.child.parent = model
    assert list(ModuleTree(model).nodes) == ["", "child"]


def test_lazy_layers_have_no_size_yet():
    assert ModuleTree(Block(lazy=nn.LazyLinear(4), known=linear(2))).root.parameters == 6


@pytest.mark.parametrize("in_place", [False, True])
def test_the_tree_tells_what_is_compiled_or_repeated_and_what_holds_such_modules(in_place):
    model = skeleton("llama", num_hidden_layers=2)
    if in_place:
        model.model.layers[1].compile(backend="eager")
    else:
        model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    tree = ModuleTree(model)

    def paths(test):
        return [path for path, node in tree.nodes.items() if test(node)]

    repeated = repeated_nodes(tree)
    assert paths(lambda node: node.compiled_by_user) == ["model.layers.1"]
    assert paths(lambda node: node.holds_compiled) == ["", "model", "model.layers"]
    assert paths(repeated.__contains__) == ["model.layers.0", "model.layers.1"]
    assert paths(holders(tree, repeated, tree.root).__contains__) == ["", "model", "model.layers"]


def test_only_modules_that_are_called_have_a_forward():
    model = Block(hooked=nn.ModuleList([linear()]), bare=nn.Module(), given=nn.Module())
    model.hooked.forward = model.given.forward = torch.neg
    nodes = ModuleTree(model).nodes
    assert [path for path in nodes if nodes[path].has_forward] == ["", "hooked.0", "given"]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_has_a_forward():
    assert ModuleTree(Block(scripted=torch.jit.script(linear()))).nodes["scripted"].has_forward


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (SimpleNamespace(size=1, name="a"), r"It has size \(int\), name \(str\), and none is a module"),
        (nn.Linear, "pass an instance"),
        (torch.sin, "ce.compile_function"),
        (None, "got a NoneType"),
    ],
)
def test_what_is_no_module_is_refused_with_advice(value, advice):
    with pytest.raises(ModelError, match=advice):
        ce.select(value, "@root")


def explore_structure(model):
    ce.find_repeats(model)
    ce.select(model, "**.mlp, @layers, :*Norm, !**.layers[0]")
    return resolve(model, ce.Plan().compile("@repeated, @rest").eager("**.layers[::2].mlp"))


def test_nothing_runs_a_forward_pass():
    model, calls = build("llama", num_hidden_layers=2), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, args: calls.append(module))
    assert explore_structure(model)
    assert calls == []


def test_work_grows_linearly_with_the_model():
    def lines_run(layers):
        blocks = (Block(attention=Block(q=linear(1)), mlp=linear(1)) for _ in range(layers))
        model, lines, previous = Block(layers=nn.ModuleList(blocks)), 0, sys.gettrace()

        def count(*_):
            nonlocal lines
            lines += 1
            return count

        sys.settrace(count)
        try:
            explore_structure(model)
        finally:
            sys.settrace(previous)
        return lines

    lines_run(2)  # Fills the caches of compiled patterns.
    assert lines_run(200) < 10.5 * lines_run(20)


def test_modules_shared_at_every_level_are_visited_once():
    model = Block(layers=nn.ModuleList([linear(), linear()]))
    for _ in range(60):
        model = Block(left=model, right=model)
    assert len(resolve(model, ce.Plan().compile("@repeated, @rest, :Linear"))) == 2
