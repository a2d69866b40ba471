import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import compile_explorer as ce
from benchmarks.comparing_memory import added_share
from compile_explorer.worker.stepping import distances
from compile_explorer.worker.stepping.distances import Part, parts_of
from tests.toys import changing_outputs, rows, stack


@given(
    st.lists(st.integers(0, 6), max_size=4),
    st.integers(1, 30),
    st.sampled_from([torch.float32, torch.cfloat]),
)
def test_pieces_of_any_size_give_the_whole_tensors_figures(shape, piece, dtype):
    a, b = (torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1))
    if len(shape) > 1:
        a, b = a.mT, b.mT.contiguous()
    apart = (torch.view_as_real(a - b) if dtype.is_complex else a - b).double().abs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distances, "_SMALLEST_PIECE", piece)
        assert Part(a).distance(a, b) == pytest.approx(
            (float(apart.norm()), float(apart.max()) if apart.numel() else 0), rel=1e-5
        )
        assert Part(a).size.norm == pytest.approx(float(a.norm()), rel=1e-5)


def test_a_nan_counts_in_the_last_piece_too_unless_both_sides_have_it():
    a = torch.ones(200_000)
    b = a.clone()
    b[-1] = math.nan
    assert (Part(a).distance(a, b).norm, Part(b).distance(b, b.clone()).norm) == (math.inf, 0)
    assert Part(b).size.largest == 1


@pytest.mark.parametrize(
    ("values", "largest"),
    [([0.5, 2, -1e9, -1e4], [2, 1]), ([1e3, 3e3, 2e4], [2e4]), ([1e-9, 3], [3]), ([2, -math.inf], [2])],
)
def test_only_elements_far_above_the_others_are_set_apart(values, largest):
    assert [part.size.largest for part in parts_of(torch.tensor(values))] == largest


@pytest.mark.slow
def test_comparing_allocates_less_than_a_quarter_of_the_outputs():
    assert 0 < added_share(20_000_000, torch.float32) < 0.25


def test_an_output_that_the_next_step_overwrites_is_compared_as_it_was(measured):
    def step(model, batch):
        if not hasattr(model, "kept"):
            model.kept = torch.empty_like(batch)
        return model.kept.copy_(model(batch).detach())

    plan = ce.Plan().compile("2", backend=changing_outputs(lambda output: output + 1))
    assert measured(ce.Workload(stack(), rows(), step=step), plan).matches_eager is False
