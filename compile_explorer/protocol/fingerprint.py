"""Whether a workload is still the one that the worker has."""

import hashlib
import zlib
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.protocol.surroundings import Surroundings
from compile_explorer.protocol.transfer import WorkloadPickler, refusing
from compile_explorer.torch_private.measuring.trials import memory_of
from compile_explorer.workloads.room import bytes_by_device
from compile_explorer.workloads.workload import Workload

_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class Fingerprint:
    digest: bytes
    sizes: dict[torch.device, int]
    """The bytes of the workload's tensors on each device."""


def fingerprint(workload: Workload, model: nn.Module) -> Fingerprint:
    """It reads every weight, since a fused optimizer and `.data` write without torch counting it."""
    checksums: dict[int, tuple[torch.UntypedStorage, int]] = {}

    class Describing(WorkloadPickler):
        def persistent_id(self, value: Any) -> str | None:
            if (memory := memory_of(value)) is None:
                return None
            if id(memory) not in checksums:
                checksums[id(memory)] = memory, _checksum(memory)
            return (
                f"{memory.device} {getattr(value, 'dtype', '')} {memory.nbytes()} {checksums[id(memory)][1]}"
            )

    digest = hashlib.blake2s()
    with refusing("The workload cannot be pickled"):
        Describing(SimpleNamespace(write=digest.update)).dump((workload, Surroundings.of(workload, model)))
    return Fingerprint(digest.digest(), bytes_by_device(memory for memory, _ in checksums.values()))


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
