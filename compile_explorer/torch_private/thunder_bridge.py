"""Importing this imports Thunder. It can go once Thunder supports torch 2.14.

`Plan.to_code` exports all that follows this docstring, so it may use nothing of this package. Python's lock on
this module's import stands in for the one in `patching.py`.
"""

import inspect
from contextlib import ExitStack
from unittest.mock import patch

import torch

# lightning-thunder 0.2.6 imports names that newer torch has dropped, and needs real graph modules.
with ExitStack() as patches:
    for name in ("align_as", "align_to", "has_names", "refine_names", "rename"):
        if not hasattr(torch.Tensor, name):
            placeholder = patches.enter_context(patch.object(torch.Tensor, name, lambda: None, create=True))
            placeholder.__name__ = name
    if not hasattr(torch.autograd.Function.apply, "__func__"):
        # Another thread may call it while Thunder is imported.
        usual = inspect.getattr_static(torch.autograd.Function, "apply")
        method = classmethod(lambda cls, *args, **kwargs: usual.__get__(None, cls)(*args, **kwargs))
        patches.enter_context(patch.object(torch.autograd.Function, "apply", method))
    from thunder.dynamo import ThunderCompiler
