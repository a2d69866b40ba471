"""Making Inductor say, in a comment above each kernel's call, which of Dynamo's nodes the kernel came from.

The comment is part of the generated code, so it is in every cache and compiled file. It names nodes by position,
since a cached graph also serves source that has moved. Inductor's own `trace.provenance_tracking_level` changes each
cache key, and after a hit gives the lines of whichever model filled the cache. This can go when it does neither.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch._inductor import debug
from torch._inductor.codecache import FxGraphCache
from torch._inductor.codegen import cpp, triton
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler
from torch._inductor.virtualized import V

from compile_explorer.torch_private.patching import ThreadPatches, replaced
from compile_explorer.torch_private.required import require_names

_ON_KERNEL = "set_kernel_post_grad_provenance_tracing"
_MADE_FOR = "compile_explorer_graph"
"""The attribute of a cache entry that holds its graph's digest."""


@dataclass(frozen=True)
class _Marking:
    digest: str
    by_call: dict[tuple[str, ...], list[int]]
    by_stack: dict[str, list[int]]
    takes_any_entry: bool


def check() -> None:
    require_names(
        [
            *(f"{module.__name__}:{_ON_KERNEL}" for module in (debug, cpp, triton)),
            "torch._inductor.codecache:FxGraphCache.iterate_over_candidates",
            "torch._inductor.codecache:FxGraphCache._save_graph",
            "torch._inductor.scheduler:Scheduler.codegen_extern_call",
        ]
    )


def marking(nodes: Sequence[fx.Node], digest: str, *, takes_any_entry: bool) -> AbstractContextManager[None]:
    """Around a backend's call. A cache entry that was marked for another graph is passed over, unless any will do."""
    by_call, by_stack = defaultdict(list), defaultdict(list)
    for position, node in enumerate(nodes):
        if node.op.startswith("call"):
            by_call[_call_of(node)].append(position)
            by_stack[node.stack_trace or ""].append(position)
    by_call.pop((), None)
    by_stack.pop("", None)
    return _patches.on(_Marking(digest, by_call, by_stack, takes_any_entry))


def _patched() -> Iterator[AbstractContextManager[None]]:
    on_kernel, on_library_call = getattr(debug, _ON_KERNEL), Scheduler.codegen_extern_call
    candidates, save = FxGraphCache.iterate_over_candidates, FxGraphCache._save_graph

    def mark_kernel(schedule: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(schedule, list | tuple):
            _mark(_origins(schedule))
        return on_kernel(schedule, *args, **kwargs)

    def mark_library_call(scheduler: Any, scheduled: Any) -> None:
        call, origins = getattr(scheduled, "node", None), _origins([scheduled])
        # Its origins also hold the views of its arguments.
        own = [node for node in origins if node.target is getattr(call, "op_overload", None)]
        _mark([call.origin_node] if call is not None and call.origin_node else own or origins)
        on_library_call(scheduler, scheduled)

    def fitting(*args: Any, **kwargs: Any) -> Iterator[Any]:
        marks, others = _patches.value, []
        for found in candidates(*args, **kwargs):
            if marks is None or getattr(found[0], _MADE_FOR, None) == marks.digest:
                yield found
            elif marks.takes_any_entry:
                others.append(found)
        yield from others

    def save_marked(key: str, compiled: Any, *args: Any, **kwargs: Any) -> None:
        if _patches.value:
            setattr(compiled, _MADE_FOR, _patches.value.digest)
        save(key, compiled, *args, **kwargs)

    yield from (replaced(module, _ON_KERNEL, mark_kernel) for module in (debug, cpp, triton))
    yield replaced(Scheduler, "codegen_extern_call", mark_library_call)
    yield replaced(FxGraphCache, "iterate_over_candidates", staticmethod(fitting))
    yield replaced(FxGraphCache, "_save_graph", staticmethod(save_marked))


_patches = ThreadPatches[_Marking](_patched)


def _origins(schedule: Iterable[Any]) -> list[fx.Node]:
    """Triton's schedules also hold markers, and nodes that are fused already."""
    parts = (part for each in schedule if isinstance(each, BaseSchedulerNode) for part in each.get_nodes())
    return [origin for part in parts if part.node is not None for origin in part.node.get_origins()]


def _mark(origins: Iterable[fx.Node]) -> None:
    if (marks := _patches.value) is None or V.graph.cpp_wrapper or V.graph.fx_wrapper:
        return
    nodes = sorted((node for node in set(origins) if node.op == "call_function"), key=lambda n: n._sort_key)
    nodes = [node for node in nodes if not _is_implied_view(node)] or nodes
    positions = sorted({position for node in nodes for position in _positions(node, marks)})
    operations = " ".join(dict.fromkeys(map(_operation, nodes)))
    V.graph.wrapper_code.writeline(f"# From the nodes {positions} of graph {marks.digest}: {operations}")


def _positions(node: fx.Node, marks: _Marking) -> list[int]:
    """Where a pass has replaced several nodes, only the last new one says what it stands for."""
    waiting, seen = [node], {node}
    for each in waiting:
        if found := marks.by_call.get(_call_of(each)) or marks.by_stack.get(each.stack_trace or ""):
            return found
        if not each.stack_trace:
            waiting += (user for user in each.users if user not in seen)
            seen.update(each.users)
    return []


def _is_implied_view(node: fx.Node) -> bool:
    """As around the product in a `linear`, which would otherwise seem to be part of the next kernel too."""
    is_asked_for = any(
        word in name for name in _call_of(node)[-1:] for word in ("view", "reshape", "flatten")
    )
    return _operation(node) in ("aten.view", "aten._unsafe_view") and not is_asked_for


def _call_of(node: fx.Node) -> tuple[str, ...]:
    """AOTAutograd hands this on from Dynamo's node to those of the forward and of the backward."""
    stack = node.meta.get("source_fn_stack") or node.meta.get("fwd_source_fn_stack") or ()
    return tuple(name for name, _ in stack)


def _operation(node: fx.Node) -> str:
    """As it was before it was decomposed."""
    operator = node.meta.get("original_aten") or node.target
    packet = getattr(operator, "overloadpacket", None)
    return str(packet or getattr(operator, "__name__", type(operator).__name__))
