"""What Inductor built for one graph: its entries in torch's caches, and its C++ kernels, which those lack.

The patches can go when `torch.compiler.save_cache_artifacts` takes one graph at a time, with its C++ kernels.
"""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import counters
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppPythonBindingsCodeCache, PyCodeCache, write_atomic
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.compiler._cache import CacheArtifactFactory, CacheArtifactManager

from compile_explorer.torch_private import cache_keys
from compile_explorer.torch_private.required import require_names

_GRAPH, _AUTOTUNING = "inductor", "autotune"


class Kernel(NamedTuple):
    library: Path
    module: str
    """A library may hold several."""


@dataclass(frozen=True)
class Loaded:
    """What a file has brought into this process."""

    graphs: Mapping[str, list[Any]]
    """Inductor's cache entries by key. One goes into its cache only once a graph that was traced here has that key."""
    kernels: Mapping[str, Callable[..., Any]]


@dataclass
class Build:
    artifacts: list[Any] = field(default_factory=list)
    modules: list[ModuleType] = field(default_factory=list)
    """The Python that Inductor generated, which holds the kernels."""
    has_generated_code: bool = False
    """Whether any part of it was in no cache."""
    why_uncached: list[str] = field(default_factory=list)

    @property
    def entries(self) -> list[Any]:
        """Inductor's, of its forward and its backward. Empty where torch cannot cache the graph."""
        return [artifact for artifact in self.artifacts if artifact.type() == _GRAPH]

    @property
    def keys(self) -> set[str]:
        return {entry.key for entry in self.entries}

    def came_from(self, loaded: Loaded) -> bool:
        return bool(self.keys) and self.keys <= loaded.graphs.keys() and not self.has_generated_code

    def kernels(self) -> dict[str, Kernel]:
        """By a digest of their source."""
        found = {}
        for module in self.modules:
            for node in ast.parse(Path(str(module.__file__)).read_bytes()).body:
                match node:
                    case ast.Assign(
                        [ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), arguments)
                    ):
                        built = getattr(module, name).__self__
                        key = _kernel_key(*map(ast.literal_eval, arguments))
                        found[key] = Kernel(_present(Path(built.__file__)), built.__spec__.name)
        return found


def check() -> None:
    cache_keys.check()
    require_names(
        [
            "torch.compiler._cache:CacheArtifactManager.record_artifact",
            "torch.compiler._cache:CacheArtifactManager.with_fresh_cache",
            "torch.compiler._cache:CacheArtifactManager.deserialize",
            "torch.compiler._cache:CacheArtifact.populate_cache",
            "torch.compiler._cache:CacheArtifactManager._seen_artifacts",
            "torch.compiler._cache:CacheArtifactFactory.encode_create",
            "torch._inductor.async_compile:AsyncCompile.cpp_pybinding",
            "torch._inductor.codecache:PyCodeCache.load_by_key_path",
            "torch._inductor.codecache:CppPythonBindingsCodeCache._load_library",
            "torch._inductor.runtime.triton_heuristics:CachingAutotuner.recheck_autotune_cache",
        ]
    )


@contextmanager
def recording(loaded: Loaded | None) -> Iterator[Build]:
    """Around a backend's call. A graph that `loaded` brought gets its kernels from there too.

    Inductor would start the C++ toolchain even for a kernel that is in its cache, and its key for one depends on
    where torch is installed and on the number of cores.
    """
    build, misses = Build(), _misses()
    record, load, bind, find_tuning = (
        CacheArtifactManager.record_artifact,
        PyCodeCache.load_by_key_path,
        AsyncCompile.cpp_pybinding,
        CachingAutotuner.recheck_autotune_cache,
    )

    def record_too(kind: str, key: str, content: Any) -> None:
        record(kind, key, content)
        if kind in (_GRAPH, _AUTOTUNING):
            build.artifacts.append(CacheArtifactFactory.encode_create(kind, key, content))

    def supply(key: str) -> None:
        for artifact in loaded.graphs.get(key, ()) if loaded else ():
            artifact.populate_cache()

    def load_and_keep(*args: Any, **kwargs: Any) -> ModuleType:
        build.modules.append(module := load(*args, **kwargs))
        return module

    def bind_built(self: Any, argtypes: list[str], source_code: str) -> Any:
        # A graph's key covers the settings that decide the compiler's flags, and a kernel's source does not.
        is_known = loaded is not None and not build.keys.isdisjoint(loaded.graphs)
        kernel = loaded.kernels.get(_kernel_key(argtypes, source_code)) if loaded and is_known else None
        return kernel or bind(self, argtypes, source_code)

    def find_tuning_here(kernel: Any, *args: Any, **kwargs: Any) -> None:
        # A Triton kernel looks for its tuning in the cache folder of the process that saved it.
        if loaded and kernel.filename:
            kernel.filename = str(_in_this_cache(Path(kernel.filename)))
        find_tuning(kernel, *args, **kwargs)

    with (
        cache_keys.keyed_by_trace(
            always_trace=loaded is not None, on_key=supply, on_uncached=build.why_uncached.append
        ),
        patch.object(CacheArtifactManager, "record_artifact", staticmethod(record_too)),
        patch.object(PyCodeCache, "load_by_key_path", staticmethod(load_and_keep)),
        patch.object(AsyncCompile, "cpp_pybinding", bind_built),
        patch.object(CachingAutotuner, "recheck_autotune_cache", find_tuning_here),
    ):
        yield build
    build.has_generated_code = _misses() != misses


