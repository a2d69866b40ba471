"""Objects that hold modules, and keywords after a path."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import ModelError, SelectorError
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.ui.model.selector_help import completions
from tests.pipelines import stable_diffusion


@pytest.fixture(scope="module")
def pipe():
    return stable_diffusion()


def stack(number=2):
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(number)))


@dataclass(slots=True)
class Slotted:
    first: nn.Module
    second: nn.Module


def test_the_components_are_the_top_rows(pipe):
    root = ModuleTree(pipe).root
    assert (root.class_name, list(root.children)) == (
        "StableDiffusionPipeline",
        ["vae", "text_encoder", "unet"],
    )
    assert root.parameters == sum(
        p.numel() for name in root.children for p in getattr(pipe, name).parameters()
    )


def test_repeated_follows_the_declared_blocks(pipe):
    declared = [path for path, m in pipe.unet.named_modules() if type(m).__name__ == "BasicTransformerBlock"]
    assert ce.select(pipe.unet, "@repeated") == declared
    assert "mid_block.attentions.0.transformer_blocks.0" in declared
    assert "mid_block.resnets" in ce.select(pipe.unet, "@rest")


def test_a_declaration_that_names_nothing_leaves_the_groups():
    model = stack()
    model._repeated_blocks = ["Missing"]
    assert ce.select(model, "@repeated") == ["0", "1"]


@pytest.mark.parametrize("keyword", ["@repeated", "@rest", "@layers", "@root", "@repeated.norm1"])
def test_a_keyword_after_a_path_takes_that_module_for_the_model(pipe, keyword):
    alone = [f"unet.{path}".rstrip(".") for path in ce.select(pipe.unet, keyword)]
    assert alone
    assert ce.select(pipe, f"unet.{keyword}") == alone


@pytest.mark.parametrize("keyword", ["@repeated", "@rest", "@layers"])
def test_a_keyword_on_a_pipeline_is_that_of_each_component(pipe, keyword):
    assert ce.select(pipe, keyword) == ce.select(pipe, f"*.{keyword}")
    assert {path.partition(".")[0] for path in ce.select(pipe, keyword)} >= {"text_encoder", "unet"}


def test_the_selector_box_completes_a_keyword_after_a_path(pipe):
    assert completions(ModuleTree(pipe), "unet.@rep") == ["unet.@repeated"]


def test_alike_components_are_no_repeat_group():
    holder = SimpleNamespace(encoder_1=stack(), encoder_2=stack())
    assert ce.select(holder, "@repeated") == ["encoder_1.0", "encoder_1.1", "encoder_2.0", "encoder_2.1"]


@pytest.mark.parametrize(
    ("holder", "paths"),
    [
        (Slotted(stack(), stack()), ["first", "second"]),
        ({"a": stack(), "rate": 0.1}, ["a"]),
        ([stack(), stack()], ["0", "1"]),
        (namedtuple("Pair", "left right")(stack(), stack()), ["left", "right"]),
        (SimpleNamespace(experts=[stack()], heads={"a": stack()}, sizes=[1]), ["experts.0", "heads.a"]),
    ],
)
def test_any_object_that_holds_modules_will_do_and_exports_as_code(holder, paths):
    assert ce.select(holder, ":Sequential") == paths
    exec(ce.Plan.full(backend="eager").to_code(holder), {"model": holder})
    nodes = ModuleTree(holder).nodes
    assert all("forward" in vars(nodes[path].module) for path in paths)


@pytest.mark.parametrize(
    ("holder", "message"),
    [
        (
            SimpleNamespace(scheduler=object(), steps=4),
            r"It has scheduler \(object\), steps \(int\), and none",
        ),
        (SimpleNamespace(pipe=SimpleNamespace(unet=stack())), "its 'pipe' holds unet. Pass that"),
        ((stack(), 1), "separate arguments"),
    ],
)
def test_an_object_without_modules_is_told_what_it_has(holder, message):
    for call in (
        lambda: ce.select(holder, "*"),
        lambda: ce.apply(holder, ce.Plan()),
        lambda: ce.explore(holder),
    ):
        with pytest.raises(ModelError, match=message):
            call()


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        (
            "model.layers.*",
            r"holds vae \(AutoencoderKL\), text_encoder .* 2 × CLIPEncoderLayer in text_encoder",
        ),
        ("transformer.@repeated", r"no module 'transformer'.*holds vae \(AutoencoderKL\)"),
        ("unet.@repeatd", r"Nearest: 'unet.@repeated'"),
    ],
)
def test_a_plan_for_another_model_is_told_what_there_is(pipe, selector, message):
    with pytest.raises(SelectorError, match=message):
        ce.apply(pipe, ce.Plan().compile(selector))
