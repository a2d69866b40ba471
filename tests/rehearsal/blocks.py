"""Blocks with one line each that keeps torch from recording them."""

import torch
from torch import nn

import compile_explorer as ce

RECORDED = {"mode": "reduce-overhead"}
EACH = ce.Plan().compile("*", **RECORDED)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).tanh()


class HostScalar(Plain):
    def __init__(self):
        super().__init__()
        self.scale = torch.tensor(2.0)

    def forward(self, x):
        x = self.linear(x)
        return x * self.scale


class HostTable(Plain):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(8.0)

    def forward(self, x):
        table = self.table.to(x.device)
        return self.linear(x) + table


class WritesInput(Plain):
    def forward(self, x):
        x.mul_(2)
        return self.linear(x)


@torch.library.custom_op("rehearsal::unsafe", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def unsafe(x: torch.Tensor) -> torch.Tensor:
    return x + 1


unsafe.register_fake(torch.empty_like)


class Unsafe(Plain):
    def forward(self, x):
        x = unsafe(self.linear(x))
        return x.sin()


class Branching(Plain):
    def forward(self, x):
        x = self.linear(x)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


FAULTS = {
    HostScalar: ("a tensor on the host", "return x * self.scale"),
    HostTable: ("a tensor on the host", "table = self.table.to(x.device)"),
    WritesInput: ("a written input", "x.mul_(2)"),
    Unsafe: ("an unsafe operation", "x = unsafe(self.linear(x))"),
    Branching: ("an unsafe operation", "return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))"),
}


def stack(*blocks):
    torch.manual_seed(0)
    return nn.Sequential(*(block() for block in blocks))


def faulty():
    """For the command line."""
    return stack(WritesInput, WritesInput), torch.ones(2, 8)


def rehearse(workload, plan, **keywords):
    return ce.check(workload, plan, device="cuda", in_process=True, progress=False, **keywords)
