"""One step of a loop, and what compiled in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["train", "eval", "generate"]
Shapes = Mapping[str, tuple[int, ...]]
CardWait = Literal["", "before_call", "in_call"]


@dataclass(frozen=True)
class Compile:
    step: int
    path: str
    cause: str
    seconds: float


@dataclass(slots=True)
class Step:
    index: int
    kind: Kind
    plan: int
    """The number of the plan that it ran under, from 1."""
    shapes: Shapes = field(default_factory=dict)
    """Of the tensors that the model was called with, by argument."""
    ms: float = 0.0
    """From its call of the model to the next one, compiling included. It is `device_ms` once that is known."""
    call_ms: float = 0.0
    """The part of that inside the model."""
    compiles: tuple[Compile, ...] = ()
    paused: bool = False
    """The program did something else before its next call, such as saving or waiting."""
    host_ms: float = 0.0
    """How long the program took to go through it, which on a GPU may only be to queue its work."""
    device_ms: float | None = None
    """From when a CUDA device began it to when that finished it. None until then, and on other devices."""
    is_on_card: bool = False
    card_waited: CardWait = ""
    """Where the card was seen to have run out of work."""

    @property
    def compile_s(self) -> float:
        return sum((each.seconds for each in self.compiles), 0.0)

    @property
    def is_ordinary(self) -> bool:
        """Whether its time counts in medians and plots."""
        return not (self.paused or self.compiles or (self.is_on_card and self.device_ms is None))
