"""Compiling one frame with our optimisations. One that fails is left out, with a note in the status."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from compile_explorer.runtime.calls import AppliedRegion
from compile_explorer.runtime.compiling.versions import Bind
from compile_explorer.torch_private import support
from compile_explorer.torch_private.dynamo import exact_guards, frames, module_keys
from compile_explorer.torch_private.dynamo.compiled_code import CompiledCode


@dataclass(frozen=True)
class Outcome:
    code: CompiledCode | None
    """None where Dynamo skips the frame."""
    bind: Bind | None
    """Set if the code was traced for any layer of a KV cache: the guard that binds this layer's entries."""
    notes: tuple[str, ...]


def compile_frame(
    frame: frames.Frame,
    region: AppliedRegion,
    *,
    is_entry: bool,
    is_repeated: bool,
    before_each_try: Callable[[], None],
) -> Outcome:
    notes: dict[str, None] = {}
    if is_repeated and (problem := module_keys.why_unshared()):
        notes[f"Alike layers build a graph each, on torch {torch.__version__} ({problem})."] = None
    module = region.identity()
    parts = module.modules() if isinstance(module, nn.Module) else ()
    checkpointed = any(getattr(part, "gradient_checkpointing", False) is True for part in parts)

    def attempt() -> CompiledCode | None:
        before_each_try()
        with _kernel_batching(region, notes.setdefault), exact_guards.installed():
            return frame.compile(is_entry=is_entry, split_for_ddp=region.is_root, checkpointed=checkpointed)

    may_have_cache = is_repeated and "transformers.cache_utils" in sys.modules
    if may_have_cache and (view := _loaded("cache_view", region, notes.setdefault)):
        try:
            code, bind = view.trace(frame, attempt, notes.setdefault)
            return Outcome(code, bind, tuple(notes))
        except view.ViewFailed as failure:
            notes[support.stepped_aside("cache_view", failure.__cause__)] = None
    return Outcome(attempt(), None, tuple(notes))


def _kernel_batching(region: AppliedRegion, note: Callable[[str], Any]) -> AbstractContextManager[None]:
    # Importing Inductor's builder takes a second, and these backends generate no kernels.
    if region.settings.backend in ("eager", "aot_eager", "onnxruntime"):
        return nullcontext()
    if not (batches := _loaded("kernel_batching", region, note)):
        return nullcontext()
    return batches.batched_cpp_kernels(lambda error: note(support.stepped_aside("kernel_batching", error)))  # type: ignore[no-any-return]


def _loaded(name: str, region: AppliedRegion, note: Callable[[str], Any]) -> Any:
    if why := region.context.why_off(name):
        note(support.stepped_aside(name, why))
        return None
    return support.load(name)
