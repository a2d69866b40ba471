"""Plain torch.nn models with one awkward habit each."""

from collections import Counter

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, index=0, width=8):
        super().__init__()
        self.index = index
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Gated(Block):
    """Eager and a graph save other tensors of the same shapes, so that mixing them up raises no error."""

    def __init__(self, index=0):
        super().__init__(index)
        self.out = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.out(nn.functional.silu(self.linear(x)) * x.sin()).sigmoid() * x


class BranchesOnIndex(Block):
    def forward(self, x):
        return self.linear(x) * 0.5 if self.index % 2 else self.linear(x) + self.index


class CountsItsCalls(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.linear(x)


class Breaks(nn.Module):
    enabled = True

    def forward(self, x):
        x = x.sin()
        if self.enabled:
            torch._dynamo.graph_break()
        return x.cos()


class BreaksInChild(Block):
    def __init__(self, index=0):
        super().__init__(index)
        self.child = Breaks()

    def forward(self, x):
        return self.child(self.linear(x)) + x


class Stack(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.layers = nn.ModuleList(blocks)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def stack(block=Block, depth=3):
    torch.manual_seed(0)
    return Stack(block(index) for index in range(depth))


def rows(count=4, width=8):
    """They need a gradient, as every later block's input does; or the first block would get its own graph."""
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count), requires_grad=True)


def states(applied):
    return Counter(status.state for status in applied.status().values())


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]
