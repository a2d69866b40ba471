import copy
import json
import random
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy
import pytest
import torch
import transformers
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import ModelError, WorkloadError
from compile_explorer.present.wording import duration_ms
from compile_explorer.workloads.subject import load_subject
from tests.models import build, tokens
from tests.toys import TRACED, Log, changing_outputs, rows, stack, stack_workload, states

CAPTURED = ce.Plan.regional(backend="eager")


def llama():
    return build("llama", num_hidden_layers=2)


def in_process(workload, plan=TRACED):
    return ce.measure(workload, plan, sampling_s=0, warm_compile=False, in_process=True)


@pytest.mark.slow
def test_generate_gives_first_token_time_and_tokens_a_second(measured):
    inputs = {"input_ids": tokens(batch=2), "max_new_tokens": 3}

    result = measured(ce.Workload(llama(), inputs, kind="generate"), CAPTURED)

    assert (states(result), result.matches_eager) == (["compiled", "reused"], True)
    for figures, step_ms in [
        (result.generation, result.step_ms),
        (result.eager_generation, result.eager_step_ms),
    ]:
        assert 0 < figures.first_token_ms < step_ms
    assert f"first token  {duration_ms(result.generation.first_token_ms)}" in repr(result)
    assert f"tokens/s     {result.generation.tokens_per_s:,.1f}" in repr(result)
    steady = [sample.plan_ms for sample in result.samples if not sample.recompiled]
    assert result.generation.tokens_per_s == pytest.approx(numpy.median([6000 / ms for ms in steady]))


def test_generate_catches_wrong_scores_that_pick_the_same_tokens(measured):
    workload = ce.Workload(llama(), {"input_ids": tokens(), "max_new_tokens": 2}, kind="generate")
    plan = ce.Plan().compile("lm_head", backend=changing_outputs(lambda logits: logits * 1.01))
    assert measured(workload, plan).matches_eager is False


@pytest.mark.parametrize("way", ["keywords", "config", "custom step"])
def test_transformers_does_not_compile_the_baseline_of_a_static_cache(way):
    graphs = Log()
    config = transformers.CompileConfig(backend=lambda graph, _: graphs.append(graph) or graph, mode=None)
    config._compile_all_devices = True  # As on a GPU.
    settings = {"cache_implementation": "static", "compile_config": config, "max_new_tokens": 2}
    model = llama()
    if way == "config":
        settings = {"generation_config": transformers.GenerationConfig(**settings)}
    if way == "custom step":
        workload = ce.Workload(model, tokens(), step=lambda model, ids: model.generate(ids, **settings))
    else:
        workload = ce.Workload(model, {"input_ids": tokens(), **settings}, kind="generate")

    in_process(workload, ce.Plan())

    assert graphs == []
    assert not model.generation_config.disable_compile
    if way == "keywords":
        model.generate(tokens(), **settings)
        assert graphs, "left alone, it should have compiled"


@pytest.mark.parametrize(
    ("name", "smaller"),
    [("llama", {"num_hidden_layers": 2}), ("t5", {"num_layers": 1}), ("vit", {"num_hidden_layers": 1})],
)
def test_hugging_face_models_train_on_their_own_loss(measured, name, smaller):
    result = measured(ce.Workload(build(name, **smaller), kind="train"), ce.Plan())
    assert (result.matches_eager, result.notes) == (True, ())


def test_training_uses_the_given_loss_targets_optimizer_and_autocast():
    seen = Log()

    def loss(output, target):
        seen.append((torch.is_autocast_enabled("cpu"), tuple(target.shape)))
        return (output - target).square().mean()

    def optimizer(parameters):
        made.append(torch.optim.SGD(parameters, lr=0.1, momentum=0.9))
        return made[-1]

    made = Log()
    workload = stack_workload(
        kind="train", loss=loss, targets=[torch.ones(16)], optimizer=optimizer, autocast=torch.bfloat16
    )
    result = in_process(workload)

    assert set(seen) == {(True, (16,))}
    assert [len(optimizer.state) for optimizer in made] == [6]
    assert (result.environment.autocast, result.matches_eager) == ("bfloat16", True)


@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.functional.mse_loss, lambda y, t: (y - t).abs().mean()])
def test_function_settings_compile_the_loss_cold_each_time(loss):
    workload = stack_workload(kind="train", loss=loss, targets=[rows()])
    plan = ce.Plan().compile_functions(backend="aot_eager")

    for result in (in_process(workload, plan), in_process(workload, plan)):
        assert (result.loss.state, result.loss.backend, result.regions) == ("compiled", "aot_eager", {})
        assert result.compile_s > 0
        assert result.matches_eager is True


