"""Importing this imports Thunder. It can go once Thunder supports torch 2.14.

`Plan.to_code` exports all that follows this docstring, so it may use nothing of this package.
"""

from contextlib import ExitStack
from unittest.mock import patch

import torch

# lightning-thunder 0.2.6 imports names that newer torch has dropped, and needs real graph modules.
with ExitStack() as stand_ins:
    for name in ("align_as", "align_to", "has_names", "refine_names", "rename"):
        if not hasattr(torch.Tensor, name):
            stand_in = stand_ins.enter_context(patch.object(torch.Tensor, name, lambda: None, create=True))
            stand_in.__name__ = name
    if not hasattr(torch.autograd.Function.apply, "__func__"):
        stand_ins.enter_context(patch.object(torch.autograd.Function, "apply", classmethod(lambda: None)))
    from thunder.dynamo import ThunderCompiler