def serialized(builds: Iterable[Build]) -> bytes:
    """Torch's own format, with these graphs alone. What the user's own call of it would give stays as it is."""
    with compile_lock:
        # Triton's kernels are tuned when they first run, which is after their build.
        tuned = [
            artifact for artifact in CacheArtifactManager._seen_artifacts if artifact.type() == _AUTOTUNING
        ]
        with CacheArtifactManager.with_fresh_cache(), torch._dynamo.config.patch(caching_precompile=False):
            for artifact in (*(artifact for build in builds for artifact in build.artifacts), *tuned):
                CacheArtifactManager._new_cache_artifacts[artifact.type()].append(artifact)
            saved = torch.compiler.save_cache_artifacts()
    return saved[0] if saved else b""


def load(artifacts: bytes, libraries: Mapping[str, bytes], kernels: Mapping[str, tuple[str, str]]) -> Loaded:
    """`kernels` gives each one's library and module. AOTAutograd's entries, which may be stale, are left out."""
    if (by_kind := CacheArtifactManager.deserialize(artifacts)) is None:
        raise ValueError("torch cannot read its graphs")
    graphs: dict[str, list[Any]] = {}
    for artifact in by_kind.get(_GRAPH, ()):
        graphs.setdefault(artifact.key, []).append(artifact)
    for artifact in by_kind.get(_AUTOTUNING, ()):
        artifact.populate_cache()
    paths = {name: _placed(content) for name, content in libraries.items()}
    functions = {key: _function(paths[library], module) for key, (library, module) in kernels.items()}
    return Loaded(graphs, functions)


def are_caches_off() -> bool:
    config = torch._inductor.config
    return bool(config.force_disable_caches or not config.fx_graph_cache)


def _present(library: Path) -> Path:
    """Torch 2.11 goes on using a library that it has imported from an earlier cache folder."""
    return library if library.exists() else _in_this_cache(library)


def _in_this_cache(path: Path) -> Path:
    return Path(cache_dir(), *path.parts[-2:])


def _placed(library: bytes) -> Path:
    """Python imports it only under this system's suffix: .so, or .pyd on Windows."""
    path = Path(cache_dir(), "compile_explorer", hashlib.sha256(library).hexdigest() + EXTENSION_SUFFIXES[-1])
    if not (path.is_file() and path.read_bytes() == library):
        write_atomic(str(path), library, make_dirs=True)
    return path


def _function(library: Path, name: str) -> Callable[..., Any]:
    # Inductor's own loader comes first, since it sets what every kernel reads as it is imported.
    first = CppPythonBindingsCodeCache._load_library(str(library), f"shipped_{library.stem}")
    entry = name.rpartition(".")[2]
    if entry == CppPythonBindingsCodeCache.entry_function:
        return first.kernel
    spec = importlib.util.spec_from_file_location(f"shipped_{library.stem}.{entry}", library)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.pop(spec.name, None)
    return module.kernel  # type: ignore[no-any-return]


def _kernel_key(argtypes: list[str], source: str) -> str:
    return hashlib.sha256(repr((list(argtypes), source)).encode()).hexdigest()


def _misses() -> int:
    return sum(counters["inductor"][f"fxgraph_cache_{kind}"] for kind in ("miss", "bypass"))