def test_a_wrongly_compiled_loss_is_caught(measured):
    plan = ce.Plan().compile_functions(backend=changing_outputs(lambda loss: loss * 2))
    assert measured(stack_workload(kind="train", loss=lambda y: y.mean()), plan).matches_eager is False


def test_function_settings_without_a_loss_give_no_verdict(measured):
    result = measured(stack_workload(), ce.Plan().compile_functions(backend="eager"))

    assert result.verdict is None
    assert "no loss=" in result.reason


def test_batches_of_several_shapes_report_their_recompiles(measured):
    workload = ce.Workload(stack(), batches=[rows(4), rows(5), rows(6)])

    automatic = measured(workload, CAPTURED).regions["0"]
    static = measured(workload, ce.Plan.regional(backend="eager", dynamic=False)).regions["0"]

    assert (automatic.graphs_built, len(automatic.recompiles)) == (2, 1)
    assert (static.graphs_built, len(static.recompiles)) == (3, 2)


def test_a_cache_among_the_inputs_is_fresh_for_each_step():
    model, lengths = llama(), Log()
    with torch.no_grad():
        cache = model(tokens(8)).past_key_values

    def record(module, args, kwargs):
        lengths.append(kwargs["past_key_values"].get_seq_length())

    model.register_forward_pre_hook(record, with_kwargs=True)
    in_process(ce.Workload(model, {"input_ids": tokens(1), "past_key_values": cache}), ce.Plan())

    assert set(lengths) == {8} == {cache.get_seq_length()}


_TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_WHISPER = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20}


@pytest.mark.parametrize(
    ("name", "config", "inputs"),
    [
        ("bert", _TINY | {"max_position_embeddings": 16}, "input_ids int64[1, 8]"),
        ("vit", _TINY | {"image_size": 32, "num_channels": 1}, "pixel_values float32[1, 1, 32, 32]"),
        ("resnet", {"hidden_sizes": [8], "depths": [1]}, "pixel_values float32[1, 3, 224, 224]"),
        ("wav2vec2", _TINY | {"conv_dim": [8] * 7}, "input_values float32[1, 16000]"),
        ("whisper", _WHISPER, "input_features float32[1, 80, 40], decoder_input_ids int64[1, 32]"),
        (
            "llava",
            {"text_config": _TINY | {"vocab_size": 64}, "vision_config": _TINY},
            "input_ids int64[1, 32]",
        ),
        (
            "clip",
            {"text_config": _TINY, "vision_config": _TINY | {"image_size": 32}},
            "input_ids int64[1, 32], pixel_values float32[1, 3, 32, 32]",
        ),
    ],
)
def test_inputs_are_made_up_from_the_config(name, config, inputs):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **config)).eval()

    result = in_process(ce.Workload(model), ce.Plan())

    assert result.workload.endswith(f"forward, {inputs}")
    assert result.matches_eager is True


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 42}}, "28, 42"),
        ({"size": {"shortest_edge": 42}, "crop_size": 28, "do_center_crop": False}, "42, 42"),
        ({"size": 28}, "28, 28"),
        (None, "56, 56"),
    ],
)
def test_an_image_has_the_size_that_the_processor_gives_it(settings, size, tmp_path):
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=56
    )
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    if settings:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))

    for model in (tmp_path, transformers.Dinov2Model.from_pretrained(tmp_path)):
        assert load_subject(ce.Workload(model, batch_size=2)).describe().endswith(f"[2, 3, {size}]")


def test_made_up_inputs_take_a_batch_size_and_a_length():
    result = in_process(ce.Workload(build("t5", num_layers=1), batch_size=3, sequence_length=5), ce.Plan())
    assert result.workload.endswith("input_ids int64[3, 5], decoder_input_ids int64[3, 5]")
    with pytest.raises(WorkloadError, match="sequence_length counts tokens"):
        in_process(ce.Workload(build("vit", num_hidden_layers=1), sequence_length=5), ce.Plan())


def test_a_model_that_needs_another_library_says_to_install_it(tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):
        raise ImportError("\nTimmWrapperModel requires the timm library but it was not found.")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse)
    with pytest.raises(ModelError, match=r"requires the timm library.*\nInstall"):
        in_process(ce.Workload(tmp_path))


