"""The explorer from Python, with no job running."""

import subprocess
import sys
from types import SimpleNamespace

import ipywidgets
import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer import errors
from compile_explorer.plans.plan import Plan
from tests.models import build
from tests.ui.widgets import Block, stack, text


def test_the_text_tree_shows_switches_backends_and_matches(explore):
    ex = explore(plan=Plan.regional(backend="aot_eager").eager("model.layers.0"))
    ex.selector = "model.layers[:2].mlp, lm_head"
    assert repr(ex).splitlines() == [
        "[-]   LlamaForCausalLM                      140K  aot_eager",
        "[-]     model LlamaModel                    132K  aot_eager",
        "[ ]       embed_tokens Embedding           8.19K",
        "[-]     + layers LlamaDecoderLayer × 4      123K  aot_eager  2 matches",
        "[ ]       norm LlamaRMSNorm                   64",
        "[ ]       rotary_emb LlamaRotaryEmbedding      0",
        "[ ]     lm_head Linear                     8.19K             match",
    ]
    assert ex.matches == ["model.layers.0.mlp", "model.layers.1.mlp", "lm_head"]


def test_expand_collapse_and_search_choose_the_rows(explore):
    ex = explore()
    ex.expand("model.layers.1.mlp")
    assert repr(ex).count("gate_proj") == 1
    ex.collapse()
    assert len(repr(ex).splitlines()) == 1
    ex.search("GATE")
    assert repr(ex).count("gate_proj") == 4
    assert "lm_head" not in repr(ex)
    ex.search("layers.2")
    assert [line.split()[-3] for line in repr(ex).splitlines()[3:]] == ["2"]
    ex.expand("model.layers.2")
    assert "self_attn" in repr(ex)
    assert "q_proj" not in repr(ex)
    ex.search("nonesuch")
    assert repr(ex) == "No module has 'nonesuch' in its name, path or class."


def test_tied_weights_and_the_users_own_compiles_are_tagged(explore):
    model = build("gpt2", n_layer=2)
    model.transformer.ln_f = torch.compile(model.transformer.ln_f, backend="eager")
    lines = repr(explore(model)).splitlines()
    assert [line.split()[2] for line in lines if line.endswith("tied")] == ["wte", "lm_head"]
    assert [line.split()[:2] for line in lines if line.endswith("already compiled")] == [["[x]", "ln_f"]]


def test_undo_and_redo_walk_through_the_plans(explore):
    ex = explore()
    ex.preset("regional")
    ex.selector = "model.layers[:2]"
    ex.eager()
    plans = [Plan(), Plan.regional(), Plan.regional().eager("model.layers[:2]")]
    for step, index in [(ex.redo, 2), (ex.undo, 1), (ex.undo, 0), (ex.undo, 0), (ex.redo, 1), (ex.redo, 2)]:
        step()
        assert ex.plan == plans[index]


def test_presets_keep_the_backend_in_use(explore):
    ex = explore(plan=Plan().compile("lm_head", backend="aot_eager"))
    ex.preset("regional+rest")
    assert ex.plan == Plan.regional(backend="aot_eager").compile("@rest", backend="aot_eager")
    ex.preset("full")
    assert ex.plan == Plan.full(backend="aot_eager")


