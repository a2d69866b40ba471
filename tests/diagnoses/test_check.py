import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import compile_explorer as ce
from compile_explorer.errors import BackendError, ModelError, WorkloadError
from compile_explorer.torch_private import compilers
from compile_explorer.worker.jobs.check_job import CheckJob
from compile_explorer.workloads.weightless import for_tracing
from tests.diagnoses.blocks import Branching, Counting, Plain, Printing, Spare, check, rows, stack
from tests.models import build, tokens
from tests.planted import refusing


def states(report):
    return [status.state for status in report.regions.values()]


def test_a_sound_plan_is_ok_and_its_backend_is_never_called():
    report = check(stack(Plain, Plain), ce.Plan.regional(backend=refusing))
    assert (report.ok, report.problems, report.graphs, states(report)) == (
        True,
        [],
        1,
        ["compiled", "reused"],
    )
    assert (report.regions["0"].backend, report.regions["0"].notes) == ("eager", ())


def test_inductor_is_checked_without_a_compiler_but_a_misspelt_mode_is_refused(monkeypatch):
    monkeypatch.setattr(compilers, "why_inductor_cannot_run", lambda device: "no compiler")
    assert check(stack(Plain, Plain), ce.Plan.regional(backend="inductor", mode="max-autotune")).ok
    with pytest.raises(BackendError, match="no mode 'fast'"):
        check(stack(Plain, Plain), ce.Plan.regional(backend="inductor", mode="fast"))


def test_regions_and_graphs_stay_apart_where_only_the_backend_differs():
    plan = ce.Plan.full(backend="inductor").compile("1", backend="inductor", mode="max-autotune")
    report = check(stack(Plain, Plain), plan)
    assert (list(report.regions), report.graphs) == (["0", "1"], 2)


@pytest.mark.parametrize(
    ("block", "settings", "problem"),
    [
        (Printing, {}, 'blocks.py:21: `print(end="")`'),
        (Printing, {"fullgraph": True, "on_error": "raise"}, "1: fell back: "),
        (
            Counting,
            {"recompile_limit": 3, "dynamic": False},
            "1: fell back: It reached its recompile_limit of 3",
        ),
        (nn.Identity, {}, "1: no graph: "),
    ],
)
def test_what_keeps_a_region_from_one_graph_is_a_problem(block, settings, problem):
    report = check(stack(Plain, block), ce.Plan().compile("*", backend="eager", **settings))
    [found] = report.problems
    assert not report.ok
    assert found.startswith("1: ")
    assert problem in found


def test_a_region_that_is_never_called_is_a_problem():
    assert check(Spare(), ce.Plan().compile("*")).problems == [
        "spare: never called: The step does not call it."
    ]


def test_recompiles_are_listed_and_are_no_problem():
    report = check(stack(Plain, Plain), batches=[rows(2), rows(3), rows(4)])
    assert (report.ok, report.graphs) == (True, 2)
    assert "0: the size of x in dimension 0 changed from 2 to 3" in repr(report)


def test_the_loss_is_checked_too():
    def loss(output):
        return output.mean() if output.mean() > 0 else -output.mean()

    plan = ce.Plan().compile_functions(backend="eager")
    [problem] = check(stack(Plain), plan, kind="train", loss=loss).problems
    assert problem.startswith("@loss: graph break")


@pytest.mark.parametrize("kind", ["forward", "train", "generate"])
@pytest.mark.slow
def test_without_weights_the_states_are_those_of_a_real_run(kind):
    plan, model = ce.Plan.regional(backend="eager"), build("llama", num_hidden_layers=3)
    with torch.device("meta"):
        skeleton = build("llama", num_hidden_layers=3)
    inputs = {"input_ids": tokens()} | ({"max_new_tokens": 3} if kind == "generate" else {})
    report = check(skeleton, plan, inputs=inputs, kind=kind)
    real = ce.measure(
        ce.Workload(model, inputs, kind), plan, sampling_s=0, warm_compile=False, in_process=True
    )
    assert (report.ok, report.on_fake_tensors, states(report)) == (True, True, states(real))
    assert report.graphs == len({number for status in real.regions.values() for number in status.graphs})
    assert all(type(parameter) is nn.Parameter and parameter.is_meta for parameter in skeleton.parameters())


