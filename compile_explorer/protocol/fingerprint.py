"""Whether a workload is still the one that the worker has."""

import hashlib
import sys
import zlib
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.protocol.imported_code import describe, module_of
from compile_explorer.protocol.patches import Patch
from compile_explorer.protocol.surroundings import Surroundings
from compile_explorer.protocol.transfer import WorkloadPickler, code_in_pickle, refusing
from compile_explorer.protocol.user_code import is_users, is_users_module
from compile_explorer.structure.pipelines import as_given
from compile_explorer.torch_private.measuring.trials import memory_of
from compile_explorer.workloads.room import bytes_by_device
from compile_explorer.workloads.workload import Workload

_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class Fingerprint:
    digest: bytes
    sizes: dict[torch.device, int]
    """The bytes of the workload's tensors on each device."""
    modules: frozenset[str]
    """Those that a new process has to import for it."""


def fingerprint(workload: Workload, model: nn.Module) -> Fingerprint:
    """It reads every weight, since a fused optimizer and `.data` write without torch counting it."""
    classes = {
        base for module in model.modules() for base in type(as_given(module)).__mro__ if not is_users(base)
    }
    with refusing("The workload cannot be pickled"):
        found = _fingerprint((workload, Surroundings.of(workload, model, code_in_pickle)))
    return replace(found, modules=found.modules | {cls.__module__ for cls in classes})


def digest_of_patches(patches: tuple[Patch, ...]) -> bytes:
    digest = hashlib.blake2s()
    for patch in patches:
        with refusing(f"The patch to {patch} cannot be pickled"):
            digest.update(_fingerprint(patch).digest)
    return digest.digest()


def _fingerprint(content: object) -> Fingerprint:
    checksums: dict[int, tuple[torch.UntypedStorage, int]] = {}
    modules = set()

    class Describing(WorkloadPickler):
        def persistent_id(self, value: Any) -> str | None:
            if (memory := memory_of(value)) is None:
                return describe(value) if _is_displaced(value) else None
            if id(memory) not in checksums:
                checksums[id(memory)] = memory, _checksum(memory)
            return (
                f"{memory.device} {getattr(value, 'dtype', '')} {memory.nbytes()} {checksums[id(memory)][1]}"
            )

        def reducer_override(self, value: Any) -> Any:
            recipe = super().reducer_override(value)
            if recipe is NotImplemented and module_of(value):
                modules.add(module_of(value) if isinstance(value, ModuleType) else str(value.__module__))
            return recipe

    digest = hashlib.blake2s()
    Describing(SimpleNamespace(write=digest.update)).dump(content)
    sizes = bytes_by_device(memory for memory, _ in checksums.values())
    return Fingerprint(digest.digest(), sizes, frozenset(modules))


def _is_displaced(value: Any) -> bool:
    """Whether it is a library's class or built-in function, in whose place a patch now stands."""
    if not issubclass(type(value), type | BuiltinFunctionType) or "." in value.__qualname__:
        return False
    home = sys.modules.get(value.__module__)
    return (
        home is not None and vars(home).get(value.__name__, value) is not value and not is_users_module(home)
    )


def _checksum(memory: torch.UntypedStorage) -> int:
    content = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
    checksum = 0
    for chunk in content.split(_CHUNK_BYTES):
        checksum = zlib.crc32((chunk if chunk.is_cpu else folded(chunk).cpu()).numpy().data, checksum)
    return checksum


def folded(chunk: Tensor) -> Tensor:
    """A few thousand numbers that change with these bytes, so that little has to leave an accelerator."""
    words = nn.functional.pad(chunk, (0, -len(chunk) % 2**13)).view(torch.int32).view(-1, 2**11)
    return torch.cat([words.sum(0), words.sum(1)])
