import functools

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import compile_explorer as ce
from tests.models import CountingBackend, build, tokens
from tests.runtime.blocks import Block, rows, stack, states


def llama():
    return build("llama", num_hidden_layers=3).train()


def gradients(model, autocast=False):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(input_ids=tokens(), labels=tokens(), use_cache=False).loss
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def with_lora(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def checkpoint_wrapped(model):
    apply_activation_checkpointing(model, check_fn=lambda module: module in list(model.model.layers))
    return model


SETUPS = {
    "plain": lambda model: model,
    "checkpointing": functools.partial(checkpointed, reentrant=False),
    "reentrant checkpointing": functools.partial(checkpointed, reentrant=True),
    "checkpoint wrappers": checkpoint_wrapped,
    "lora": with_lora,
    "lora with checkpointing": lambda model: with_lora(checkpointed(model, reentrant=False)),
}


@pytest.mark.parametrize(("setup", "autocast"), [*((setup, False) for setup in SETUPS), ("plain", True)])
def test_gradients_equal_eagers(setup, autocast):
    model, backend = SETUPS[setup](llama()), CountingBackend("aot_eager")
    expected = gradients(model, autocast)
    applied = ce.apply(model, ce.Plan().compile("model.layers.*", backend=backend))
    assert_close(gradients(model, autocast), expected, **{"rtol": 0.02, "atol": 0.002} if autocast else {})
    assert backend.calls >= 3
    assert len(backend.graphs) <= 2  # Under LoRA, only the first layer's input needs no gradient.
    assert set(states(applied)) == {"compiled", "reused"}


def test_a_recomputation_gets_the_graph_that_its_forward_got():
    class Reshapes(Block):
        def forward(self, x):
            return self.linear(x.t().reshape(-1, 8)).tanh().reshape(8, -1).t() * x.shape[0]

    def two_batches_one_backward(model):
        model.zero_grad()
        losses = [checkpoint(model, rows(count), use_reentrant=False).sum() for count in (4, 6)]
        sum(losses).backward()
        return [parameter.grad for parameter in model.parameters()]

    model, backend = stack(Reshapes), CountingBackend("aot_eager")
    expected = two_batches_one_backward(model)
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    assert_close(two_batches_one_backward(model), expected)
    assert backend.calls == 12
    assert set(states(applied)) == {"compiled", "reused"}


@pytest.mark.slow
@pytest.mark.parametrize(("selector", "regions"), [("model.layers.*.self_attn", 3), ("@root", 1)])
def test_a_plan_for_the_bare_model_runs_under_pefts_generate(selector, regions):
    model, backend = with_lora(llama()).eval(), CountingBackend()
    generate = functools.partial(
        model.generate, tokens(), min_new_tokens=2, max_new_tokens=2, do_sample=False
    )
    expected = generate()
    applied = ce.apply(model, ce.Plan().compile(selector, backend=backend))
    assert_close(generate(), expected)
    assert backend.calls == 2 * regions
    assert all(path.startswith("base_model.model") for path in applied.status())


def test_an_adapter_saved_under_a_plan_is_the_same_file(tmp_path):
    model = with_lora(llama())
    model.save_pretrained(tmp_path / "eager")
    ce.apply(model, ce.Plan.regional(backend="eager"))
    gradients(model)
    model.save_pretrained(tmp_path / "compiled")
    eager, compiled = (tmp_path / name / "adapter_model.safetensors" for name in ("eager", "compiled"))
    assert compiled.read_bytes() == eager.read_bytes()


def test_blocks_run_compiled_after_accelerates_mixed_precision_prepare():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    try:
        model, backend = Accelerator(mixed_precision="bf16", cpu=True).prepare(stack()), CountingBackend()
        expected = model(rows())
        for plan, calls in ((ce.Plan.regional(backend=backend), 3), (ce.Plan.full(backend=backend), 4)):
            with ce.apply(model, plan):
                assert_close(model(rows()), expected)
            assert backend.calls >= calls
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def passes_through(graph, inputs):
    return graph.forward


def wraps_aot(graph, inputs):
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def fails_to_run(graph, inputs):
    return lambda *inputs: 1 / 0


@pytest.mark.parametrize("backend", ["eager", passes_through, wraps_aot, fails_to_run])
@pytest.mark.parametrize("scope", [ce.Plan.full, ce.Plan.linked])
def test_a_checkpoint_in_a_graph_that_runs_as_it_is_recomputes_the_same_dropout(scope, backend):
    model = build("bert", num_hidden_layers=2).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def gradients():
        torch.manual_seed(0)
        model.zero_grad()
        model(tokens())[0].sin().sum().backward()
        return [weight.grad for weight in model.parameters()]

    expected = gradients()
    with ce.apply(model, scope(backend=backend)) as applied:
        torch.testing.assert_close(gradients(), expected, rtol=1e-4, atol=1e-4)
        assert {status.ran_compiled for status in applied.status().values()} == {backend is not fails_to_run}
