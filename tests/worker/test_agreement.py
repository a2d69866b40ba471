import math
import random

import numpy
import pytest
import torch

import compile_explorer as ce
from compile_explorer.torch_private.measuring.precision import InWiderType
from tests.models import build
from tests.toys import TRACED, changing_outputs, rows, stack, stack_workload


def scaled(factor):
    return ce.Plan().compile("2", backend=changing_outputs(lambda output: output * factor))


@pytest.mark.parametrize(
    ("dtype", "factor", "matches"),
    [
        (torch.float64, 1 + 1e-12, True),
        (torch.float64, 1 + 1e-6, False),
        (torch.float32, 1 + 1e-6, True),
        (torch.float32, 1.001, False),
        (torch.float16, 1.003, False),
        (torch.bfloat16, 1.02, False),
    ],
)
def test_the_tolerance_suits_the_dtype(measured, dtype, factor, matches):
    result = measured(ce.Workload(stack().to(dtype), rows().to(dtype)), scaled(factor))

    assert result.matches_eager is matches
    assert result.largest_difference > 0


def test_one_wrong_number_among_many_is_caught(measured):
    def spoil(output):
        output[0, 0] += 0.05
        return output

    workload = ce.Workload(stack(256), rows(2048, 256))
    result = measured(workload, ce.Plan().compile("2", backend=changing_outputs(spoil)))

    assert result.matches_eager is False
    assert result.largest_difference == pytest.approx(0.05, rel=1e-3)


def test_nan_is_infinitely_far(measured):
    result = measured(stack_workload(), scaled(math.nan))
    assert (result.matches_eager, result.largest_difference) == (False, math.inf)


def test_a_wrong_backward_is_caught_and_named(measured):
    plan = ce.Plan().compile("2", backend=changing_outputs(lambda y: 2 * y - y.detach()))

    result = measured(stack_workload(kind="train"), plan)

    assert result.matches_eager is False
    assert "gradient of 0.linear.weight" in result.notes[-1]


def test_a_wrong_result_on_a_later_batch_is_caught(measured):
    plan = ce.Plan.regional(backend=changing_outputs(lambda y: y * 2 if len(y) == 5 else y), dynamic=False)
    assert measured(ce.Workload(stack(), batches=[rows(4), rows(5)]), plan).matches_eager is False


def test_dropout_hides_no_wrong_backend(measured):
    result = measured(ce.Workload(stack(dropout=0.5), rows(), kind="train"), scaled(1.01))
    assert result.matches_eager is False


def test_noise_that_the_step_starts_from_hides_no_wrong_backend(measured):
    workload = stack_workload(step=lambda model, x: model(x + torch.randn_like(x)))
    assert measured(workload, scaled(1.1)).matches_eager is False


def test_random_numbers_from_python_and_numpy_are_the_same_on_both_sides(measured):
    workload = stack_workload(step=lambda model, x: model(x + random.random() + numpy.random.rand()))
    assert measured(workload, TRACED).matches_eager is True


@pytest.mark.parametrize(
    ("step", "note"),
    [
        (lambda model, x: model(x + random.SystemRandom().random()), "the same inputs and seeds differ too"),
        (lambda model, x: x * 2, "No module that the step calls"),
        (lambda model, x: model(x * math.nan), "all NaN"),
    ],
)
def test_what_cannot_be_compared_is_not_called_a_match(measured, step, note):
    result = measured(stack_workload(step=step), TRACED)

    assert (result.matches_eager, result.largest_difference) == (None, None)
    assert note in result.notes[-1]


def test_gradients_that_are_pure_rounding_noise_raise_no_false_alarm(measured):
    """The gradient of a key's bias is zero on paper, and this decomposition rounds it differently."""
    model = build("bert", num_hidden_layers=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0)

    result = measured(
        ce.Workload(model, kind="train"), ce.Plan.regional(backend="aot_eager_decomp_partition")
    )

    assert result.matches_eager is True
    assert result.largest_difference > 0


def test_wrong_gradients_are_caught_in_a_step_that_drops_them(measured):
    def step(model, batch):
        loss = model(batch).square().mean()
        loss.backward()
        model.zero_grad()
        return loss

    negated = ce.Plan().compile("2", backend=changing_outputs(lambda y: 2 * y.detach() - y))
    workload = ce.Workload(stack(), rows(), step=step)
    assert [measured(workload, plan).matches_eager for plan in (TRACED, negated)] == [True, False]


def test_a_convolution_with_a_bias_also_runs_in_the_wider_type():
    layers, x = (
        torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.ConvTranspose1d(2, 2, 2)),
        torch.ones(1, 2, 3),
    )
    with InWiderType(torch.float64, []).on():
        wide = layers(x.double())
    torch.testing.assert_close(wide, layers.double()(x.double()), rtol=1e-12, atol=1e-12)
