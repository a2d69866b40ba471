"""Blocks with one known flaw each. Tests name their line numbers."""

import torch
from torch import nn

import compile_explorer as ce


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Printing(Plain):
    def forward(self, x):
        x = self.linear(x)
        print(end="")
        return x.tanh()


class Branching(Plain):
    def forward(self, x):
        x = self.linear(x)
        if x.sum() > 0:
            return x.tanh()
        return x.relu()


class Counting(Plain):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.linear(x) * self.calls


class Spare(Plain):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(8, 8)


def stack(*kinds):
    torch.manual_seed(0)
    return nn.Sequential(*(kind() for kind in kinds))


def rows(count=2):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(count))


def workload(model, **keywords):
    return ce.Workload(model, **({} if "batches" in keywords else {"inputs": rows()}) | keywords)


def check(model, plan=None, baseline=None, **keywords):
    plan = plan or ce.Plan().compile("*", backend="eager")
    return ce.check(workload(model, **keywords), plan, baseline=baseline, in_process=True)
