"""Calling a piece's generated code without the wrappers that AOTAutograd and Dynamo put around it.

They replay writes to inputs, rebuild views and set modes. Where there is none of that, they only cost time.
This can go when AOTAutograd leaves out the wrappers that a graph does not need.
"""

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta

from compile_explorer.torch_private.linking import examples
from compile_explorer.torch_private.required import require_names

Boxed = Callable[[list[Any]], Sequence[Any]]
_WORK = ("num_mutated_inp_runtime_indices", "num_outputs_aliased", "num_intermediate_bases", "tokens")


def check() -> None:
    require_names(["torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile"])
    if not {"input_info", "grad_enabled_mutation"} <= ViewAndMutationMeta.__dataclass_fields__.keys():
        raise LookupError("AOTAutograd describes a graph's effects in another way")


def compile_for_direct_calls(
    compile_piece: Callable[[], Any], inputs: Sequence[Any]
) -> tuple[Any, Boxed | None]:
    """What the backend gives, and the code inside it, if calling that comes to the same."""
    found: list[tuple[Any, Any, Any]] = []
    usual = RuntimeWrapper.post_compile

    def post_compile(wrapper: Any, code: Any, *args: Any, runtime_metadata: Any) -> Any:
        found.append((wrapper, code, runtime_metadata))
        return usual(wrapper, code, *args, runtime_metadata=runtime_metadata)

    with patch.object(RuntimeWrapper, "post_compile", post_compile):
        compiled = compile_piece()
    if len(found) != 1 or torch.is_grad_enabled():
        return compiled, None
    ((wrapper, code, metadata),) = found
    # For inputs that share a storage, and for constants, further wrappers change the arguments.
    sharing = examples.sharing(inputs)
    takes_inputs = len(metadata.input_info) == len(inputs) and len(set(sharing)) == len(sharing)
    has_work = (
        any(getattr(metadata, name, True) for name in _WORK) or metadata.grad_enabled_mutation is not None
    )
    if not takes_inputs or has_work or wrapper.trace_joint or wrapper.disable_amp:
        return compiled, None
    if not getattr(code, "_boxed_call", False):
        return compiled, None
    return compiled, _direct(code, [at for at, given in enumerate(metadata.input_info) if given.mutates_data])


def _direct(code: Any, written: list[int]) -> Boxed:
    call, is_inductors = code, type(code).__name__ == "CompiledFxGraph"

    def piece(given: list[Any]) -> Any:
        nonlocal call
        if written:
            torch.autograd.graph.increment_version([given[at] for at in written])
        outputs = call(given)
        # Inductor's own wrapper has work to do only once: it stores what autotuning has found.
        if call is code and is_inductors:
            call = code.current_callable
        return outputs

    return piece
