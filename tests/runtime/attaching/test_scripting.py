"""TorchScript, export and FX read a model under a plan or a monitor as they read it without."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.nn.functional import relu

import compile_explorer as ce
from tests.toys import Block, rows

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return relu(x)

    @getattr(torch.jit, "export", lambda method: method)
    def encode(self, x):
        return relu(self.layers[0](x))


TOOLS = [lambda model: torch.export.export(model, (rows(),)).module(), torch.fx.symbolic_trace]
if hasattr(torch.jit, "script"):
    TOOLS += [torch.jit.script, lambda model: torch.jit.trace(model, rows())]


@pytest.mark.parametrize(
    ("preset", "is_monitored"), [("regional", False), ("full", False), ("linked", False), ("regional", True)]
)
def test_each_tool_gives_eagers_result_and_leaves_the_plan_on(preset, is_monitored):
    model = Net()
    expected = model(rows())
    with ExitStack() as stack:
        applied = stack.enter_context(ce.apply(model, getattr(ce.Plan, preset)(backend="aot_eager")))
        if is_monitored:
            stack.callback(ce.monitor(model).close)
        model(rows())
        for tool in TOOLS:
            torch.testing.assert_close(tool(model)(rows()), expected)
        before = [status.calls for status in applied.status().values()]
        torch.testing.assert_close(model(rows()), expected)

        assert [status.calls - 1 for status in applied.status().values()] == before
        assert all(status.graphs for status in applied.status().values())
