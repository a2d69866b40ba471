"""`dynamo=`: Dynamo's settings for a rule's own regions."""

import json
import threading

import pytest
import torch
import transformers
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import BackendError, FileError, PlanError
from compile_explorer.torch_private.dynamo import region_settings
from tests.models import tokens
from tests.planted import spend
from tests.runtime.blocks import Block, gradients, rows, stack

CAPTURE = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}


class Expert(Block):
    def forward(self, x):
        (chosen,) = torch.where(x[:, 0] > 0)
        return x.index_add(0, chosen, self.linear(x[chosen]))


class BreaksAnyway(Block):
    def forward(self, x):
        x = self.linear(x)
        torch._dynamo.graph_break()
        return x * (x > 0).sum().item() + 1


class Looping(Block):
    def forward(self, x):
        for _ in range(2):
            x = self.linear(x).tanh() * (x > 0).sum().item()
        return x


class Graphs(list):
    """A backend that keeps the code of each graph that runs."""

    def __call__(self, graph, example_inputs):
        return lambda *inputs: self.append(graph.code) or graph(*inputs)


def states(applied):
    return [status.state for status in applied.status().values()]


def capturing_in(paths, backend="eager"):
    return ce.Plan.regional(backend=backend).compile(paths, backend=backend, dynamo=CAPTURE)


@pytest.mark.parametrize("block", [Expert, Looping])
@pytest.mark.parametrize("first", [0, 1])
def test_they_hold_for_their_own_regions_alone(block, first):
    model, x = stack(block, 4), rows()
    expected = model(x)
    with ce.apply(model, capturing_in(f"layers[{first}::2]")) as applied:
        torch.testing.assert_close(model(x), expected)
    assert states(applied)[first::2] == ["compiled", "reused"]
    assert all(status.breaks for status in list(applied.status().values())[1 - first :: 2])
    assert not torch._dynamo.config.capture_scalar_outputs


@pytest.mark.parametrize("own", [0, 1])
def test_they_hold_after_a_graph_break_in_code_that_other_regions_share(own):
    model = stack(BreaksAnyway, 2)
    with ce.apply(model, capturing_in(f"layers.{own}")) as applied:
        model(rows())
    for index in range(2):
        assert (".item()" in applied.artifacts(f"layers.{index}")["FX graph"]) is (index == own)


def test_they_overrule_global_settings():
    model = stack(Expert, 2)
    plan = ce.Plan.regional(backend="eager").compile(
        "layers.1", backend="eager", dynamo=dict.fromkeys(CAPTURE, False)
    )
    with torch._dynamo.config.patch(CAPTURE), ce.apply(model, plan) as applied:
        model(rows())
        assert torch._dynamo.config.capture_scalar_outputs
    assert states(applied) == ["compiled", "partial"]


def test_neither_the_models_eager_code_nor_another_threads_compile_sees_them():
    seen, graphs = [], Graphs()
    own = torch.compile(lambda x: x * (x > 0).sum().item(), backend=lambda *given: graphs(*given))
    thread = threading.Thread(target=own, args=(rows(),))

    def starting_the_thread(graph, example_inputs):
        if thread.ident is None:
            thread.start()
            thread.join(0.2)
        return graph.forward

    @torch.compiler.disable
    def look():
        seen.append(torch._dynamo.config.capture_scalar_outputs)

    def function(x):
        x = x.sin()
        look()
        return x.cos()

    ce.compile_function(function, backend=starting_the_thread, dynamo=CAPTURE)(rows())
    thread.join()
    assert seen == [False]
    assert graphs
    assert not any(".item()" in code for code in graphs)


def test_they_end_with_a_compile_that_fails():
    model = stack(Expert, 2)
    with ce.apply(model, ce.Plan.regional(backend=lambda *_: 1 / 0, dynamo=CAPTURE)) as applied:
        model(rows())
    assert states(applied) == ["fell_back"] * 2
    assert not torch._dynamo.config.capture_dynamic_output_shape_ops


def test_a_plans_functions_get_theirs():
    def loss(x):
        return x[x > 0].sum()

    plan = ce.Plan().compile_functions(backend="eager", dynamo=CAPTURE)
    for function, state in [
        (ce.compile_function(loss, backend="eager"), "partial"),
        (ce.compile_function(loss, plan), "compiled"),
    ]:
        assert function(rows()) == loss(rows())
        assert function.status().state == state


