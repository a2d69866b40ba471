"""Tying a graph to its module where the module, or a weight of it, is a key, as in `scales[self]`.

Dynamo looks the item up once and has no guard on which key it was, so alike layers would all get the first one's.
This can go when it has one.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, UnspecializedNNModuleVariable, UserDefinedObjectVariable
from torch._guards import Source

from compile_explorer.torch_private.dynamo import identities
from compile_explorer.torch_private.required import one_line, require_names

_TORCH = str(Path(torch.__file__).parent / "nn")
_HASHING_METHODS = ("get_python_hash", "hash_impl", "tp_hash_impl")  # Torch 2.11, 2.13 and 2.16.
_KEYS = (UnspecializedNNModuleVariable, UserDefinedObjectVariable, TensorVariable)


def why_unshared() -> str | None:
    """Why this torch does not show where traced code depends on which module it is in."""
    if not all(any(hasattr(kind, name) for name in _HASHING_METHODS) for kind in _KEYS):
        return "Dynamo hashes objects in an unknown way"
    try:
        require_names(identities.NAMES)
    except (AttributeError, ImportError) as error:
        return one_line(error)
    return None


@contextmanager
def guarded_by_identity() -> Iterator[None]:
    """Where `why_unshared` has a cause, a graph serves only the modules and weights that it was traced with."""
    with ExitStack() as patches:
        if why_unshared():
            patches.enter_context(identities.watching_reads(_tie_to_module_or_weight))
        else:
            objects_of = patches.enter_context(identities.watching_reads(lambda source, value: None))
            patches.enter_context(identities.guarding_comparisons(objects_of))
            keys = _Keys(objects_of)
            methods = [(k, n, getattr(k, n)) for k in _KEYS for n in _HASHING_METHODS if hasattr(k, n)]
            for kind, name, usual in methods:
                patches.enter_context(patch.object(kind, name, keys.guarding(usual)))
        yield


class _Keys:
    def __init__(self, objects_of: Callable[[Any], identities.Objects]) -> None:
        self._objects_of = objects_of
        self._keys: dict[Any, list[identities.Found]] = {}
        self._guarded: set[tuple[Any, Any]] = set()

    def guarding(self, usual: Callable[..., Any]) -> Callable[..., Any]:
        def hashed(variable: Any, *args: Any) -> Any:
            self._saw_hashed(variable, InstructionTranslator.current_tx().output)
            return usual(variable, *args)

        return hashed

    def _saw_hashed(self, variable: Any, output: Any) -> None:
        caller = output.current_tx
        while caller.f_code.co_filename.startswith(_TORCH) and caller.parent:
            caller = caller.parent
        # Torch's own code hashes only to visit each module or weight once, as in `parameters()`.
        is_torchs = caller is not output.current_tx
        if isinstance(variable, UnspecializedNNModuleVariable) and variable.source and not is_torchs:
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        elif found := self._objects_of(caller).find(variable):
            # Other keys may be new in each call, so the guard is only on which of them are one object.
            scope = (caller,) if is_torchs else output.root_tx
            keys = self._keys.setdefault(scope, [])
            keys.append(found)
            if (scope, caller) not in self._guarded:
                self._guarded.add((scope, caller))
                install_guard(identities.guard_on(keys))


def _tie_to_module_or_weight(source: Source, value: Any) -> None:
    if isinstance(value, nn.Module | nn.Parameter):
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
