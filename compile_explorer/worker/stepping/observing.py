"""Collecting all that one step computes and writes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from compile_explorer.structure.pipelines import Pipeline
from compile_explorer.torch_private import modes
from compile_explorer.torch_private.measuring.precision import InWiderType, Precision
from compile_explorer.torch_private.trees import leaves, owns_its_memory
from compile_explorer.worker.stepping.comparing import GRADIENT, OUTPUT, Seen
from compile_explorer.worker.stepping.intercept import intercepting
from compile_explorer.worker.stepping.steps import Steps
from compile_explorer.workloads.generation import FixedTokens
from compile_explorer.workloads.inputs import Call, map_tensors, tensors_in
from compile_explorer.workloads.pipeline_calls import arrays_in
from compile_explorer.workloads.randomness import seed_step


class Observer:
    """For one batch. Its first step has to be eager, since it finds out which modules the step itself calls."""

    def __init__(self, steps: Steps, index: int) -> None:
        self._steps, self._index = steps, index
        self._is_custom = bool(steps.workload.step or isinstance(steps.model, Pipeline))
        self._watched: dict[str, nn.Module] | None = None
        if not self._is_custom:
            self._watched = {"": steps.model} if steps.workload.kind == "train" else {}
        self.has_seen_the_model = not self._is_custom

    def observe(self, seed: int, precision: Precision | None = None) -> Seen:
        """One step from the first weights, without the optimizer's update. No later step can change the result."""
        steps, forced, modules = self._steps, FixedTokens(), self._watched
        steps.context.check_cancelled()
        steps.state.rewind()
        if modules is None:
            modules = {path: node.module for path, node in steps.tree.nodes.items() if node.has_forward}
        calls, (batch, target) = _Calls(copies=self._is_custom), steps.arguments(self._index)
        if isinstance(precision, InWiderType):
            batch, target = map_tensors(precision.widened, (batch, target))
        inputs = dict(named_arguments(batch, "input"))
        with steps.state.widened(precision), steps.state.writes() as written:
            seed_step(seed, steps.subject.device)
            with (
                self._gradients_kept() as gradients,
                intercepting(modules, calls.around, calls.keep),
                precision.on() if precision else nullcontext(),
            ):
                output = steps.step(batch, target, on_token=forced, update=False)
            seen = dict(tensors_in(forced.scores, f"{OUTPUT} scores")) or named_outputs(output)
            if self._watched is None:
                self._watched = {path: modules[path] for path in calls.outermost(seen)}
                self.has_seen_the_model = calls.has_tensors
            if self.has_seen_the_model and self._is_custom:
                # Its own numbers follow from the model's outputs, or else from a clock or a counter.
                seen = named_outputs(output, with_numbers=False)
            seen |= calls.outputs(self._watched)
            seen |= dict(named_arguments(batch, "input"))
            sources = (*steps.model.named_parameters(), *inputs.items())
            seen |= {GRADIENT + name: t.grad for name, t in sources if t.is_leaf and t.grad is not None}
            seen = {name: tensor.detach() for name, tensor in (seen | gradients).items()}
            del output, forced, gradients, calls, batch, target, inputs, sources
            steps.model.zero_grad()
        return without_nesting(
            {name: t if owns_its_memory(t) else t.clone() for name, t in seen.items()} | written
        )

    @contextmanager
    def _gradients_kept(self) -> Iterator[Seen]:
        """A custom step may clip its gradients or drop them, so they are copied as they arrive.

        Its optimizer finds none, and so updates nothing: no plan compiles it, its state differs from run to run,
        and Adam makes a whole step out of a gradient that is only rounding.
        """
        kept: Seen = {}
        names = {p: name for name, p in self._steps.model.named_parameters() if p.requires_grad and p.is_leaf}
        hidden: dict[Tensor, Tensor] = {}

        def keep(parameter: Any) -> None:
            if parameter.grad is not None:  # An optimizer that runs in the backward has used it up.
                kept[GRADIENT + names[parameter]] = parameter.grad.detach().clone()

        def hide(optimizer: Any, *_: Any) -> None:
            for parameter in (p for group in optimizer.param_groups for p in group["params"] if p in names):
                if parameter.grad is not None:
                    if GRADIENT + names[parameter] not in kept:
                        keep(parameter)
                    hidden[parameter], parameter.grad = parameter.grad, None

        def show(*_: Any) -> None:
            for parameter in list(hidden):
                parameter.grad = hidden.pop(parameter)

        with ExitStack() as hooks:
            if self._steps.workload.step:
                for parameter in names:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(keep))
                hooks.enter_context(register_optimizer_step_pre_hook(hide))
                hooks.enter_context(register_optimizer_step_post_hook(show))
            yield kept


