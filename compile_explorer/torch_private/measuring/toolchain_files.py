"""The two things that Inductor builds for itself on a CPU, whatever it is asked to compile.

It tries each vector instruction set on a small program, and it precompiles its C++ header. Neither depends on
a graph. Everything else that Inductor builds passes through here untouched.
The patches can go when `fresh_cache()` keeps those two files.
"""

import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partialmethod
from pathlib import Path
from typing import Any, Protocol
from unittest.mock import patch

import torch

from compile_explorer.torch_private.patching import ThreadPatches


class FileStore(Protocol):
    def fetch(self, key: str, target: Path) -> bool: ...

    def keep(self, key: str, source: Path) -> None: ...


def toolchain_files_from(store: FileStore) -> AbstractContextManager[None]:
    """In this thread, Inductor takes these files from `store`, and leaves there those that it had to build."""
    return _store.on(store)


def _patches() -> Iterator[AbstractContextManager[Any]]:
    from torch._inductor.cpp_builder import CppBuilder
    from torch._inductor.cpu_vec_isa import VecISA

    for owner, name, ours in ((CppBuilder, "build", _build), (VecISA, "check_build", _check_build)):
        yield patch.object(owner, name, partialmethod(ours, getattr(owner, name)))


_store: ThreadPatches[FileStore] = ThreadPatches(_patches)


def _build(builder: Any, usual: Callable[[Any], None]) -> None:
    store, target = _store.value, Path(builder.get_target_file_path())
    # Clang's precompiled header holds the path of its source, so it cannot be used from another folder.
    if store is None or target.suffix != ".gch" or "clang" in _compiler().lower():
        usual(builder)
    # Inductor names it by a hash of its flags and of every header that it includes.
    elif not store.fetch(key := _key(target.name), target):
        usual(builder)
        store.keep(key, target)


def _check_build(instructions: Any, usual: Callable[[Any, str], bool], code: str) -> bool:
    from torch._inductor.runtime.runtime_utils import cache_dir

    if (store := _store.value) is None:
        return usual(instructions, code)
    key = _key(instructions.build_arch_flags(), *instructions.build_macro(), code)
    passed = Path(cache_dir(), "probe-passed")
    if store.fetch(key, passed):
        return True
    # A failure is not kept: its cause may be a full disk or a timeout, and it would slow every kernel.
    if works := usual(instructions, code):
        passed.touch()
        store.keep(key, passed)
    return works


def _key(*parts: str) -> str:
    from torch._inductor.cpu_vec_isa import x86_isa_checker

    # Machines may share a home folder, and Inductor builds for the processor that it finds.
    processor = platform.machine(), torch.backends.cpu.get_cpu_capability(), x86_isa_checker(), _model_name()
    return repr((torch.__version__, torch.version.git_version, torch.__file__, _compiler(), processor, parts))


def _compiler() -> str:
    from torch._inductor.cpp_builder import get_compiler_version_info, get_cpp_compiler

    command = get_cpp_compiler()
    return f"{command} {get_compiler_version_info(command)}"


def processor_name() -> str:
    return _model_name().rpartition(":")[2].strip()


def instruction_sets() -> list[str]:
    """One model of processor may offer fewer in a virtual machine."""
    from torch._inductor.cpu_vec_isa import x86_isa_checker

    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    offered = [name for name, value in capabilities.items() if value is True] or x86_isa_checker()
    return sorted({*offered, torch.backends.cpu.get_cpu_capability()})


def _model_name() -> str:
    if sys.platform != "linux":
        return platform.processor()
    with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        return next((line for line in lines if line.startswith(("model name", "CPU part"))), "")
