"""Finding the explorer's parts in the page."""

import re

from playwright.sync_api import expect

SETUP = """
import torch
from torch import nn
import compile_explorer as ce

class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.ReLU())

class Net(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(number))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

def blocks(number=3, **keywords):
    return ce.explore(Net(number), torch.ones(2, 8), in_process=True, **keywords)

AOT = ce.Plan.regional(backend="aot_eager")
"""


def shown(jupyter, source, index=0):
    explorer = jupyter.run_cell(source, index).locator(".ce-explorer")
    expect(explorer.get_by_role("treeitem").first).to_be_visible()
    return explorer


def button(explorer, name):
    return explorer.get_by_role("button", name=name, exact=True)


def row(explorer, name):
    return explorer.get_by_role("treeitem", name=re.compile(f"^{re.escape(name)},"))


def rules(explorer):
    return explorer.get_by_role("list", name="Rules").locator("code")


def selector_box(explorer):
    return explorer.get_by_role("combobox", name="Selector")


def expect_scrolled_to(explorer, name):
    """The tree holds a few rows beyond its edges, which count as visible."""
    expect(row(explorer, name)).to_be_in_viewport(ratio=0.9)
