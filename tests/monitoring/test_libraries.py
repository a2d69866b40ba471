"""The monitor under Trainer, PEFT, accelerate and diffusers."""

import contextlib

import accelerate
import peft
import pytest
import torch
import transformers

import compile_explorer as ce
from tests.models import build, tokens
from tests.monitoring.loops import EAGER_BACKEND, traces, train
from tests.pipelines import stable_diffusion
from tests.toys import TRACED, rows, stack


@pytest.fixture(autouse=True)
def _own_accelerate_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.slow
def test_a_lora_fine_tune_with_trainer_has_the_same_losses_and_takes_a_switch(tmp_path):
    def run(is_watched):
        torch.manual_seed(0)
        model = peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, target_modules=["q_proj"]))
        data = [{"input_ids": row, "labels": row} for row in tokens(batch=16)]
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=4,
            gradient_checkpointing=True, eval_strategy="steps", eval_steps=2, logging_steps=1,
            save_strategy="no", use_cpu=True, disable_tqdm=True, learning_rate=0.01,
        )  # fmt: skip

        class Switch(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == 2 and is_watched:
                    monitor.plan = TRACED
                elif state.global_step == 2:
                    ce.apply(model, TRACED)

        with ce.monitor(model) if is_watched else contextlib.nullcontext() as monitor:
            trainer = transformers.Trainer(model, arguments, None, data, data[:4], callbacks=[Switch()])
            trainer.train()
        return [log.get("loss", log.get("eval_loss")) for log in trainer.state.log_history], monitor

    (losses, monitor), (expected, _) = run(True), run(False)
    assert losses == expected
    assert [(s.kind, s.plan) for s in monitor.steps] == [
        *[("train", 1)] * 4, ("eval", 2), *[("train", 2)] * 4, ("eval", 2)
    ]  # fmt: skip
    assert monitor.steps[0].shapes["input_ids"] == (2, 8)
    assert all(status.ran_compiled and not status.eager_calls for status in monitor.status().values())


@pytest.mark.parametrize("plan", [EAGER_BACKEND, ce.Plan.full(backend="eager")], ids=repr)
@pytest.mark.parametrize("is_opened_first", [True, False])
def test_accelerates_mixed_precision(plan, is_opened_first):
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model, twin = stack(), accelerator.prepare(stack())
    monitor = ce.monitor(model) if is_opened_first else None
    model = accelerator.prepare(model)
    with monitor or ce.monitor(model) as monitor:
        losses = train(model, before_step=lambda index: index == 2 and setattr(monitor, "plan", plan))
    torch.testing.assert_close(losses, train(twin))
    assert [step.plan for step in monitor.steps] == [1, 1, 2, 2]
    assert {(status.calls, status.eager_calls) for status in monitor.status().values()} == {(2, 0)}
    assert traces(model) == traces(twin)


def test_a_pipelines_call_is_one_step():
    pipe = stable_diffusion()
    call = vars(type(pipe))["__call__"]
    with ce.monitor(pipe) as monitor:
        for _ in range(2):
            pipe("a cat", num_inference_steps=2, output_type="pt")
            monitor.plan = ce.Plan().compile("text_encoder.@repeated", backend="eager")
    assert [step.plan for step in monitor.steps] == [1, 2]
    assert [status.calls for status in monitor.status().values()] == [2, 2]
    assert monitor.workload().batches[0].args == ("a cat",)
    assert vars(type(pipe))["__call__"] is call


@pytest.mark.parametrize("unwraps_first", [True, False])
def test_a_model_that_accelerate_prepared_under_a_plan_exports_afterwards(unwraps_first):
    accelerator, model = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), stack()
    with ce.apply(model, ce.Plan.full(backend="eager")):
        accelerator.prepare(model)
        if unwraps_first:
            accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert model.forward.__func__ is type(model).forward
    assert torch.equal(torch.export.export(model, (rows(),)).module()(rows()), stack()(rows()))


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("plan", [EAGER_BACKEND, ce.Plan.full(backend="eager")], ids=repr)
def test_decode_is_a_step(plan, measured):
    vae, latents = stable_diffusion().vae, torch.ones(1, 4, 4, 4)
    expected = vae.decode(latents).sample
    with ce.monitor(vae) as monitor:
        monitor.plan = plan
        torch.testing.assert_close(vae.decode(latents).sample, expected)
        assert any(status.ran_compiled for status in monitor.status().values())
        assert measured(monitor.workload(), ce.Plan()).matches_eager
        torch.testing.assert_close(vae(torch.ones(1, 3, 4, 4)).sample.shape, (1, 3, 4, 4))
    assert [step.shapes for step in monitor.steps] == [{"z": (1, 4, 4, 4)}, {"sample": (1, 3, 4, 4)}]
    assert not any(status.breaks or status.eager_calls for status in monitor.status().values())
