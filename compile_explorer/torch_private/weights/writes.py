"""Noticing a write to a weight, whichever way it comes.

A tensor's `_version` misses writes through `.data`, NumPy and fused optimizers. But each of them first asks the
storage for a writable pointer, and that ends copy-on-write. So a watched storage is made copy-on-write, with no second
owner: ending that copies nothing, and moves nothing. This can go when a storage counts its own writes.
"""

import ctypes
import sys
import weakref
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from compile_explorer.torch_private.required import require_names

is_untouched = torch._C._is_cow_tensor  # type: ignore[attr-defined]
storage_id = torch._C._storage_address  # type: ignore[attr-defined]

_SMALL_BYTES = 2**15
_OWN_REFERENCES = 2
"""To a storage that one tensor holds: that tensor's, and that of the storage's Python object."""


class Dependent(Protocol):
    def drop(self) -> None: ...


class _Watch:
    def __init__(self) -> None:
        self.dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
        self.content = b""
        """Of a small storage. Batch norm asks for a writable pointer to statistics that it only reads."""
        self.is_only_compared = False
        """It is small, and cannot be copy-on-write."""

    def drop_dependents(self) -> None:
        for dependent in list(self.dependents):
            dependent.drop()
        self.dependents.clear()


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch] = weakref.WeakKeyDictionary()


def check() -> None:
    require_names(["torch._C:_data_address", "torch._C:_construct_storage_from_data_pointer"])
    with torch.inference_mode(False), torch.utils._python_dispatch._disable_current_modes():
        weight = torch.zeros(_SMALL_BYTES, device="cpu")
        is_watched = not watch(weight) and is_untouched(weight)
        weight.data.add_(1)
    if not is_watched or is_untouched(weight):
        raise LookupError("a write no longer ends copy-on-write")


def watch(weight: Tensor) -> str:
    """Drops what depends on it if it may have been written, and watches it from now on. Gives why it cannot."""
    storage = weight.untyped_storage()
    known, is_small = _watches.get(storage), storage.nbytes() <= _SMALL_BYTES
    if known and is_untouched(weight):
        return ""
    is_same = known is not None and known.content == _content(weight) and is_small
    if known and not is_same:
        known.drop_dependents()
    if not (known and is_same and known.is_only_compared):
        if (why := _make_copy_on_write(weight, storage)) and not is_small:
            return why
        storage = weight.untyped_storage()
        if (known := _watches.get(storage)) is None:
            known = _watches[storage] = _Watch()
            weakref.finalize(storage, known.drop_dependents).atexit = False
        known.content, known.is_only_compared = _content(weight), bool(why)
    return ""


def depend_on(weight: Tensor, dependent: Dependent) -> None:
    """It is dropped when `watch` finds a write to this watched weight, or when that weight's memory is freed."""
    _watches[weight.untyped_storage()].dependents.add(dependent)


def stop_watching_unneeded() -> None:
    for storage, known in list(_watches.items()):
        if not known.dependents:
            storage.data_ptr()


def for_reading(weight: Tensor) -> Tensor:
    """Its memory as another tensor, for code that asks for a writable pointer only to read. It owns nothing."""
    if not is_untouched(weight):
        return weight.detach()
    memory = torch._C._construct_storage_from_data_pointer(
        torch._C._data_address(weight),  # type: ignore[attr-defined]
        weight.device,
        weight.untyped_storage().nbytes(),
    )
    return weight.new_empty(0).set_(memory, weight.storage_offset(), weight.shape, weight.stride())


def _content(weight: Tensor) -> bytes:
    size = weight.untyped_storage().nbytes()
    return ctypes.string_at(torch._C._data_address(weight), size) if size <= _SMALL_BYTES else b""  # type: ignore[attr-defined]


def _make_copy_on_write(weight: Tensor, storage: Any) -> str:
    if storage.is_shared():
        return "a weight is in shared memory, where another process may write to it"
    is_loaders_view = weight._base is not None and _is_from_pretrained(weight)  # As its buffers are.
    is_shared = torch._C._storage_Use_Count(storage._cdata) > _OWN_REFERENCES + is_loaders_view
    # NumPy keeps the pointer that it was given, and torch marks such a storage as not resizable.
    if is_shared and not storage.resizable():
        return "a NumPy array or another tensor, such as one of a state_dict(), shares a weight's memory"
    try:
        torch._lazy_clone(weight.detach())
    except RuntimeError:  # Torch's allocator does not own that memory.
        if not _is_mapped_from_file(weight):
            return "a weight's memory belongs to another library, as after torch.from_numpy"
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.data.new_empty_strided(weight.shape, weight.stride()).copy_(weight.data)
        torch._lazy_clone(weight.detach())
    return ""


def _is_from_pretrained(weight: Tensor) -> bool:
    return getattr(weight, "_is_hf_initialized", False)


def _is_mapped_from_file(weight: Tensor) -> bool:
    """As safetensors and `torch.load(mmap=True)` leave it. Nothing else writes there, so it may be moved."""
    if _is_from_pretrained(weight) or sys.platform != "linux":
        return _is_from_pretrained(weight)
    address = weight.data_ptr()
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False
