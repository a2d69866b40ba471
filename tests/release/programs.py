"""What the recorded files were made from."""

from contextlib import contextmanager

import torch
from torch import nn

import compile_explorer as ce
from tests.diagnoses.blocks import Plain, Printing, rows, stack

LINKED = (
    ce.Plan.linked(backend="inductor", dynamic={"hidden_states": [0, 1]}, recompile_limit=4)
    .compile("lm_head", options={"pair": (1, 2)})
    .compile_functions(backend="aot_eager")
)
CHECKED = ce.Plan().compile("*", backend="eager")
COMPILED = ce.Plan.full(backend="inductor")


def checked_workload():
    return ce.Workload(stack(Plain, Printing), batches=[rows(2), rows(3)])


class Product(nn.Module):
    """It needs no C++ kernel, so its compiled file holds no machine code."""

    def forward(self, x):
        return torch.ops.recorded.product(x)


@contextmanager
def defining_product(function):
    with torch.library._scoped_library("recorded", "FRAGMENT") as library:
        library.define("product(Tensor x) -> Tensor")
        library.impl("product", function, "CompositeImplicitAutograd")
        yield