def test_training_gives_eagers_gradients_also_for_an_expert_without_rows():
    model = stack(Expert, 2)
    for x in (rows(), torch.full((4, 8), -9.0, requires_grad=True)):
        found = []
        for plan in (ce.Plan(), ce.Plan.regional(backend="aot_eager", dynamo=CAPTURE)):
            model.zero_grad()
            with ce.apply(model, plan) as applied:
                model(x).square().sum().backward()
            found.append(gradients(model))
        torch.testing.assert_close(*found)
        assert set(states(applied)) <= {"compiled", "reused"}


@pytest.mark.parametrize(
    ("block", "dynamo", "why"),
    [
        (Block, CAPTURE, None),
        (Expert, CAPTURE, "depends on a tensor's values"),
        (Block, {"specialize_float": False}, "specialize_float"),
    ],
)
def test_a_linked_plan_links_or_says_why_not(block, dynamo, why):
    model, x = stack(block), rows()
    expected = model(x)
    with ce.apply(model, ce.Plan.linked(backend="eager", dynamo=dynamo)) as applied:
        torch.testing.assert_close(model(x), expected)
    assert states(applied) == ["compiled", "reused", "reused"]
    notes = " ".join(applied.status()["layers.0"].notes)
    assert why in notes if why else not notes


def test_a_linked_graph_is_traced_under_them():
    class Recurrent(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.rnn = nn.RNN(8, 8)

        def forward(self, x):
            return self.rnn(x)[0]

    model, x = stack(Recurrent, 2), rows(2)
    expected = model(x)
    for dynamo in ({"allow_rnn": True}, None):
        with ce.apply(model, ce.Plan.linked(backend="eager", dynamo=dynamo)) as applied:
            torch.testing.assert_close(model(x), expected)
        assert ("Linked graph" in applied.artifacts("layers.0")) is bool(dynamo)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"dynamo": {"capture_scalar_output": True}}, "Nearest: 'capture_scalar_outputs'"),
        ({"dynamo": {"torch._dynamo.config.allow_rnn": True}}, "Nearest: 'allow_rnn'"),
        ({"dynamo": {"capture_scalar_outputs": "yes"}}, "takes True or False, not 'yes'"),
        ({"dynamo": {"capture_scalar_outputs": 1}}, "takes True or False, not 1"),
        ({"dynamo": {"automatic_dynamic_shapes_mark_as": True}}, '"dynamic" or "unbacked"'),
        ({"dynamo": ["capture_scalar_outputs"]}, "values by name"),
        ({"dynamo": {"suppress_errors": True}}, "Use on_error="),
        ({"dynamo": {"cache_size_limit": 64}}, "Use recompile_limit="),
        ({"dynamo": {"disable": True}}, "plan.eager"),
        ({"dynamo": {"skip_nnmodule_hook_guards": True}}, "eager's result"),
        ({"dynamo": {"compiled_autograd": True}}, "cannot hold for one region"),
        ({"dynamo": {"repro_after": "aot"}}, "not known to hold for one region"),
        ({"dynamo": {"assume_static_by_default": True}, "dynamic": True}, "give only one"),
        ({"capture_scalar_outputs": True}, 'dynamo={"capture_scalar_outputs": True}'),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(keywords, cause):
    with pytest.raises(PlanError) as error:
        ce.Plan.regional(**keywords)
    assert cause in str(error.value)


def test_one_that_this_torch_lacks_is_refused_before_anything_runs(monkeypatch):
    monkeypatch.setitem(region_settings.VALUES, "from_a_later_torch", (True, False))
    with pytest.raises(BackendError, match="'from_a_later_torch' in torch"):
        ce.apply(stack(), ce.Plan.regional(backend="eager", dynamo={"from_a_later_torch": True}))


def test_a_plan_keeps_them_in_its_repr_and_its_file(tmp_path):
    given = dict(reversed(CAPTURE.items()))
    plan = ce.Plan.linked(dynamo=given).compile_functions(
        dynamo={"automatic_dynamic_shapes_mark_as": "unbacked"}
    )
    given.clear()
    assert eval(repr(plan)) == plan
    assert repr(ce.Plan.linked(dynamo=CAPTURE))[:-1] in repr(plan)
    assert ce.Plan.regional(dynamo={}) == ce.Plan.regional()

    plan.save(file := tmp_path / "plan.json")
    text = file.read_text()
    assert json.loads(text)["version"] == 3
    file.write_text(text.replace("true", '"True"'))
    assert ce.Plan.load(file) == plan
    file.write_text(text.replace("capture_scalar_outputs", "suppress_errors"))
    with pytest.raises(FileError, match=r"rules\[0\].*on_error"):
        ce.Plan.load(file)


