"""Steps of a model without weights, on fake tensors."""

import linecache
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from compile_explorer.protocol.context import Context
from compile_explorer.runtime.compiling.explain import users_frames
from compile_explorer.runtime.status import GraphBreak
from compile_explorer.torch_private.measuring.fakes import Fakes, without_inductor
from compile_explorer.torch_private.modules import own_tensors
from compile_explorer.worker.stepping.initial_state import InitialState
from compile_explorer.worker.stepping.steps import Steps, all_eager
from compile_explorer.workloads.generation import FixedTokens
from compile_explorer.workloads.inputs import map_tensors


class FakeSteps(Steps):
    def run(self, index: int) -> None:
        """The tokens are fixed, so `generate` needs no value to know when to stop. An optimizer is in no region."""
        self.step(*self.arguments(index), on_token=_FixedTokensWithoutScores(), update=False)
        self.model.zero_grad()


class _FixedTokensWithoutScores(FixedTokens):
    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        return super().__call__(tokens, torch.zeros_like(scores))


@contextmanager
def fake_steps(context: Context) -> Iterator[FakeSteps]:
    """Not yet prepared. On leaving, the model is on the meta device again."""
    subject, fakes = context.subject, Fakes()
    with all_eager(subject) as state:
        _swap_in_fakes(state.model, fakes, subject.device)
        batches, targets = map_tensors(
            lambda tensor: fakes.like(tensor, subject.device if tensor.is_meta else tensor.device),
            (subject.batches, subject.targets),
        )
        worker = replace(context.worker, subject=replace(subject, batches=batches, targets=targets))
        with without_inductor(), fakes.mode:
            yield FakeSteps(replace(context, worker=worker), _NoInitialState(subject.model))


def line_of(error: BaseException) -> GraphBreak:
    """The innermost line outside torch that raised it."""
    stack = traceback.extract_tb(error.__traceback__)
    frame = (users_frames(stack) or stack)[-1]
    line = frame.lineno or 0
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
    return GraphBreak(frame.filename, line, cause, linecache.getline(frame.filename, line).strip())


def _swap_in_fakes(model: nn.Module, fakes: Fakes, device: torch.device) -> None:
    """Tied weights stay tied."""
    faked: dict[Tensor, Tensor] = {}
    for module in model.modules():
        loose = [(name, value) for name, value in vars(module).items() if isinstance(value, Tensor)]
        for name, tensor in (*own_tensors(module), *loose):
            if tensor not in faked:
                faked[tensor] = fakes.like(tensor, device)
            setattr(module, name, faked[tensor])


class _NoInitialState(InitialState):
    def copy(self, tensors: object) -> None:
        """A fake weight has no values that a step could change."""

    def copy_what_is_written_by(self, step: object) -> None:
        """So no eager step is needed to find out, and the plan gets as far as it can without values."""
