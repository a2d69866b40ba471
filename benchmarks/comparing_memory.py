"""What comparing a plan's outputs with eager's adds in memory, as a share of one step's outputs."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

import compile_explorer as ce
from compile_explorer.protocol.context import Context
from compile_explorer.sessions.session import Session
from compile_explorer.torch_private.measuring.trials import cpu_allocations
from compile_explorer.worker.stepping.agreement import compare_with_eager
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.worker.stepping.steps import prepared_steps

_COLUMNS = 10_000


@dataclass(frozen=True)
class _ComparingJob:
    plans: tuple[ce.Plan, ...]

    def run(self, context: Context) -> int:
        with prepared_steps(context) as steps, Pairing(steps, report=False) as pairing:
            pairing.use(self.plans[0])
            steps.run(0)
            found = []
            peak = max(accumulate(cpu_allocations(lambda: found.append(compare_with_eager(pairing)))))
        if not found[0].matches:
            raise SystemExit(f"The outputs should match: {found[0].note}")
        return peak


def _last_digit_off(graph: torch.fx.GraphModule, example_inputs: Any) -> Callable[..., list[Tensor]]:
    """Some elements are off in their last digit. In low precision, rounding then has to be ruled out."""

    def run(*inputs: Tensor) -> list[Tensor]:
        [output] = graph(*inputs)
        output[::100] *= 1 + torch.finfo(output.dtype).eps / 1.5
        return [output]

    return run


def added_share(elements: int, dtype: torch.dtype, backend: Any = "eager") -> float:
    """The peak of all allocations, less the two outputs themselves."""
    rows = elements // _COLUMNS
    model = nn.Linear(4, _COLUMNS, dtype=dtype)
    inputs: Tensor = torch.randn(rows, 4, dtype=dtype)
    with Session(ce.Workload(model, inputs), in_process=True, warm=False) as session:
        peak = session.start(_ComparingJob((ce.Plan.full(backend=backend),))).wait()
    return peak / (rows * _COLUMNS * dtype.itemsize) - 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=100_000_000)
    elements = parser.parse_args().elements
    for dtype in (torch.float32, torch.bfloat16):
        print(f"{dtype}, {elements:,} elements: {added_share(elements, dtype):.3f} of the outputs' size")
    print(
        f"torch.bfloat16, rounded differently: {added_share(elements, torch.bfloat16, _last_digit_off):.3f}"
    )