@pytest.mark.parametrize("block", [Expert, BreaksAnyway, Looping])
@pytest.mark.parametrize("first", [0, 1])
def test_exported_code_keeps_the_same_operations_in_the_same_blocks_graphs(block, first):
    graphs = Graphs()

    def recording(graph, example_inputs):
        return graphs(graph, example_inputs)

    def captured():
        found = []
        for layer in model.layers:
            graphs.clear()
            torch.testing.assert_close(layer(rows()), block.forward(layer, rows()))
            found.append(any(".item()" in code or "torch.where" in code for code in graphs))
        return found

    model, plan = stack(block, 4), capturing_in(f"layers[{first}::2]", recording)
    with ce.apply(model, plan):
        assert captured() == [index % 2 == first for index in range(4)]
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=256):
        exec(plan.to_code(model), {"model": model, "recording": recording})
        assert captured() == [index % 2 == first for index in range(4)]
    assert not torch._dynamo.config.capture_scalar_outputs


def test_exported_code_gives_inductor_its_mode_and_options(monkeypatch):
    seen = []

    def inductor(graph, example_inputs, config_patches):
        seen.append(config_patches)
        return graph.forward

    def keeping_all(guards):
        seen.append("filtered")
        return [True] * len(guards)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", inductor)
    model = stack(Expert, 2)
    plan = ce.Plan().compile("layers.0", mode="max-autotune-no-cudagraphs", dynamo=CAPTURE)
    plan = plan.compile_functions(
        options={"cpp-wrapper": True, "guard_filter_fn": keeping_all}, dynamo=CAPTURE
    )
    exec(plan.to_code(model), names := {"model": model, "keeping_all": keeping_all})
    names["compile_function"](lambda x: x[x > 0].sum())(model(rows()))
    mode = torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    assert seen == [mode, {"cpp_wrapper": True}, "filtered"]


@pytest.mark.slow
def test_a_real_mixture_of_experts_loses_its_break_and_gives_eagers_logits():
    sizes = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 16, "kv_channels": 4}
    config = transformers.JetMoeConfig(
        num_hidden_layers=2, num_key_value_heads=2, num_local_experts=3, **sizes
    )
    model = transformers.JetMoeForCausalLM(config).eval()
    with torch.no_grad():
        expected = model(tokens()).logits
        plan = ce.Plan.regional(backend="eager").compile("model.layers.1", backend="eager", dynamo=CAPTURE)
        with ce.apply(model, plan) as applied:
            torch.testing.assert_close(model(tokens()).logits, expected)
    assert states(applied) == ["partial", "compiled"]


@pytest.mark.slow
def test_check_blame_and_tune_keep_them(planted_clock):
    workload, quietly = ce.Workload(stack(Expert, 2), rows()), {"in_process": True, "progress": False}
    assert not ce.check(workload, ce.Plan.regional(backend="eager"), **quietly).ok
    assert ce.check(workload, ce.Plan.regional(backend="eager", dynamo=CAPTURE), **quietly).ok

    def wrong_where_captured(graph, example_inputs):
        error = float("torch.where" in graph.code)
        return lambda *inputs: [output + error for output in graph(*inputs)]

    blame = ce.blame(workload, capturing_in("layers.1", wrong_where_captured), **quietly)
    assert blame.culprits == ["layers.1"]

    def clearly_slower(graph, example_inputs):
        return lambda *inputs: spend(1) or graph(*inputs)

    candidates = [{"backend": clearly_slower, "dynamo": CAPTURE}]
    tuning = ce.tune(workload, steps=10**9, budget_s=60, candidates=candidates, **quietly)
    trials = [
        *tuning.results.values(),
        *(each for found in tuning.blocks.values() for each in found.values()),
    ]
    assert trials
    assert {status.state for trial in trials for status in trial.regions.values()} <= {"compiled", "reused"}
