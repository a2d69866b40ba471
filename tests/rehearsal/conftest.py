"""Most of these need the CUDA build of torch, though no card: `make test-rehearsal` builds an environment with it."""

import pytest
import torch


@pytest.fixture
def cuda_build():
    if not torch.backends.cuda.is_built():
        pytest.skip("needs the CUDA build of torch: make test-rehearsal")
