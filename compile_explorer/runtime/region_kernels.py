"""The kernels of the graphs that a region ran, or why there are none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from compile_explorer.present.wording import some
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.kernels.listing import GraphKernels, Kernels
from compile_explorer.runtime.status import RegionStatus


def of_region(
    status: RegionStatus, graphs: Sequence[Graph], listed: Callable[[Graph], GraphKernels]
) -> Kernels:
    if not graphs:
        why = f"It has run no graph. {status.reason}" if status.calls or status.reason else ""
        return Kernels(status.path, note=why.strip() or "It has not run yet, so nothing is compiled.")
    is_partly_eager = status.state in ("partial", "fell_back") or status.eager_calls
    return Kernels(
        status.path,
        tuple(map(listed, dict.fromkeys(graphs))),
        f"What ran eager is not listed. {status.reason}".strip() if is_partly_eager else "",
        is_whole=all(graph.is_whole for graph in graphs),
    )


def around_blocks(path: str, graphs: Sequence[Graph]) -> Kernels:
    """Of a linked model."""
    note = "" if graphs else "No graph has run around its blocks, which have their own."
    return Kernels(path, tuple(graph.kernels() for graph in graphs), note)


def _is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def kernels_at(path: str, regions: Mapping[str, Kernels]) -> Kernels:
    """For any module of the model."""
    if path in regions:
        return regions[path]
    if outer := [each for each in regions if _is_within(path, each)]:
        return _of_part(path, regions[max(outer, key=len)])
    if inner := [each for each in regions if _is_within(each, path)]:
        return Kernels(path, note=f"It runs eager itself. Ask for a region in it: {some(inner, 2)}.")
    return Kernels(path, note="The plan does not compile it.")


def _of_part(path: str, region: Kernels) -> Kernels:
    name = repr(region.path or "@root")
    if not region.graphs:
        return replace(region, path=path, note=f"It is part of {name}. {region.note}")
    # After a break, a graph no longer tells whose `self` its nodes belong to.
    if not region.is_whole:
        return replace(region, path=path, note=f"These are all of {name}, which ran in pieces. {region.note}")
    graphs = [graph.within(path.removeprefix(region.path).lstrip(".")) for graph in region.graphs]
    if kept := tuple(graph for graph in graphs if graph.kernels or graph.note):
        return Kernels(path, kept, region.note)
    return Kernels(path, note=f"No kernel of {name} comes from a call of it.")