def test_a_model_given_by_name_loads_in_the_worker_only(measured, tmp_path):
    llama().save_pretrained(tmp_path)
    workload = ce.Workload(tmp_path, {"input_ids": tokens()}, dtype="bfloat16", device="cpu")

    result = measured(workload, CAPTURED)

    assert (states(result), result.environment.dtype) == (["compiled", "reused"], "bfloat16")
    assert {parameter.device.type for parameter in workload.skeleton.parameters()} == {"meta"}


@pytest.mark.parametrize(("status", "advice"), [(429, "Try again in 7 s"), (503, "an error of its own")])
def test_a_hub_that_is_busy_or_down_is_named_as_the_cause(status, advice, monkeypatch, tmp_path):
    from huggingface_hub import constants

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("Retry-After", "7")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        changes = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in (changes | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # Its client waits between retries.
        try:
            with pytest.raises(ModelError, match=f"the hub answered {status}.*{advice}"):
                ce.explore("mock/model", in_process=True)
        finally:
            hub.shutdown()


def test_a_name_that_cannot_be_loaded_says_what_to_check(measured, tmp_path):
    with pytest.raises(ModelError, match=r"(?s)Cannot load the model .*Check the name"):
        measured(ce.Workload(tmp_path), TRACED)
    llama().config.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"Cannot load the model .*safetensors"):
        measured(ce.Workload(tmp_path), TRACED)


@pytest.fixture(scope="module")
def pipeline():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        norm_num_groups=2,
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )
    return diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler())


def test_capture_refuses_a_pipeline_with_its_modules(pipeline):
    with pytest.raises(WorkloadError, match=r"DDPMPipeline holds unet\. Pass one of them"):
        ce.Workload.capture(pipeline, pipeline)


def test_capture_records_what_a_pipeline_gives_its_unet(measured, pipeline):
    random_state = torch.get_rng_state()
    workload = ce.Workload.capture(pipeline.unet, lambda: pipeline(batch_size=2, num_inference_steps=5))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not pipeline.unet._forward_pre_hooks

    result = measured(workload, ce.Plan().compile("mid_block.resnets", backend="eager"))

    assert result.workload == "UNet2DModel, forward, float32[2, 3, 8, 8], int64[]"
    assert [status.ran_compiled for status in result.regions.values()] == [True, True]
    assert result.matches_eager is True
    assert not result.environment.in_process


def test_capture_keeps_the_programs_autocast():
    model = stack()
    workload = ce.Workload.capture(model[1], torch.autocast("cpu", torch.bfloat16)(lambda: model(rows())))
    assert workload.autocast == torch.bfloat16


def test_capture_says_when_the_module_is_never_called():
    with pytest.raises(WorkloadError, match="never called this Sequential"):
        ce.Workload.capture(stack(), lambda: None)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.norm, self.seen = stack(dropout=0.1), nn.BatchNorm1d(16), torch.zeros(())

    def forward(self, x):
        self.seen.add_(1)
        return self.norm(self.blocks(x.mul_(1 + random.random() + numpy.random.rand())))


def update_by_hand(model, x):
    model.train()
    model(x).sum().backward()
    with torch.no_grad():
        model.norm.weight -= model.norm.weight.grad
    raise_after = getattr(model, "fails_after", None)
    if raise_after and model.seen > raise_after:
        raise ValueError("late")
    return model.norm.weight


def everything_about(model, optimizer):
    return copy.deepcopy(
        {
            "weights": model.state_dict() | {"seen": model.seen},
            "addresses": [parameter.data_ptr() for parameter in model.parameters()],
            "gradients": [parameter.grad for parameter in model.parameters()],
            "modes": [module.training for module in model.modules()],
            "attributes": [len(vars(module)) for module in model.modules()],
            "optimizer": optimizer.state_dict()["state"],
            "random": [torch.get_rng_state(), random.getstate()[1], numpy.random.get_state()[1:3]],
        }
    )


@pytest.mark.filterwarnings("ignore::compile_explorer.ExplorerWarning")
@pytest.mark.parametrize("case", ["forward", "train", "step", "failing step"])
def test_a_trial_in_this_process_leaves_everything_as_it_was(case):
    model = Stateful()
    optimizer = torch.optim.Adam(model.parameters())
    model(rows()).square().sum().backward()
    optimizer.step()
    model.train(case == "forward")
    model.fails_after = 5 if case == "failing step" else None
    keywords = {"forward": {}, "train": {"kind": "train", "optimizer": optimizer}}
    workload = ce.Workload(model, rows(), **keywords.get(case, {"step": update_by_hand}))
    before = everything_about(model, optimizer)

    if model.fails_after:
        with pytest.raises(ce.ExplorerError, match="late"):
            in_process(workload, CAPTURED)
    else:
        assert in_process(workload, CAPTURED).matches_eager is True

    torch.testing.assert_close(everything_about(model, optimizer), before, rtol=0, atol=0)