class _Calls:
    """The outputs of the modules that a step calls itself."""

    def __init__(self, copies: bool) -> None:
        """`copies` is for a step that goes on to other calls, which may overwrite an output."""
        self._makes_copies, self._depth, self._counts = copies, 0, Counter[str]()
        self._copies: dict[str, Seen] = {}
        self._last: dict[str, Any] = {}
        self._inner: set[str] = set()

    @property
    def has_tensors(self) -> bool:
        return any(any(tensors_in(output)) for output in self._last.values())

    @contextmanager
    def around(self, path: str, call: Call) -> Iterator[None]:
        if self._depth:
            self._inner.add(path)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def keep(self, path: str, output: Any) -> None:
        # A checkpoint calls its modules again from the backward.
        if self._depth or modes.is_in_backward():
            return
        self._counts[path] += 1
        self._last[path] = output
        copies = self._copies.setdefault(path, {})
        if self._makes_copies:
            # A KV cache is read once, at the end: a copy for each token would add up.
            plain = {id(leaf) for leaf in leaves(output) if isinstance(leaf, Tensor)}
            for name, tensor in tensors_in(output, self._name(path)):
                if not plain or id(tensor) in plain:
                    copies[name] = tensor.detach().clone()

    def outermost(self, returned: Seen) -> list[str]:
        """But for those that may lie within a compiled region, and those whose output the step returns."""
        ids = set(map(id, returned.values()))
        return [
            path
            for path, output in self._last.items()
            if path not in self._inner
            and (self._counts[path] > 1 or any(id(tensor) not in ids for _, tensor in tensors_in(output)))
        ]

    def outputs(self, paths: Mapping[str, nn.Module]) -> Seen:
        found: Seen = {}
        for path in filter(self._last.__contains__, paths):
            found |= named_outputs(self._last[path], self._name(path)) | self._copies[path]
        return found

    def _name(self, path: str) -> str:
        call = f" in call {self._counts[path] - 1}" * (self._counts[path] > 1)
        return f"{OUTPUT} (of {path or 'the model'}{call})"


def named_outputs(output: Any, name: str = OUTPUT, with_numbers: bool = True) -> Seen:
    seen = dict(tensors_in(output, name)) | dict(arrays_in(output, name))
    if with_numbers and (numbers := [leaf for leaf in leaves(output) if isinstance(leaf, int | float)]):
        seen[f"{name}'s numbers"] = torch.tensor(numbers, dtype=torch.float64)
    return seen


def named_arguments(batch: Any, title: str) -> Iterator[tuple[str, Tensor]]:
    named = [*enumerate(batch.args), *batch.kwargs.items()] if isinstance(batch, Call) else None
    if named is None:
        named = list(batch.items()) if isinstance(batch, Mapping) else [("", batch)]
    for name, value in named:
        yield from tensors_in(value, f"{title} {name}".strip())


def without_nesting(seen: Seen) -> Seen:
    """A nested tensor has no shape, so each of its rows counts as a tensor."""
    nested = {name: tensor.unbind() for name, tensor in seen.items() if tensor.is_nested}
    rows = {f"{name}[{number}]": row for name, held in nested.items() for number, row in enumerate(held)}
    return {name: t for name, t in seen.items() if name not in nested and not t.is_meta} | rows
