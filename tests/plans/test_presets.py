"""A preset's name means the same regions wherever it is given."""

import pytest

import compile_explorer as ce
from compile_explorer.cli.plan_options import load_plan
from compile_explorer.plans.plan import named_plan
from compile_explorer.plans.presets import PRESETS
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from tests.models import build, tokens

BLOCKS = {"model.layers.0", "model.layers.1"}
REGIONS = {
    "eager": set(),
    "regional": BLOCKS,
    "regional+rest": BLOCKS | {"model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"},
    "linked": BLOCKS,
    "full": {""},
}


@pytest.mark.parametrize("name", PRESETS)
def test_the_explorer_the_command_line_and_tuning_agree(name):
    model = build("llama", num_hidden_layers=2)
    with ce.explore(model, tokens(), in_process=True) as ex:
        ex.preset(name)
    plans = [ex.plan, load_plan(name, {}), *([named_plan(name, Settings())] if ex.plan.rules else [])]
    assert [set(resolve(model, plan)) for plan in plans] == [REGIONS[name]] * len(plans)
    assert {plan.is_linked for plan in plans} == {name == "linked"}


def test_the_explorer_keeps_the_link_until_some_blocks_differ():
    with ce.explore(build("llama", num_hidden_layers=3), tokens(), in_process=True) as ex:
        ex.preset("linked")
        ex.compile("@repeated", backend="eager")
        assert ex.plan == ce.Plan.linked(backend="eager")
        ex.eager("model.layers.1")
        assert ex.plan == ce.Plan.regional(backend="eager").eager("model.layers.1")
