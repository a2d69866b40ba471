"""Building a graph's C++ kernels together.

Inductor starts the C++ compiler once for each kernel, and most of each run goes into the same headers. Here
one library holds several kernels, each still Inductor's own source and extension module, built with its flags.
"""

import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"
_INCLUDE = re.compile(r"^[ \t]*#include .*$", re.MULTILINE)
_PLAIN_INCLUDES = {_PREFIX, *(f"#include <{name}>" for name in ("Python.h", "sstream", "cstdlib", "cerrno"))}

Loader = Callable[[], ModuleType]


@contextmanager
def batched_cpp_kernels() -> Iterator[None]:
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Kernels

    usual, batches = Kernels.load_async.__func__, _Batches()  # type: ignore[attr-defined]

    def load_async(cls: Any, code: str, *args: Any, **options: Any) -> Any:
        # Without `submit_fn` the caller waits for each kernel in turn. MSVC has not been tried.
        is_plain = cls is Kernels and options.get("submit_fn") and sys.platform != "win32"
        is_plain = is_plain and not options.get("optimized_code") and not options.get("extra_flags")
        if not is_plain or not _has_plain_includes(code):
            return usual(cls, code, *args, **options)
        # Inductor's own table, so that it is emptied along with its other caches.
        if code not in cls.cache:
            cls.cache[code] = batches.add(code, lambda source: usual(cls, source, *args, **options))
        return cls.cache[code]

    with patch.object(Kernels, "load_async", classmethod(load_async)):
        yield


class _Batches:
    """Collects kernels until the first is needed, then builds them all: one library for each compile thread."""

    def __init__(self) -> None:
        self._waiting: list[str] = []
        self._loaders: dict[str, Loader] = {}

    def add(self, code: str, start_build: Callable[[str], Loader]) -> Loader:
        self._waiting.append(code)
        return cache(partial(self._load, code, start_build))

    def _load(self, code: str, start_build: Callable[[str], Loader]) -> ModuleType:
        from torch._inductor.async_compile import get_compile_threads

        count = min(len(self._waiting), get_compile_threads())
        for batch in [self._waiting[first::count] for first in range(count)]:
            library = start_build(_joined(batch))
            for position, member in enumerate(batch):
                self._loaders[member] = partial(_module, library, position)
        self._waiting = []
        return self._loaders[code]()


def _has_plain_includes(code: str) -> bool:
    """Other kernels, such as GEMM templates, bring headers and helpers that might clash."""
    return _PREFIX in code and {line.strip() for line in _INCLUDE.findall(code)} <= _PLAIN_INCLUDES


def _joined(kernels: list[str]) -> str:
    parts = [_PREFIX, "#define PY_SSIZE_T_CLEAN", *sorted(_PLAIN_INCLUDES - {_PREFIX})]
    for position, code in enumerate(kernels):
        # C linkage ignores namespaces. The first keeps its names, by which Inductor loads the library.
        names = ("kernel", "PyInit_kernel") if position else ()
        parts += [f"#define {name} {name}_{position}" for name in names]
        parts += [f"namespace batched_{position} {{", _INCLUDE.sub("", code), "}"]
        parts += [f"#undef {name}" for name in names]
    return "\n".join(parts)


def _module(library: Loader, position: int) -> ModuleType:
    first = library()
    if position == 0:
        return first
    spec = importlib.util.spec_from_file_location(f"{first.key}.kernel_{position}", first.__file__)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.pop(spec.name, None)
    return module
