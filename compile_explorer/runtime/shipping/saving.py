"""Gathering what a plan's graphs were built into."""

from collections.abc import Callable, Iterable, Sequence

import torch

from compile_explorer.errors import CompileError, FileError
from compile_explorer.plans.plan import Plan
from compile_explorer.runtime import onnx_runtime
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.shipping.compiled_file import Contents, Manifest, library_name, packed
from compile_explorer.runtime.shipping.origin import origin_of
from compile_explorer.torch_private import support
from compile_explorer.torch_private.required import one_line


def pack(
    plan: Plan, graphs: Sequence[Graph], devices: Iterable[torch.device], warn: Callable[[str], object]
) -> bytes:
    """`warn` hears of what the file cannot hold."""
    if not graphs:
        raise CompileError("Nothing has run compiled yet, so there is nothing to save. Run the model first.")
    if problem := support.why_unusable("cache_artifacts"):
        raise CompileError(f"Compiled code cannot be saved on torch {torch.__version__} ({problem}).")
    from compile_explorer.torch_private import cache_artifacts

    builds = [graph.build for graph in graphs if graph.build and graph.build.keys]
    pieces = (piece for graph in graphs for piece in (graph, *graph.outer_pieces))
    models = {piece.onnx.digest: piece.onnx.model for piece in pieces if piece.onnx}
    if left_out := [g for g in graphs if not (g.backend == onnx_runtime.NAME or (g.build and g.build.keys))]:
        if others := sorted({graph.backend for graph in left_out if not graph.build}):
            why = f"only Inductor's and ONNX Runtime's graphs can be saved, and not those of {', '.join(others)}"
        elif cache_artifacts.are_caches_off():
            why = "torch's caches are switched off"
        else:
            causes = (cause for graph in left_out for cause in graph.build.why_uncached)
            why = next(causes, "torch cannot cache them")
        warn(f"{len(left_out)} of {len(graphs)} graphs are not in the file, and will compile again: {why}.")
    try:
        kernels = {key: kernel for build in builds for key, kernel in build.kernels().items()}
        contents = {library: library.read_bytes() for library in {k.library for k in kernels.values()}}
    except OSError as error:
        raise FileError(
            f"Inductor's cache no longer holds what it built ({error}). Compile again in a new process, and save there."
        ) from error
    except (AttributeError, TypeError, ValueError) as error:
        raise CompileError(
            f"Inductor's kernels cannot be read on torch {torch.__version__} ({one_line(error)})."
        ) from error
    if any("CppWrapperCodeCache" in code for graph in graphs for code in graph.generated_code):
        warn("With cpp_wrapper the file holds generated code only, which the C++ compiler will build again.")
    names = {library: library_name(content, library.suffix) for library, content in contents.items()}
    manifest = Manifest(
        **Manifest.header(),
        origin=origin_of(plan, devices),
        threads=torch.get_num_threads(),
        cards=tuple(sorted({str(graph.device) for graph in graphs if graph.device.index is not None})),
        kernels={key: (names[kernel.library], kernel.module) for key, kernel in kernels.items()},
        onnx_models=tuple(models),
    )
    libraries = {names[library]: content for library, content in contents.items()}
    return packed(
        Contents(manifest, cache_artifacts.serialized(builds) if builds else b"", libraries, models)
    )
