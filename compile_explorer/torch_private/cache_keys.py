"""Making torch's disk caches tell a graph from one that older code gave.

AOTAutograd's cache is keyed by Dynamo's graph, which only names an operator: not its backward, its fake, its
decomposition or the helpers that they call. Inductor's is keyed by what AOTAutograd traced through all of those.
This can go when torch's keys cover custom operators: https://github.com/pytorch/pytorch/issues/144344 and
https://github.com/pytorch/pytorch/issues/160472
"""

import hashlib
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor import codecache, lowering
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves

from compile_explorer.torch_private.required import require_names

_CORE = ("aten", "prims")
_TORCHS_PACKAGES = {"torch", "sympy", "typing_extensions", *sys.stdlib_module_names}


def check() -> None:
    require_names(
        [
            "torch._functorch._aot_autograd.autograd_cache:check_cacheable",
            "torch._functorch._aot_autograd.autograd_cache:BypassAOTAutogradCache",
            "torch._inductor.codecache:compiled_fx_graph_hash",
            "torch._inductor.codecache:BypassFxGraphCache",
            "torch._inductor.lowering:lowerings",
        ]
    )
    _user_lowerings()


@contextmanager
def keyed_by_trace(
    *, always_trace: bool, on_key: Callable[[str], object], on_uncached: Callable[[str], object]
) -> Iterator[None]:
    """Around Inductor's call. AOTAutograd traces a graph with a custom operator anew, or every graph.

    `on_key` gets each of Inductor's keys before it is looked up, and `on_uncached` why a graph has none.
    """
    check_cacheable, usual_key = autograd_cache.check_cacheable, codecache.compiled_fx_graph_hash

    # Not by `enable_autograd_cache`, which an environment variable overrules.
    def check_cacheable_too(graph: fx.GraphModule) -> None:
        if always_trace or any(_is_custom(operator) for _, operator in _operators(graph)):
            raise autograd_cache.BypassAOTAutogradCache("the code behind its operators may have changed")
        check_cacheable(graph)

    def key_with_operators(graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if lowered := sorted({str(op) for _, op in _operators(graph) if _has_custom_lowering(op)}):
            on_uncached(why := f"no key covers the code of the custom lowering of {lowered[0]}")
            raise codecache.BypassFxGraphCache(why)
        tag = torch.compiler.config.cache_key_tag + _digest_of_custom_operators(graph)
        with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            found = usual_key(graph, *args, **kwargs)
        on_key(found[0])
        return found

    with (
        patch.object(autograd_cache, "check_cacheable", check_cacheable_too),
        patch.object(codecache, "compiled_fx_graph_hash", key_with_operators),
    ):
        yield


def keyed_by_instruction_set() -> AbstractContextManager[None]:
    """Inductor writes a vector's width into its C++, and not into its keys. In a cache that is shared with another
    processor, the code for 16 lanes would be built with 8, and skip half of the values.
    """
    tag = torch.compiler.config.cache_key_tag + torch.backends.cpu.get_cpu_capability()
    return torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined, no-any-return]


def _operators(graph: fx.GraphModule) -> Iterator[tuple[fx.Node, OpOverload]]:
    """One that writes to its arguments, or has an effect, is an argument of the node that calls it."""
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            for value in (node.target, *node.args):
                if isinstance(value, OpOverloadPacket):
                    yield from ((node, getattr(value, name)) for name in value.overloads()[:1])
                elif isinstance(value, OpOverload):
                    yield node, value


def _is_custom(operator: OpOverload) -> bool:
    return operator.namespace not in _CORE


def _digest_of_custom_operators(graph: fx.GraphModule) -> str:
    """Inductor's code relies on their schemas, their tags and what their fakes gave. Its key has none of these."""
    facts = [
        (str(op._schema), sorted(map(str, op.tags)), *map(_layout, tree_leaves(node.meta.get("val"))))
        for node, op in _operators(graph)
        if _is_custom(op)
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest() if facts else ""


def _layout(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return str(value)
    place = (value.stride(), value.storage_offset()) if value.layout == torch.strided else value.layout
    return str((value.dtype, value.device.type, value.shape, place))


def _has_custom_lowering(operator: OpOverload) -> bool:
    if operator.namespace == "compile_explorer":
        return False  # An argument of ours stands for its lowering's code.
    return operator in _user_lowerings() or not is_torchs_own(lowering.lowerings.get(operator))


def _user_lowerings() -> Container[OpOverload]:
    return getattr(lowering, "user_lowerings", ()) if torch.__version__ < "2.13" else lowering.user_lowerings


def is_torchs_own(function: Any) -> bool:
    """Torch wraps a lowering in functions of its own, so those that each one holds count too."""
    seen, waiting = set(), [function]
    while waiting:
        held = waiting.pop()
        if isinstance(held, partial):
            waiting += [held.func, *held.args, *held.keywords.values()]
        elif isinstance(held, FunctionType) and held not in seen:
            seen.add(held)
            if held.__globals__.get("__name__", "").partition(".")[0] not in _TORCHS_PACKAGES:
                return False
            for cell in held.__closure__ or ():
                with suppress(ValueError):  # The cell is empty.
                    waiting.append(cell.cell_contents)
    return True
