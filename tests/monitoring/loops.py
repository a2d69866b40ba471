"""Small training loops."""

import torch

import compile_explorer as ce
from tests.toys import rows

EAGER_BACKEND = ce.Plan.regional(backend="eager")


def train(model, counts=(4,) * 4, before_step=lambda index: None):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for index, count in enumerate(counts):
        before_step(index)
        loss = model(rows(count)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def traces(model):
    """All that anything could leave on a model."""
    return [(type(module), sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()]


def states(monitor):
    return [status.state for status in monitor.status().values()]
