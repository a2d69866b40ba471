"""What our wrapper adds to a region's call, beside plain `Module.compile` in the same run.

Then what batches of alternating size cost, beside batches of one size.
"""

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
MOST_FOR_ALTERNATING = 1.2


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


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x).relu()


def alternating() -> None:
    model, plan = (
        nn.Sequential(*(Block() for _ in range(4))),
        ce.Plan.regional(backend="aot_eager", dynamic=False),
    )
    kinds = [[torch.ones(rows, 16) for rows in sizes] for sizes in ((2, 2, 2, 2), (2, 3, 2, 3))]
    trials = [ce.measure(ce.Workload(model, batches=batches), plan, sampling_s=2) for batches in kinds]
    with ce.apply(model, plan), torch.no_grad():
        passes = [partial(lambda batches: list(map(model, batches)), batches) for batches in kinds]
        rounds = [[microseconds(each) for each in passes] for _ in range(ROUNDS // 4)]
    print("\n| Rows 2, 3, 2, 3 against 2, 2, 2, 2 | Step time | Target |\n|---|--:|---|")
    for title, ratio in (
        ("In a trial", trials[0].speedup / trials[1].speedup),  # Eager's steps stand for the machine's pace.
        ("Under `ce.apply`", median(second / first for first, second in rounds)),
    ):
        verdict = "met" if ratio <= MOST_FOR_ALTERNATING else "MISSED"
        print(f"| {title} | {ratio:.2f}× | {MOST_FOR_ALTERNATING}×, {verdict} |")


if __name__ == "__main__":
    print("| Call | Backend | `Module.compile` | We add |\n|---|---|--:|--:|")
    for name in ("inductor", "eager"):
        compare("With gradients", Tiny, name)
        compare("With gradients and a KV cache", WithCache, name, cache=transformers.DynamicCache())
        with torch.no_grad():
            compare("Without gradients", Tiny, name)
            compare("Without gradients, with a KV cache", WithCache, name, cache=transformers.DynamicCache())
    alternating()