def test_a_step_that_needs_values_names_its_line_and_is_not_ok():
    with torch.device("meta"):
        model = stack(Plain, Branching, Plain)
    report = check(model, ce.Plan().compile("*"))
    [problem] = report.problems
    assert (report.needs_values.source, states(report)) == (
        "if x.sum() > 0:",
        ["compiled", "pending", "pending"],
    )
    assert problem.startswith("needs values: ")
    assert "blocks.py:28" in problem


def test_a_branch_on_an_input_needs_no_weights():
    class Masked(Plain):
        def forward(self, x, mask):
            return super().forward(x) if mask.all() and torch.arange(3).sum() == 3 else x

    with torch.device("meta"):
        model = Masked()
    assert check(model, ce.Plan().compile("linear"), inputs=(rows(), torch.ones(2, dtype=torch.bool))).ok


def test_higher_order_operators_and_a_models_own_compiles_work_on_fake_tensors():
    scaled = torch.compile(lambda x: x.sin() * 2)

    class Recomputing(Plain):
        def forward(self, x):
            return checkpoint(lambda x: nn.functional.dropout(self.linear(x)).tanh(), x, use_reentrant=False)

    model = stack(Recomputing).to("meta")
    assert check(model, ce.Plan.full(), step=lambda model, x: scaled(model(x)).sum().backward()).ok


@pytest.mark.slow
def test_a_pipeline_is_checked_from_a_folder_without_its_weights(tmp_path):
    # The GPU check runs another test of this file, on a machine without diffusers.
    from tests.pipelines import stable_diffusion

    stable_diffusion().save_pretrained(tmp_path)
    for weights in list(tmp_path.rglob("*.safetensors")):
        weights.unlink()
    plan = ce.Plan().compile("unet.@repeated", backend="eager")
    report = check(tmp_path, plan, inputs=None)
    assert (report.ok, report.on_fake_tensors) == (True, True)


def test_a_bad_input_is_the_users_error_on_fake_tensors_too():
    with torch.device("meta"):
        model = stack(Plain, Plain)
    with pytest.raises(WorkloadError, match="fails on its inputs"):
        check(model, inputs=torch.ones(2, 5))


@pytest.mark.slow
def test_a_name_is_checked_in_the_worker_from_its_config_alone(session, config_only):
    session.workload = for_tracing(ce.Workload(config_only, dtype="bfloat16"))
    report = session.start(CheckJob(ce.Plan.regional())).wait()
    assert (report.ok, report.on_fake_tensors, len(report.regions)) == (True, True, 4)


def test_a_shallow_copy_is_measured_with_random_weights_and_labelled(measured, config_only):
    result = measured(ce.Workload(config_only, layers=2), ce.Plan.regional(backend="eager"))
    assert (list(result.regions), result.matches_eager) == (["model.layers.0", "model.layers.1"], True)
    assert "(cut to 2 layers, random weights)" in result.workload


def test_a_shallow_copy_gets_real_values_where_the_step_needs_them(config_only):
    def step(model, inputs):
        return model(**inputs).logits.sum().item()

    plan = ce.Plan.regional(backend="eager")
    report = check(config_only, plan, inputs=None, step=step, layers=2)
    assert (report.ok, report.on_fake_tensors) == (True, False)


@pytest.mark.parametrize(("name", "blocks"), [("t5", 4), ("gpt2", 2), ("resnet", 8)])
def test_layers_cuts_every_stack(name, blocks, tmp_path):
    with torch.device("meta"):
        build(name).config.save_pretrained(tmp_path)
    skeleton = ce.Workload(tmp_path, layers=2).skeleton
    kinds = ("T5Block", "GPT2Block", "ResNetBottleNeckLayer")
    assert sum(type(module).__name__ in kinds for module in skeleton.modules()) == blocks


@pytest.mark.parametrize("layers", [0, 1.5, True, "2"])
def test_layers_is_a_positive_whole_number(layers):
    with pytest.raises(WorkloadError, match="layers is a whole number"):
        ce.Workload("some/name", layers=layers)


def test_layers_is_refused_where_it_can_cut_nothing(tmp_path):
    import transformers

    with pytest.raises(WorkloadError, match="given by name"):
        ce.Workload(stack(Plain), rows(), layers=2)
    transformers.MobileNetV1Config().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="none of the settings"):
        _ = ce.Workload(tmp_path, layers=2).skeleton


def test_a_linked_plan_that_its_backend_cannot_link_is_a_problem():
    report = check(stack(Plain, Plain), ce.Plan.linked(backend="thunder"))
    assert ["not linked" in line and "Thunder" in line for line in report.problems] == [True, True]
