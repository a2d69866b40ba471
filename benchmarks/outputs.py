"""The benchmarks' own check of outputs, which shares no code with the package's."""

import torch


def is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """`tolerance` is a share of the largest expected value. Integers have to be equal."""
    allowed = tolerance * expected.abs().max().item() if expected.is_floating_point() else 0
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=0, atol=allowed)
