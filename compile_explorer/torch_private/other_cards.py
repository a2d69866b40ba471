"""What a file that was saved on one card gives another of its kind: Triton's built kernels, and their tuning.

Inductor writes a card's index into its code and its key, so the file's code is never run on another card. Inductor
generates that card's own, and Triton finds each binary by its own key, which has the architecture and no index.
This can go when Inductor's entries serve any card: its `compile_on_one_rank` also shares only the kernels.
"""

import io
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import get_hash, get_path, write_atomic
from torch._inductor.runtime.autotune_cache import AutotuneCache
from torch._inductor.triton_bundler import TritonBundle, TritonBundler

from compile_explorer.torch_private.required import require_names

_INDEX = re.compile(r"(DeviceProperties\(type='\w+', index=)\d+")


def check() -> None:
    require_names(["torch._inductor.async_compile:AsyncCompile.triton", "torch.storage:_load_from_bytes"])
    TritonBundler.read_and_emit(TritonBundle([], []))
    _tuning_file("")


def binaries(entries: Iterable[Any]) -> dict[str, Any]:
    """Those in Inductor's cache entries, by Triton's key. A kernel has one for each candidate of its tuning."""
    bundles = (_OnTheHost(io.BytesIO(entry.content)).load()._triton_bundle for entry in entries)
    return {each.kernel_hash: each for bundle in bundles if bundle for each in bundle.kernel_artifacts}


@contextmanager
def supplying(built: Mapping[str, Any], saved_on: Iterable[int], index: int) -> Iterator[None]:
    """Around Inductor's call for the card `index`."""
    build, others = AsyncCompile.triton, list(saved_on)

    def build_as_tuned(self: Any, kernel_name: str, source_code: str, *args: Any, **kwargs: Any) -> Any:
        # A tuning is filed under its kernel's source, which names the card.
        here = _tuning_file(source_code)
        for other in others:
            there = _tuning_file(_INDEX.sub(rf"\g<1>{other}", source_code))
            if there.exists() and not here.exists():
                write_atomic(str(here), there.read_bytes(), make_dirs=True)
        return build(self, kernel_name, source_code, *args, **kwargs)

    # The bundle's launchers are left out, since each is bound to its card.
    TritonBundler.read_and_emit(TritonBundle([replace(each, device=index) for each in built.values()], []))
    with patch.object(AsyncCompile, "triton", build_as_tuned):
        yield


class _OnTheHost(pickle.Unpickler):
    """An entry's constants would be put on the card that saved them, which is another process's."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda content: torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
        return super().find_class(module, name)


def _tuning_file(source: str) -> Path:
    *_, path = get_path(get_hash(source.strip()), "py")
    cache: Any = AutotuneCache.create({"autotune_remote_cache": False}, path, "")
    return Path(cache.local_cache[1])
