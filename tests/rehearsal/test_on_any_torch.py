"""What a rehearsal refuses, and the values behind its fake tensors. None of this needs the CUDA build."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app
from compile_explorer.errors import BackendError, ModelError, WorkloadError
from compile_explorer.torch_private.measuring.fakes import needs_values
from compile_explorer.torch_private.rehearsing.fakes_with_values import FakesWithValues, readable_as_arrays
from tests.rehearsal.blocks import EACH, Plain, stack

CPU = torch.device("cpu")


def test_a_cpu_build_says_what_to_install_before_anything_starts(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr("compile_explorer.trials.check.run_job", lambda *_: pytest.fail("a job started"))
    with pytest.raises(BackendError, match=r"CUDA build of torch.*pip install torch"):
        ce.check(ce.Workload(stack(Plain), torch.ones(8)), EACH, device="cuda")
    finished = CliRunner().invoke(app, ["check", "no_such_module:build", "--device", "cuda"])
    assert (finished.exit_code, "pip install" in finished.output) == (2, True)


@pytest.mark.parametrize("device", ["cpu", "mps", "card", 0, True])
def test_only_cuda_is_rehearsed(device):
    with pytest.raises(WorkloadError, match='rehearses for device="cuda"'):
        ce.check(ce.Workload(stack(Plain), torch.ones(8)), EACH, device=device)


def program(weight, x):
    x = x.clone()
    x[0].mul_(3)
    weight.data.add_(1)
    found = nn.functional.layer_norm(x @ weight.t(), (4,)) + torch.arange(4) + torch.tensor([1.0, 2, 3, 4])
    large = found[found > 3]
    return [large.tolist(), large.sum().item(), torch.ones_like(x).sum().item(), found.detach().numpy()]


def test_values_follow_views_and_writes_and_no_write_reaches_the_real_tensors():
    real = nn.Parameter(torch.randn(4, 4)), torch.randn(2, 4)
    before, fakes = [tensor.detach().clone() for tensor in real], FakesWithValues(has_weights=True)
    given = [fakes.like(tensor, CPU) for tensor in real]
    with fakes.mode, readable_as_arrays():
        actual = program(*given)
    assert all(map(torch.equal, real, before))
    assert_close(actual, program(*real))


def test_what_an_unknown_weight_was_written_into_is_unknown_too():
    fakes = FakesWithValues(has_weights=False)
    weight, x = fakes.like(torch.ones(2, device="meta"), CPU), fakes.like(torch.ones(2, 2), CPU)
    with fakes.mode:
        assert (x.sum().item(), torch.ones_like(weight).sum().item()) == (4, 2)
        x[0] += weight
        with pytest.raises(RuntimeError) as raised:
            x[1].sum().item()
    assert needs_values(raised.value)


def test_a_tensor_that_cannot_be_faked_is_refused():
    with pytest.raises(ModelError, match="sparse"):
        FakesWithValues(has_weights=True).like(torch.eye(2).to_sparse(), CPU)
