"""Trials of whole pipelines."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app
from compile_explorer.errors import ModelError, WorkloadError
from compile_explorer.structure.tree import ModuleTree
from tests.pipelines import picture, stable_diffusion

QUICK = {"sampling_s": 0, "warm_compile": False}
TEXT_ENCODER = ce.Plan().compile("text_encoder.@repeated", backend="eager")


@pytest.fixture(scope="module")
def pipe():
    return stable_diffusion()


@pytest.fixture(scope="module")
def folder(pipe, tmp_path_factory):
    pipe.save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


class Painter:
    """It gives whole levels, and each value is on the edge between two."""

    def __init__(self):
        self.net = nn.Tanh()

    def __call__(self, text):
        return (self.net(torch.full((64, 64), 20.0)) + 99).to(torch.uint8).numpy()


def shifted(by):
    return lambda graph, inputs: lambda *args: [output + by for output in graph(*args)]


@pytest.mark.slow
def test_a_pipeline_is_measured_in_the_worker_and_its_images_compared(pipe, measured):
    workload = ce.Workload(pipe, step=lambda pipe, _: picture(pipe, output_type="pil"))
    result = measured(workload, TEXT_ENCODER)
    assert workload.model is pipe
    assert result.workload.startswith("StableDiffusionPipeline, custom step")
    assert (result.matches_eager, result.environment.in_process) == (True, False)
    assert [status.state for status in result.regions.values()] == ["compiled", "reused"]


@pytest.mark.parametrize(("error", "matches"), [(-8e-6, True), (5, False)])
def test_a_pixel_may_tip_by_one_level_and_no_more(error, matches):
    plan = ce.Plan.full(backend=shifted(error))
    assert (
        ce.measure(ce.Workload(Painter(), "a cat"), plan, in_process=True, **QUICK).matches_eager is matches
    )


def test_each_step_gets_the_generator_as_it_was_given():
    class Noise(SimpleNamespace):
        def __call__(self, generator):
            return [{"score": float(self.net(torch.rand(1, generator=generator)))}]

    workload = ce.Workload(Noise(net=nn.Tanh()), {"generator": torch.Generator()})
    assert ce.measure(workload, ce.Plan.full(backend="eager"), in_process=True, **QUICK).matches_eager


def test_a_folder_is_drawn_without_its_weights(pipe, folder):
    skeleton = ce.Workload(folder).skeleton
    assert {parameter.device.type for parameter in skeleton.parameters()} == {"meta"}
    assert list(ModuleTree(skeleton).nodes) == list(ModuleTree(pipe).nodes)
    listed = CliRunner().invoke(app, ["tree", str(folder), "--select", "unet.@repeated", "--json"])
    assert [m["path"] for m in json.loads(listed.stdout)["modules"]] == ce.select(pipe, "unet.@repeated")


@pytest.mark.slow
def test_the_command_line_measures_a_folder(folder):
    quick = ["--in-process", "--sampling-s", "0", "--no-warm-compile", "--backend", "eager", "--json"]
    finished = CliRunner().invoke(app, ["measure", str(folder), "--plan", "text_encoder.@repeated", *quick])
    result = json.loads(finished.stdout)
    assert (finished.exit_code, result["matches_eager"]) == (0, True)
    assert "prompt=['a photo of a cat'], num_inference_steps=4" in result["workload"]


def test_a_folder_that_names_foreign_code_is_refused(folder, tmp_path):
    index = json.loads((folder / "model_index.json").read_text()) | {"unet": ["my_code", "Net"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match=r"Its unet is a my_code\.Net, which neither"):
        ce.explore(tmp_path, in_process=True)


def test_the_explorer_has_the_components_as_top_rows(pipe):
    with ce.explore(pipe, step=picture, in_process=True) as ex:
        assert [row.name for row in ex._store.outline.rows if row.depth == 1] == [
            "vae",
            "text_encoder",
            "unet",
        ]
        assert len(ex._store.outline.visible(ex._store.state.expanded)) == 4
        ex.compile("unet.@repeated", backend="eager")
        assert list(ex._store.state.regions) == ce.select(pipe, "unet.@repeated")
        ex.preset("full")
        assert list(ex._store.state.regions) == ["vae", "text_encoder", "unet"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Painter(),), "Painter needs the inputs"),
        ((Painter(), "a cat", "train"), "kind='train' is for one model, and Painter holds net"),
        (({"net": nn.Tanh()}, torch.ones(1)), "dict cannot be called"),
    ],
)
def test_a_step_that_is_not_clear_is_asked_for(arguments, message):
    with pytest.raises(WorkloadError, match=message):
        ce.Workload(*arguments)
