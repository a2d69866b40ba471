"""One call of one module, compiled and eager on the same inputs: is the difference rounding, or a fault?"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from compile_explorer.errors import ExplorerError
from compile_explorer.protocol.failures import ran_out_of_memory, summary
from compile_explorer.results.diagnoses.blame import Fault, error_in_words
from compile_explorer.torch_private.measuring.trials import eager_random_numbers
from compile_explorer.worker.diagnosing.recording import Recorded
from compile_explorer.worker.diagnosing.replaying import replay, replay_in_float64, with_arguments_changed
from compile_explorer.worker.stepping import agreement
from compile_explorer.worker.stepping.agreement import ROUNDING_MARGIN, Seen
from compile_explorer.worker.stepping.distances import size
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.worker.stepping.steps import GRADIENT
from compile_explorer.workloads.inputs import describe_inputs
from compile_explorer.workloads.randomness import generator_states, seed_step

WITHOUT_DROPOUT = "Modules that draw random numbers were compared in eval mode, with graphs built for that."
_JITTERS = 6


class Incomparable(Exception):
    """Eager itself gives nothing to compare with."""


@dataclass(frozen=True)
class Judgement:
    error: float
    fault: Fault | None = None


class Judge:
    def __init__(self, pairing: Pairing, rtol: float | None) -> None:
        self._pairing, self._steps, self._rtol = pairing, pairing.steps, rtol
        self._device = pairing.steps.subject.device
        self._is_random: dict[nn.Module, bool] = {}

    def judge(self, module: nn.Module, recorded: Recorded) -> Judgement:
        with self._without_dropout(module, recorded):
            expected = self._eager(module, recorded)
            try:
                with self._steps.around_step():
                    actual = replay(module, recorded, self._device)
            except Exception as error:
                if isinstance(error, ExplorerError) or ran_out_of_memory(error):
                    raise
                detail = f"it raises {summary(error)}, which eager does not"
                return Judgement(math.inf, _fault(recorded, "the call", math.inf, detail))
            return self._compare(module, recorded, expected, actual)

    def _compare(self, module: nn.Module, recorded: Recorded, expected: Seen, actual: Seen) -> Judgement:
        # Most of a KV cache is other layers', and as it was.
        differing = [name for name in expected | actual if not _is_same(expected.get(name), actual.get(name))]
        expected, actual = ({n: seen[n] for n in differing if n in seen} for seen in (expected, actual))
        errors = {name: _relative(name, expected, actual) for name in differing}
        for name, ours in actual.items():
            if name in expected and ours.dtype != expected[name].dtype:
                detail = f"its dtype is {ours.dtype}, and eager's is {expected[name].dtype}"
                return Judgement(math.inf, _fault(recorded, name, math.inf, detail))
        suspects, exact = agreement.outside(self._steps, expected, actual, self._rtol), None
        wrong = suspects
        if suspects:
            again = self._eager(module, recorded)
            if any(not n.startswith(GRADIENT) for n in self._outside(expected, again)):
                raise Incomparable("Two eager calls with the same inputs and seed differ too.")
            with self._pairing.eager():
                exact = replay_in_float64(module, recorded, self._device)
            wrong = [name for name in suspects if not (exact and _is_as_exact(name, exact, expected, actual))]
            wrong = self._beyond_jitter(module, recorded, wrong, expected, actual)
        # A gradient that is zero but for rounding, as a key's bias has, differs by all of its size.
        noise = {name for name in suspects if name not in wrong and name.startswith(GRADIENT)}
        largest = max((error for name, error in errors.items() if name not in noise), default=0.0)
        if not wrong:
            return Judgement(largest)
        first = min(wrong, key=lambda name: name.startswith(GRADIENT))
        return Judgement(
            largest, _fault(recorded, first, errors[first], _detail(first, expected, actual, exact))
        )

    def _outside(self, expected: Seen, other: Seen) -> list[str]:
        return agreement.outside(
            self._steps, expected, {n: other[n] for n in expected if n in other}, self._rtol
        )

    def _beyond_jitter(
        self, module: nn.Module, recorded: Recorded, suspects: list[str], expected: Seen, actual: Seen
    ) -> list[str]:
        """Eager may have been lucky: near a ReLU's zero or a router's tie, the last digit decides much."""
        for seed in range(_JITTERS):
            if suspects:
                generator = torch.Generator(self._device).manual_seed(seed)
                moved = with_arguments_changed(recorded, partial(_jittered, generator))
                with agreement.rounded_differently(module, self._device, seed):
                    jittered = self._eager(module, moved)
                suspects = [
                    name
                    for name in suspects
                    if not agreement.error(name, expected, actual)
                    <= ROUNDING_MARGIN * agreement.error(name, expected, jittered)
                    < math.inf
                ]
        return suspects

    def _eager(self, module: nn.Module, recorded: Recorded, seed: int = 0) -> Seen:
        try:
            with self._pairing.eager():
                return replay(module, recorded, self._device, seed)
        except Exception as error:
            if isinstance(error, ExplorerError) or ran_out_of_memory(error):
                raise
            raise Incomparable(f"It cannot be called outside its model: {summary(error)}") from error

    def _depends_on_seed(self, module: nn.Module, recorded: Recorded) -> bool:
        """A kernel whose rounding varies from run to run, as with atomic adds, draws no number."""
        seed_step(0, self._device)
        undrawn = generator_states(self._device)
        one = self._eager(module, recorded, 0)
        if generator_states(self._device) == undrawn:
            return False
        again, other = (self._eager(module, recorded, seed) for seed in (0, 1))
        outputs = {name: tensor for name, tensor in one.items() if not name.startswith(GRADIENT)}
        if all(_is_same(tensor, again.get(name)) for name, tensor in outputs.items()):
            return not all(_is_same(tensor, other.get(name)) for name, tensor in outputs.items())
        return bool(self._outside(outputs, other))

    @contextmanager
    def _without_dropout(self, module: nn.Module, recorded: Recorded) -> Iterator[None]:
        """Inductor draws other random numbers than eager."""
        if module not in self._is_random:
            self._is_random[module] = self._depends_on_seed(module, recorded)
        with ExitStack() as stack:
            if self._is_random[module]:
                self._steps.context.notice(WITHOUT_DROPOUT)
                stack.enter_context(agreement.dropout_off(module))
                stack.enter_context(eager_random_numbers())
            yield


def _is_same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.shape != b.shape or a.dtype != b.dtype or a.layout is not torch.strided:
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _relative(name: str, expected: Seen, actual: Seen) -> float:
    apart, whole = (
        agreement.error(name, expected, actual),
        size(expected[name]).norm if name in expected else 0,
    )
    return apart / whole if whole else math.inf if apart else 0.0


def _is_as_exact(name: str, exact: Seen, expected: Seen, actual: Seen) -> bool:
    ours = agreement.error(name, exact, actual)
    return math.isfinite(ours) and ours <= ROUNDING_MARGIN * agreement.error(name, exact, expected) < math.inf


def _jittered(generator: torch.Generator, tensor: Tensor) -> Tensor:
    """Toward zero, so that a mask's lowest number stays finite."""
    noise = torch.rand(tensor.shape, generator=generator, device=generator.device).to(tensor.device)
    return (tensor * (1 - noise * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)


def _detail(name: str, expected: Seen, actual: Seen, exact: Seen | None) -> str:
    ours, eagers = actual.get(name), expected.get(name)
    if ours is None or eagers is None:
        return "it is missing" if ours is None else "eager has none"
    if ours.shape != eagers.shape:
        return f"its shape is {list(ours.shape)}, and eager's is {list(eagers.shape)}"
    if math.isinf(agreement.error(name, expected, actual)):
        return "it has a NaN or an infinity where eager has not, or the other way round"
    off = f"it is off by {error_in_words(_relative(name, expected, actual))} of its size"
    if exact is None:
        return f"{off}, far more than moving last digits does. A float64 run was not possible"
    return f"{off}, and eager is within {error_in_words(_relative(name, exact, expected))} of float64"


def _fault(recorded: Recorded, tensor: str, error: float, detail: str) -> Fault:
    return Fault(
        where="backward" if tensor.startswith(GRADIENT) else "forward",
        tensor=tensor,
        error=error,
        call=recorded.number,
        inputs=describe_inputs(next(iter((*recorded.call.args, *recorded.call.kwargs.values())), None)),
        detail=detail,
    )
