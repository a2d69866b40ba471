"""The jobs: the mutants of one workload, and Inductor on it. Both ask what `ce.measure` asks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import compile_explorer as ce
from benchmarks.mutations.faults import FAULTS, Fault, Mutant
from benchmarks.mutations.subjects import loss
from compile_explorer.protocol.context import Context
from compile_explorer.worker.stepping.agreement import (
    Agreement,
    compare_with_eager,
    compare_with_eagers_draws,
)
from compile_explorer.worker.stepping.comparing import ELEMENT_MARGIN, RTOL
from compile_explorer.worker.stepping.observing import Observer
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.worker.stepping.steps import prepared_steps

SIZES = (3, 10, 100)


@dataclass(frozen=True)
class InductorJob:
    """Under eager's random numbers at once, which spares a step with dropout the compile that is only timed."""

    rtol: float | None
    plans = (ce.Plan.regional(backend="inductor").compile("head", backend="inductor"),)

    def run(self, context: Context) -> Agreement:
        with prepared_steps(context) as steps:
            paths = {"head", *ce.select(steps.model, "@repeated")}
            return compare_with_eagers_draws(steps, self.plans[0], paths, self.rtol)


@dataclass(frozen=True)
class MutantsJob:
    """Gives `matches_eager` for each fault and size. A fault that has no size has the size 0."""

    rtol: float | None
    plans = ()

    def run(self, context: Context) -> dict[tuple[str, int], bool | None]:
        found, mutant = {}, Mutant()
        block = ce.select(context.subject.model, "@repeated")[0]
        plan = (
            ce.Plan()
            .compile(block, backend=mutant.backend("block"))
            .compile("head", backend=mutant.backend("head"))
        )
        with prepared_steps(context) as steps:
            steps.state.rewind()
            sizer = _Sizer(
                steps.model, steps.batches[0], plan, mutant, RTOL if self.rtol is None else self.rtol
            )
            with Pairing(steps, report=False) as pairing, _eager_runs_kept():
                pairing.use(plan)
                if not (control := compare_with_eager(pairing, self.rtol, True)).matches:
                    raise ce.ExplorerError(f"With no fault planted, the plan does not match. {control.note}")
                for name, fault in FAULTS.items():
                    for size in (SIZES if fault.shows_in else (0,)) * (fault.kind == steps.workload.kind):
                        mutant.fault, mutant.strength = fault, size and sizer.strength(fault, size)
                        found[name, size] = compare_with_eager(pairing, self.rtol, True).matches
        return found


class _Sizer:
    """Measures eager's own error, and a fault's effect, on a float64 copy. It shares no code with the comparison."""

    def __init__(self, model: nn.Module, inputs: Tensor, plan: ce.Plan, mutant: Mutant, rtol: float) -> None:
        self._mutant, self._rtol = mutant, rtol
        self._wide: Any = copy.deepcopy(model).double()
        self._inputs = inputs.double() if inputs.is_floating_point() else inputs
        if hasattr(self._wide.body.config, "num_local_experts"):  # The grouped product has no float64.
            self._wide.body.set_experts_implementation("batched_mm")
        self._eager, self._exact = _step(copy.deepcopy(model), inputs), _step(self._wide, self._inputs)
        ce.apply(self._wide, plan)

    def strength(self, fault: Fault, size: float) -> float:
        """With which its effect is `size` times eager's own error, in the tensor where that ratio is the highest."""
        mutant, strength = self._mutant, 1e-4
        for _ in range(3):
            mutant.fault, mutant.strength = fault, strength
            faulty = _step(self._wide, self._inputs)
            by_element = fault.shows_in == "one logit"
            names = (n for n in self._exact if n.startswith("logits" if by_element else str(fault.shows_in)))
            strength *= size / max(self._ratio(faulty, name, by_element) for name in names)
        return strength

    def _ratio(self, faulty: dict[str, Tensor], name: str, by_element: bool) -> float:
        exact, order = self._exact[name], torch.inf if by_element else 2
        effect, own, whole = (
            float(torch.linalg.vector_norm(t, order))
            for t in (faulty[name] - exact, self._eager[name] - exact, exact)
        )
        return effect / max(own, self._rtol * whole * (ELEMENT_MARGIN if by_element else 1), 1e-30)


def _step(model: Any, inputs: Tensor) -> dict[str, Tensor]:
    """On the CPU, dropout's masks are the same in every dtype."""
    torch.manual_seed(0)
    model.zero_grad()
    model.head.mean.zero_()
    with torch.set_grad_enabled(model.training):
        logits = model(inputs)
    if model.training:
        loss(logits).backward()
    seen = {"logits": logits[..., ~model.head.banned], "buffer": model.head.mean}
    seen |= {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: tensor.detach().to(torch.float64, copy=True) for name, tensor in seen.items()}


@contextmanager
def _eager_runs_kept() -> Iterator[None]:
    """The wider run and those that are rounded differently are the same for every mutant, and most of the cost."""
    observe, kept = Observer.observe, {}

    def remembering(observer: Observer, seed: int, precision: Any = None) -> Any:
        key = seed, type(precision), getattr(precision, "seed", None)
        if precision is None or key not in kept:
            kept[key] = observe(observer, seed, precision)
        return kept[key]

    with patch.object(Observer, "observe", remembering):
        yield
