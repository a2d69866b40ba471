"""Starting a compiler costs seconds whatever it compiles. That is paid here, apart from compile time."""

import time
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from compile_explorer.plans.plan import Plan
from compile_explorer.plans.settings import Settings
from compile_explorer.protocol.context import Context
from compile_explorer.runtime.apply import apply
from compile_explorer.runtime.backends import choose_backend
from compile_explorer.torch_private.measuring.trials import empty_compile_caches
from compile_explorer.workloads.randomness import own_randomness

STARTING = "Starting the toolchain"
_WIDTH = 32


def start_toolchains(context: Context, wanted: Iterable[Settings]) -> float:
    """Start what these settings need. Gives the seconds that it took, now or earlier in this process."""
    device, started = context.subject.device, context.worker.toolchain_s
    needed = {}
    for settings in wanted:
        begin = time.perf_counter()
        backend, _ = choose_backend(settings, device)
        # Another backend may be the user's own, which should see the user's graphs only.
        backend = backend if backend in ("inductor", "thunder", "onnxruntime") else "aot_eager"
        options = {"cpp_wrapper": True} if (settings.options or {}).get("cpp_wrapper") else None
        key = f"{backend} {options} {device}"
        if key not in started:
            context.progress(STARTING)
            compile_a_block(Plan.full(backend=backend, options=options), device)
            started[key] = time.perf_counter() - begin
        needed[key] = started[key]
    return sum(needed.values())


def compile_a_block(plan: Plan, device: torch.device) -> None:
    # It draws no random number, since the generators may be the user's.
    with own_randomness(), empty_compile_caches(), torch.no_grad():
        block = _Block().to(device)
        with apply(block, plan):
            block(torch.ones(1, 2, 8, _WIDTH, device=device))


class _Block(nn.Module):
    """Attention, a product and a reduction, so that Inductor's patterns and kernels for them get loaded."""

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.eye(_WIDTH)), nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        mixed = functional.linear(functional.scaled_dot_product_attention(x, x, x), self.weight, self.bias)
        return functional.layer_norm(x + functional.silu(mixed), (_WIDTH,))