def test_compile_changes_only_the_settings_named_and_a_mode_leaves_with_its_backend(explore):
    ex = explore(plan=Plan.regional(backend="inductor", mode="max-autotune"))
    ex.compile("@repeated", dynamic=True)
    assert ex.plan == Plan.regional(backend="inductor", mode="max-autotune", dynamic=True)
    ex.compile("@repeated", backend="aot_eager")
    assert ex.plan == Plan.regional(backend="aot_eager", dynamic=True)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda ex: ex.compile("model.layres"), "Nearest: 'model.layers'"),
        (lambda ex: ex.compile("**.nothing"), "matches nothing"),
        (lambda ex: ex.compile(), "The selector box is empty"),
        (lambda ex: ex.compile("lm_head", backend="inducter"), "Nearest: 'inductor'"),
        (lambda ex: ex.compile("lm_head", fulgraph=True), "Nearest: 'fullgraph'"),
        (lambda ex: setattr(ex, "plan", "@repeated"), "Expected a ce.Plan"),
        (lambda ex: setattr(ex, "plan", Plan().compile("encoder")), "no module 'encoder'"),
        (lambda ex: ex.preset("regionl"), "Nearest: 'regional'"),
        (lambda ex: ex.show("histroy"), "Nearest: 'history'"),
        (lambda ex: ex.inspect("**.mlp"), "matches several modules"),
        (lambda ex: ex.restore(0), "this explorer has 0 trials"),
        (lambda ex: ex.run(sampling_s=-1), "sampling_s is a number of seconds"),
        (lambda ex: ex.load_plan("no-such-plan.json"), "Check the path"),
        (lambda ex: ex.load_recipe({}, "memo"), "Nearest: 'nemo'"),
        (lambda ex: ex.save_report("report.html"), "Run one first"),
        (lambda ex: ex.save_trace("trace.json"), "Profile first"),
    ],
)
def test_a_mistake_is_raised_and_shown_and_the_plan_stays(explore, mistake, advice):
    ex = explore(plan=Plan.regional())
    assert advice not in text(ex)
    with pytest.raises(ce.ExplorerError, match=advice):
        mistake(ex)
    assert advice in text(ex)
    assert ex.plan == Plan.regional()
    assert not ex.running
    ex.preset("full")
    assert advice not in text(ex)


def test_a_selector_typo_is_raised_and_stays_in_the_box(explore):
    ex = explore()
    box = ex._shown().selector.link
    with pytest.raises(errors.SelectorError, match=r"Nearest: 'model\.layers'"):
        ex.selector = "model.layres"
    assert box.answer["text"] == "model.layres"
    assert "Nearest: 'model.layers'" in box.answer["error"]
    assert ex.matches == []


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ((42,), "Expected a torch.nn.Module"),
        ((nn.Linear,), "pass an instance"),
        ((SimpleNamespace(unet=Block(), vae=nn.ReLU()),), "cannot be called, so say what a step does"),
        ((Block(),), "needs inputs"),
        ((ce.Workload(*stack()), torch.ones(1)), "has its inputs and settings already"),
    ],
)
def test_what_cannot_be_explored_is_refused(arguments, advice):
    with pytest.raises(ce.ExplorerError, match=advice):
        ce.explore(*arguments)


def test_a_name_that_cannot_be_loaded_is_refused(tmp_path):
    with pytest.raises(errors.ModelError, match=r"(?s)Cannot load the model.*Check the name"):
        ce.explore(str(tmp_path))


def test_a_model_without_weights_can_be_planned_for_but_not_run(explore):
    with torch.device("meta"):
        ex = explore(build("llama"))
    assert "Load its weights first" in text(ex)
    ex.preset("regional")
    assert "[x]     + layers LlamaDecoderLayer × 12" in repr(ex)
    with pytest.raises(errors.ModelError, match="meta device"):
        ex.run()


def test_a_model_that_was_rebuilt_under_the_tree_is_not_run(explore):
    model, inputs = stack()
    ex = explore(model, inputs)
    model.append(Block())
    with pytest.raises(errors.ModelError, match=r"Call ce\.explore again"):
        ex.run()


@pytest.mark.slow
def test_a_terminal_gets_the_text_tree_of_the_built_in_model_without_a_download():
    code = "import compile_explorer as ce; ce.explore(in_process=True)"
    shell = [sys.executable, "-m", "IPython", "--quick", "--HistoryManager.enabled=False", "-c"]
    offline = "import os; os.environ['HF_HUB_OFFLINE'] = '1'; "
    printed = subprocess.run([*shell, offline + code], capture_output=True, text=True, check=True).stdout
    assert "+ layers LlamaDecoderLayer × 12" in printed
    assert "picture" not in printed


def test_the_widget_is_one_ipywidget_until_the_explorer_closes(explore):
    ex = explore(*stack())
    assert ipywidgets.VBox([ex.widget]).children == (ex.widget,)
    ex.close()
    with pytest.raises(ce.ExplorerError, match="closed"):
        _ = ex.widget
