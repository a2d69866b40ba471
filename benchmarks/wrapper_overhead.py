"""What our wrapper adds to a region's call, beside plain `Module.compile` in the same run."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import compile_explorer as ce

ROUNDS, CALLS = 200, 50


class Tiny(nn.Module):
    """Next to no work, so that the difference is the wrapper's."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class WithCache(Tiny):
    def __init__(self) -> None:
        super().__init__()
        self.layer_idx = 0

    def forward(self, x: Tensor, cache: transformers.Cache) -> Tensor:
        return x * self.weight + cache.get_seq_length(self.layer_idx)


def microseconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def compare(title: str, block: type[Tiny], backend: str, **keywords: Any) -> None:
    plain, ours = block(), block()
    plain.compile(backend=backend)
    applied = ce.apply(ours, ce.Plan.full(backend=backend))
    calls = [partial(module, torch.ones(4), **keywords) for module in (plain, ours)]
    rounds = [[microseconds(call) for call in calls] for _ in range(ROUNDS)]
    assert applied.status()[""].state == "compiled"
    plain_us, added_us = (
        median(first for first, _ in rounds),
        median(second - first for first, second in rounds),
    )
    print(f"| {title} | {backend} | {plain_us:.1f} µs | {added_us:+.1f} µs |")


if __name__ == "__main__":
    print("| Call | Backend | `Module.compile` | We add |\n|---|---|--:|--:|")
    for name in ("inductor", "eager"):
        compare("With gradients", Tiny, name)
        compare("With gradients and a KV cache", WithCache, name, cache=transformers.DynamicCache())
        with torch.no_grad():
            compare("Without gradients", Tiny, name)
            compare("Without gradients, with a KV cache", WithCache, name, cache=transformers.DynamicCache())
