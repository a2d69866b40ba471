"""Whether a rehearsal tells the truth, which only a card can show."""

import pytest
import torch

import compile_explorer as ce
from tests.rehearsal.blocks import EACH, FAULTS, Plain, rehearse, stack


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@torch.no_grad()
def test_exactly_the_regions_that_a_rehearsal_clears_replay_whole():
    model, x = stack(Plain, *FAULTS), torch.ones(2, 8)
    cleared = rehearse(ce.Workload(model, x), EACH).rehearsal.recorded_whole
    with ce.apply(model.cuda(), EACH) as applied:
        for _ in range(5):
            model(x.cuda())
        graphs = {path: status.cuda_graphs for path, status in applied.status().items()}
    assert (
        tuple(path for path, each in graphs.items() if each.replayed and not each.why_not)
        == cleared
        == ("0",)
    )
