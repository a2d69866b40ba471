"""Using a file's graphs. One that does not fit is left unopened, and the plan compiles as usual."""

from collections.abc import Iterable

import torch

from compile_explorer.errors import FileError
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.runtime.shipping import compiled_file
from compile_explorer.runtime.shipping.loaded_file import LoadedFile
from compile_explorer.runtime.shipping.origin import difference, origin_of
from compile_explorer.torch_private import support
from compile_explorer.torch_private.required import one_line


def load(path: FilePath, plan: Plan, devices: Iterable[torch.device], backends: set[str]) -> LoadedFile:
    """Raises `FileError`, with why the file is of no use."""
    contents = compiled_file.read(path)
    manifest = contents.manifest
    if differs := difference(manifest.origin, origin_of(plan, devices), bool(manifest.kernels)):
        raise FileError(f"{differs[0].upper()}{differs[1:]}.")
    if contents.onnx_models and not contents.artifacts:
        return LoadedFile(str(path), None, contents.onnx_models, manifest.threads, manifest.cards)
    if not contents.artifacts:
        raise FileError("It holds no graph.")
    if "inductor" not in backends:
        raise FileError("Its graphs are Inductor's, which cannot run here; ce.backends() says why.")
    if problem := support.why_unusable("cache_artifacts"):
        raise FileError(f"Compiled code cannot be loaded on torch {torch.__version__} ({problem}).")
    from compile_explorer.torch_private import cache_artifacts

    if cache_artifacts.are_caches_off():
        raise FileError("Torch's compile caches, through which it is read, are switched off.")
    try:
        loaded = cache_artifacts.load(contents.artifacts, contents.libraries, manifest.kernels)
    except Exception as error:
        raise FileError(f"Loading it failed with {one_line(error)}") from error
    return LoadedFile(str(path), loaded, contents.onnx_models, manifest.threads, manifest.cards)
