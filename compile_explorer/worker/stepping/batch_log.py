"""Which batch made the regions compile."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from statistics import median
from typing import Any

from torch import nn

from compile_explorer.results.batches import Batch, Shapes
from compile_explorer.structure.arguments import by_name, signature_of, tensors_in
from compile_explorer.torch_private.patching import replaced
from compile_explorer.worker.stepping.intercept import intercepting
from compile_explorer.worker.stepping.pairing import Pair, Pairing
from compile_explorer.worker.stepping.steps import Steps
from compile_explorer.workloads.inputs import Call, as_call, innermost


class BatchLog:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._statuses = pairing.statuses()
        self._compilations = pairing.compilations()
        self._seen: set[int] = set()
        self._compile_s: dict[int, float] = defaultdict(float)
        self._causes: dict[int, dict[str, str]] = defaultdict(dict)
        self._ran_eager: set[int] = set()
        self.warm_up_batches: list[int] = []
        """Those in whose steps a region built a graph or first ran one, in the order of those steps."""

    def recording(self) -> AbstractContextManager[None]:
        return replaced(self._pairing.steps, "after_batch", self._after)

    def batches(self, steady: Sequence[Pair]) -> tuple[Batch, ...]:
        steps = self._pairing.steps
        return tuple(
            Batch(
                shapes=_shapes(steps, batch) or self._shapes_inside(index),
                step_ms=median(pair.planned.each_ms[index] for pair in steady),
                eager_step_ms=median(pair.eager.each_ms[index] for pair in steady),
                compile_s=self._compile_s[index],
                recompiled=bool(self._causes[index]),
                recompiles=tuple(f"{path}: {cause}" for cause, path in self._causes[index].items()),
                ran_eager=index in self._ran_eager,
            )
            for index, batch in enumerate(steps.subject.batches)
        )

    def _shapes_inside(self, index: int) -> Shapes:
        """For a batch of text, say: what the model, or each component of a pipeline, gets in its first call."""
        steps = self._pairing.steps
        modules = {node.path: node.module for node in steps.tree.components if node.has_forward}
        found: dict[str, Shapes] = {}

        def record(path: str, call: Call) -> None:
            if path not in found:
                named = by_name(signature_of(modules[path].forward), call.args, call.kwargs)
                found[path] = _shapes_of(named, path if steps.tree.is_pipeline else "")

        with self._pairing.eager(), intercepting(modules, record):
            steps.run(index)
        return {name: shape for shapes in found.values() for name, shape in shapes.items()}

    def _after(self, index: int) -> None:
        """Between timed steps it reads nothing, unless something has compiled."""
        is_first = index not in self._seen
        if not is_first and self._pairing.compilations() == self._compilations:
            return
        self._seen.add(index)
        before, self._statuses = self._statuses, self._pairing.statuses()
        if [status.graphs for status in before] != [status.graphs for status in self._statuses]:
            self.warm_up_batches.append(index)
        self._compilations = self._pairing.compilations()
        for old, new in zip(before, self._statuses, strict=True):
            self._compile_s[index] += max(0.0, new.compile_s - old.compile_s)
            for recompile in Counter(new.recompiles) - Counter(old.recompiles):
                self._causes[index].setdefault(recompile.cause, new.path or "@root")
            if is_first and new.eager_calls > old.eager_calls and new.cause == "recompile_limit":
                self._ran_eager.add(index)


def _shapes(steps: Steps, batch: Any) -> Shapes:
    if steps.workload.step and not isinstance(batch, Call):
        named = batch if hasattr(batch, "keys") else {"inputs": batch}
    else:
        call, model = as_call(batch), innermost(steps.model)
        callee = model.forward if isinstance(model, nn.Module) else model
        named = by_name(signature_of(callee), call.args, call.kwargs)
    return _shapes_of(named)


def _shapes_of(named: Any, prefix: str = "") -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors_in(named, prefix) if not tensor.is_nested}
