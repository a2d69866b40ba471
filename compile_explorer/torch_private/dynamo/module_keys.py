"""Tying a graph to its module where the module is a key, as in `scales[self]`.

Dynamo looks the item up once and has no guard on which module it was, so alike layers would all get the first one's.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import UnspecializedNNModuleVariable

_TORCH = str(Path(torch.__file__).parent / "nn")
_HASHING_METHODS = ("get_python_hash", "hash_impl", "tp_hash_impl")  # Torch 2.11, 2.13 and 2.16.


@contextmanager
def guarded_by_identity() -> Iterator[None]:
    def guarding(usual: Any) -> Any:
        def hashed(variable: Any, *args: Any) -> Any:
            # Torch's own code hashes modules only to visit each of them once, as in `parameters()`.
            code = InstructionTranslator.current_tx().output.current_tx.f_code
            if variable.source and not code.co_filename.startswith(_TORCH):
                install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
            return usual(variable, *args)

        return hashed

    with ExitStack() as patches:
        for name in _HASHING_METHODS:
            if usual := getattr(UnspecializedNNModuleVariable, name, None):
                patches.enter_context(patch.object(UnspecializedNNModuleVariable, name, guarding(usual)))
        yield
