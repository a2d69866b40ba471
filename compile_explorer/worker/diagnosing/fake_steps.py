"""Steps of a model without weights, on fake tensors."""

import linecache
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from compile_explorer.protocol.context import Context
from compile_explorer.runtime.compiling.explain import users_frames
from compile_explorer.runtime.status import GraphBreak
from compile_explorer.torch_private.measuring.fakes import without_inductor
from compile_explorer.torch_private.measuring.trials import with_address_mark_of
from compile_explorer.torch_private.modules import own_tensors
from compile_explorer.worker.stepping.initial_state import InitialState
from compile_explorer.worker.stepping.steps import Steps, all_eager
from compile_explorer.workloads.generation import FixedTokens
from compile_explorer.workloads.inputs import map_tensors


class Faker(Protocol):
    mode: Any

    def like(self, tensor: Tensor, device: torch.device) -> Tensor: ...


class FakeSteps(Steps):
    card: torch.device | None = None
    """In a rehearsal, where the fake tensors are. The subject stays on a device that is really there."""

    def run(self, index: int) -> None:
        """The tokens are fixed, so `generate` needs no value to know when to stop. An optimizer is in no region."""
        self.step(*self.arguments(index), on_token=_FixedTokensWithoutScores(), update=False)
        self.model.zero_grad()
        self.after_batch(index)

    def arguments(self, index: int) -> tuple[Any, Any]:
        given = super().arguments(index)
        return map_tensors(lambda fake: with_address_mark_of(fake, fake), given) if self.card else given

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = self.workload.autocast
        return torch.autocast(self.card.type, dtype) if self.card and dtype else super()._autocast()


class _FixedTokensWithoutScores(FixedTokens):
    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        return super().__call__(tokens, torch.zeros_like(scores))


@contextmanager
def fake_steps(context: Context, fakes: Faker, card: torch.device | None = None) -> Iterator[FakeSteps]:
    """Not yet prepared. On leaving, the model has its own tensors again."""
    subject = context.subject
    with all_eager(subject) as state:
        _swap_in_fakes(state.model, fakes, subject.device, card)
        batches, targets = map_tensors(
            lambda tensor: fakes.like(tensor, card or (subject.device if tensor.is_meta else tensor.device)),
            (subject.batches, subject.targets),
        )
        worker = replace(context.worker, subject=replace(subject, batches=batches, targets=targets))
        with nullcontext() if card else without_inductor(), fakes.mode:
            steps = FakeSteps(replace(context, worker=worker), _NoInitialState(subject.model))
            steps.card = card
            yield steps


def line_of(error: BaseException) -> GraphBreak:
    """The innermost line outside torch that raised it."""
    stack = traceback.extract_tb(error.__traceback__)
    frame = (users_frames(stack) or stack)[-1]
    line = frame.lineno or 0
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
    return GraphBreak(frame.filename, line, cause, linecache.getline(frame.filename, line).strip())


def _swap_in_fakes(model: nn.Module, fakes: Faker, device: torch.device, card: torch.device | None) -> None:
    """Tied weights stay tied. As with `model.to(card)`, a tensor that is a plain attribute stays behind."""
    faked: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def fake(tensor: Tensor, place: torch.device) -> Tensor:
        if (id(tensor), place) not in faked:
            faked[id(tensor), place] = tensor, with_address_mark_of(tensor, fakes.like(tensor, place))
        return faked[id(tensor), place][1]

    for module in model.modules():
        loose = [(name, value) for name, value in vars(module).items() if isinstance(value, Tensor)]
        for name, tensor in own_tensors(module):
            setattr(module, name, fake(tensor, card or device))
        for name, tensor in loose:
            stays_on = torch.device("cpu") if tensor.is_meta else tensor.device
            setattr(module, name, fake(tensor, stays_on if card else device))


class _NoInitialState(InitialState):
    def copy(self, tensors: object) -> None:
        """A fake weight has no values that a step could change."""

    def copy_what_is_written_by(self, step: object) -> None:
        """So no eager step is needed to find out, and the plan gets as far as it can without values."""
