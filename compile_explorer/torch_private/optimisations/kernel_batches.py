"""Building a graph's C++ kernels together.

Inductor starts the C++ compiler once for each kernel, and most of each run goes into the same headers. Here
one library holds several kernels, each still Inductor's own source and extension module, built with its flags.
This can go when Inductor builds a graph's kernels together under its Python wrapper.
"""

import importlib.util
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

from torch._inductor.async_compile import get_compile_threads
from torch._inductor.codecache import CppPythonBindingsCodeCache as Kernels
from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions
from torch._inductor.cpu_vec_isa import pick_vec_isa

from compile_explorer.torch_private.required import require_names

_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"
_INCLUDE = re.compile(r"^[ \t]*#include .*$", re.MULTILINE)
_PLAIN_INCLUDES = {_PREFIX, *(f"#include <{name}>" for name in ("Python.h", "sstream", "cstdlib", "cerrno"))}

Loader = Callable[[], ModuleType]


def check() -> None:
    require_names(
        f"torch._inductor.codecache:CppPythonBindingsCodeCache.{name}"
        for name in ("load_async.__func__", "cache", "cpp_compile_command_flags")
    )


@contextmanager
def batched_cpp_kernels(on_failure: Callable[[Exception], None]) -> Iterator[None]:
    """`on_failure` gets an error after which kernels were built one by one."""
    usual, batches = Kernels.load_async.__func__, _Batches(on_failure)  # type: ignore[attr-defined]

    def load_async(cls: Any, code: str, *args: Any, **options: Any) -> Any:
        def start_build(source: str) -> Any:
            return usual(cls, source, *args, **options)

        # Without `submit_fn` the caller waits for each kernel in turn. MSVC has not been tried.
        is_plain = cls is Kernels and options.get("submit_fn") and sys.platform != "win32"
        is_plain = is_plain and not options.get("optimized_code") and not options.get("extra_flags")
        if not is_plain or not _has_plain_includes(code):
            return start_build(code)
        try:
            flags = _flags(args, options)
        except Exception as error:  # noqa: BLE001 - it becomes a note
            on_failure(error)
            return start_build(code)
        # Inductor's own table, so that it is emptied along with its other caches.
        if (key := f"{flags}\n{code}") not in cls.cache:
            cls.cache[key] = batches.add(code, flags, start_build)
        return cls.cache[key]

    with patch.object(Kernels, "load_async", classmethod(load_async)):
        yield


class _Batches:
    """Collects kernels until the first is needed, then builds all that have its flags."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._waiting: dict[str, list[str]] = defaultdict(list)
        self._loaders: dict[tuple[str, str], Loader] = {}

    def add(self, code: str, flags: str, start_build: Callable[[str], Loader]) -> Loader:
        self._waiting[flags].append(code)
        return cache(partial(self._load, code, flags, start_build))

    def _load(self, code: str, flags: str, start_build: Callable[[str], Loader]) -> ModuleType:
        try:
            self._start(flags, start_build)
            return self._loaders[flags, code]()
        except Exception as error:  # noqa: BLE001 - it becomes a note, unless the kernel fails alone too
            alone = start_build(code)()
            self._on_failure(error)
            return alone

    def _start(self, flags: str, start_build: Callable[[str], Loader]) -> None:
        """One library for each compile thread."""
        waiting = self._waiting.pop(flags, [])
        count = min(len(waiting), get_compile_threads())
        for batch in [waiting[first::count] for first in range(count)]:
            library = start_build(_joined(batch))
            for position, member in enumerate(batch):
                self._loaders[flags, member] = partial(_module, library, position)


def _flags(args: tuple[Any, ...], options: dict[str, Any]) -> str:
    """All that decides, beside its source, what a kernel is built into."""
    settings = CppTorchDeviceOptions(
        vec_isa=pick_vec_isa(), device_type="cpu", **Kernels.cpp_compile_command_flags
    )
    command = CppBuilder(name="o", sources="i", BuildOption=settings).get_command_line()
    return repr((command, args, {name: value for name, value in options.items() if name != "submit_fn"}))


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