def test_the_users_own_plan_is_set_aside_and_comes_back(measured):
    model = stack()
    with ce.apply(model, ce.Plan.regional(backend=changing_outputs(lambda y: y * 2))) as applied:
        doubled = model(rows())
        workload = ce.Workload(model, rows())

        assert in_process(workload).matches_eager is True
        assert measured(workload, TRACED).matches_eager is True

        assert applied.status()["0"].calls == 1
        assert ce.applied_to(model) is applied
        assert torch.equal(model(rows()), doubled)
    assert torch.equal(model(rows()), stack()(rows()))


@pytest.mark.parametrize("wrapped", [False, True])
def test_what_the_user_compiled_runs_eager_in_the_baseline(measured, wrapped):
    model, wrong = stack(), changing_outputs(lambda y: y * 2)
    if wrapped:
        model = torch.compile(model, backend=wrong)
    else:
        model[1].compile(backend=wrong)

    result = measured(ce.Workload(model, rows()), TRACED)

    assert (states(result), result.matches_eager) == (["compiled", "reused", "reused"], True)
    assert "What you had compiled in this model runs eager here" in result.notes[0]


@pytest.mark.parametrize("in_process", [False, True])
def test_so_does_a_forward_that_the_user_replaced_by_its_compiled_form(measured, in_process):
    model = stack()
    model.forward = torch.compile(model.forward, backend=changing_outputs(lambda y: y * 2))
    measure = partial(ce.measure, sampling_s=0, in_process=True) if in_process else measured

    result = measure(ce.Workload(model, rows()), TRACED)

    assert (states(result), result.matches_eager) == (["compiled", "reused", "reused"], True)
    assert result.environment.in_process == in_process
    assert "What you had compiled in this model runs eager here" in result.notes[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "needs inputs"),
        ({"inputs": "a cat"}, "Tokenize text first"),
        ({"inputs": [rows(), rows()]}, "for several batches use batches="),
        ({"inputs": rows(), "batches": [rows()]}, "not both"),
        ({"batches": []}, "1 to 1,024 entries"),
        ({"batches": iter(rows, None)}, "1 to 1,024 entries"),
        ({"batches": rows()}, "takes a list"),
        ({"inputs": rows(), "kind": "training"}, "Nearest: 'train'"),
        ({"inputs": rows(), "kind": "generate"}, "no generate method"),
        ({"inputs": rows(), "step": "forward"}, "takes a function"),
        ({"inputs": rows(), "step": print, "kind": "train"}, "leave out kind"),
        ({"inputs": rows(), "loss": torch.mean}, 'Add kind="train"'),
        ({"inputs": rows(), "kind": "train", "targets": [rows()]}, "needs a loss"),
        ({"inputs": rows(), "batch_size": 2}, "pass inputs of that size"),
        *(({"sequence_length": size}, "whole number") for size in (0, 1.5, "8", True)),
        ({"inputs": rows(), "autocast": True}, "floating-point dtype"),
        ({"inputs": rows(), "dtype": torch.float16}, "given by name"),
        ({"inputs": rows(), "device": "gpu"}, "takes a device"),
        ({"inputs": rows(), "device": "cuda:99"}, "has no device"),
        (
            {"inputs": rows(), "kind": "train", "optimizer": torch.optim.SGD(stack().parameters())},
            "holds none",
        ),
    ],
)
def test_a_workload_that_makes_no_sense_says_what_to_do(keywords, message):
    with pytest.raises(ce.ExplorerError, match=message):
        ce.Workload(stack(), **keywords)


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        (ce.Workload(stack().to("meta"), rows()), "meta device"),
        (ce.Workload(nn.LazyLinear(4), rows()), "Call it once first"),
        (ce.Workload(stack().requires_grad_(False), rows(), "train"), "no trainable parameter"),
        (stack_workload(kind="train", loss=lambda y: y), "Take its mean"),
        (stack_workload(kind="train", optimizer=list), "must return a torch optimizer"),
        (stack_workload(step=lambda model: model), "Check your step"),
    ],
)
def test_a_workload_that_cannot_run_says_why(measured, workload, message):
    with pytest.raises(ce.ExplorerError, match=message):
        measured(workload, ce.Plan())
