"""One step of each kind of workload."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compile_explorer.errors import ExplorerError, WorkloadError
from compile_explorer.present.wording import count
from compile_explorer.protocol.context import Context
from compile_explorer.protocol.failures import full_disk, ran_out_of_memory, summary
from compile_explorer.runtime.apply import plans_set_aside
from compile_explorer.runtime.attaching.user_compiles import without_user_compiles
from compile_explorer.structure.pipelines import as_given
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.worker.stepping.initial_state import InitialState, restoring
from compile_explorer.workloads.clocks import Stopwatch, synchronize
from compile_explorer.workloads.environment import lacks_bf16, main_dtype
from compile_explorer.workloads.generation import TokenTimer, generate, keep_generate_eager
from compile_explorer.workloads.inputs import as_call, autocast_dtype, describe_inputs, fresh_copy, innermost
from compile_explorer.workloads.named.libraries import missing_library
from compile_explorer.workloads.pipeline_calls import without_progress_bar
from compile_explorer.workloads.randomness import own_randomness, users_random_state
from compile_explorer.workloads.subject import Subject
from compile_explorer.workloads.training import default_loss, make_optimizer, takes_target, with_labels

RUNNING_EAGER = "Running eager"


@dataclass(frozen=True)
class Timing:
    """Means over the workload's batches."""

    step_ms: float
    first_token_ms: float = 0.0
    tokens: float = 0.0
    each_ms: tuple[float, ...] = ()
    """The step on each batch."""
    rounds: float = 0.0
    """New tokens in each row."""


class Steps:
    """Runs the workload's steps on the model as it is now, with or without a plan. See `prepared_steps`."""

    def __init__(self, context: Context, state: InitialState) -> None:
        self.context, self.state = context, state
        self.subject, self.workload = context.subject, context.subject.workload
        self.model, self.batches = self.subject.model, self.subject.batches
        self.loss = self.workload.loss
        """The loss that steps call; a plan swaps in its compiled form."""
        self.around_step: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.after_batch: Callable[[int], None] = lambda index: None
        """Told the number of each batch of a timed pass, off the clock."""
        self.autocast = self.workload.autocast
        """The dtype that steps really autocast to. The model or a custom step may ask for that itself."""
        self.optimizer: torch.optim.Optimizer | None = None
        self._loss_takes_target = self.loss is not None and takes_target(
            self.loss, bool(self.subject.targets)
        )

    @cached_property
    def tree(self) -> ModuleTree:
        """Read once a step has run, since a model may build modules in its first."""
        return ModuleTree(self.model)

    def run(self, index: int) -> None:
        """One whole step on the batch of that number."""
        self.step(*self.arguments(index))

    def timed_pass(self) -> Timing:
        """One step on each batch. Copying the inputs is not timed."""
        timings = []
        for index in range(len(self.batches)):
            self.context.check_cancelled()
            arguments = self.arguments(index)
            timer = TokenTimer(Stopwatch(*self.subject.devices))
            output = self.step(*arguments, on_token=timer)
            timings.append((timer.stopwatch.read_ms(), timer.first_ms, timer.tokens_in(output), timer.rounds))
            del output
            self.after_batch(index)
        each_ms, first_token_ms, tokens, rounds = zip(*timings, strict=True)
        return Timing(fmean(each_ms), fmean(first_token_ms), fmean(tokens), each_ms, fmean(rounds))

    def prepare(self) -> None:
        if self.workload.kind == "train":
            self._enter_training_mode()
            self.optimizer = make_optimizer(self.workload, self.model)
            self.state.copy(parameter for parameter in self.model.parameters() if parameter.requires_grad)
        batches = list(self.batches)
        for index, batch in enumerate(batches):
            self.context.check_cancelled()
            with rejections_explained(self, index):
                if self.workload.kind == "train" and self.loss is None:
                    batches[index] = with_labels(self.model, batch, self._autocast())
                    self.batches = tuple(batches)
                with _AutocastWatcher(self):
                    self.state.copy_what_is_written_by(partial(self.run, index))
                synchronize(*self.subject.devices)

    def arguments(self, index: int) -> tuple[Any, Any]:
        """For `step`. The batch is a copy, since a step may write to its inputs, as it does to a KV cache."""
        batch = fresh_copy(self.batches[index])
        return batch, self.subject.targets[index] if self.subject.targets else batch

    def step(self, batch: Any, target: Any, on_token: Any = None, update: bool = True) -> Any:
        with self.around_step(), self.workload.default_device or nullcontext():
            if self.workload.step:
                with self._autocast():
                    return self.workload.step(as_given(self.model), batch)
            call = as_call(batch)
            if self.optimizer is None:
                with torch.no_grad(), self._autocast():
                    if self.workload.kind == "generate":
                        return generate(self.model, call, on_token)
                    return as_given(self.model)(*call.args, **call.kwargs)
            with self._autocast():
                loss = self._loss_of(self.model(*call.args, **call.kwargs), target)
            loss.backward()
            if update:
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.model.zero_grad()
            return loss

    def _enter_training_mode(self) -> None:
        """A pretrained backbone loads in eval mode. A frozen part, or a single layer, is in it on purpose."""
        if not innermost(self.model).training:
            self.model.train()
        for module in self.model.modules():
            is_trained = not module.training and any(weight.requires_grad for weight in module.parameters())
            if is_trained and any(True for _ in module.children()):
                module.train()
        if left := [path for path, module in self.model.named_modules() if not module.training]:
            self.context.notice(
                f"{count(len(left), 'module')} stayed in eval mode, starting with {left[0]!r}."
            )

    def _loss_of(self, output: Any, target: Any) -> Any:
        if self.loss is None:
            return default_loss(output, self.context.notice)
        loss = self.loss(output, target) if self._loss_takes_target else self.loss(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise WorkloadError(
                f"The loss must return a tensor of one element, but gave {got}. Take its mean."
            )
        return loss

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = self.workload.autocast
        return nullcontext() if dtype is None else torch.autocast(self.subject.device.type, dtype)


class _AutocastWatcher(TorchFunctionMode):
    def __init__(self, steps: Steps) -> None:
        super().__init__()
        self._steps = steps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._steps.autocast = self._steps.autocast or autocast_dtype(self._steps.subject.device)
        return func(*args, **(kwargs or {}))


@contextmanager
def all_eager(subject: Subject) -> Iterator[InitialState]:
    """Nothing in the model is compiled. On leaving, the model, the loss and the random state are as they were."""
    model, loss = subject.model, subject.workload.loss
    with (
        own_randomness(),
        plans_set_aside(model),
        without_user_compiles(model),
        without_progress_bar(as_given(model)),
        restoring(nn.ModuleList([model, loss]) if isinstance(loss, nn.Module) else model) as state,
    ):
        keep_generate_eager(model)
        yield state


@contextmanager
def prepared_steps(context: Context) -> Iterator[Steps]:
    """Steps that have run once in eager mode, under `all_eager`."""
    subject = context.subject
    context.worker.trials += 1
    context.worker.is_touched = True
    if subject.workload.holds_user_compiles():
        context.notice("What you had compiled in this model runs eager here, unless the plan compiles it.")
    context.progress(RUNNING_EAGER)
    with all_eager(subject) as state:
        steps, drawn = Steps(context, state), users_random_state(subject.device)
        steps.prepare()
        context.report_imports()
        if drawn != users_random_state(subject.device):
            context.notice(
                "Random numbers were drawn during the first step. In this process a step draws them from your own "
                "generators, which move on."
            )
        if torch.bfloat16 in (main_dtype(subject.model), steps.autocast) and lacks_bf16(subject.device):
            context.notice(
                "This card only emulates bfloat16, which is slow and which Inductor skips. Use float16."
            )
        yield steps


@contextmanager
def rejections_explained(steps: Steps, index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, ExplorerError) or ran_out_of_memory(error) or full_disk(error):
            raise
        if advice := missing_library(error):
            raise WorkloadError(f"With nothing compiled, a step fails: {advice}") from error
        model = innermost(steps.model)
        which = f"batch {index}" if len(steps.batches) > 1 else "its inputs"
        if not steps.workload.batches:
            which = "the inputs made up for it"
        remedy = "Pass inputs of the right shape, dtype and device."
        method = "forward" if isinstance(model, nn.Module) else "__call__"
        if isinstance(model, nn.Module) or callable(model):
            takes = ", ".join(list(inspect.signature(getattr(type(model), method)).parameters)[1:])
            remedy += f" Its {method} takes: {takes}."
        if steps.workload.step or steps.workload.loss is not None:
            remedy += (
                f" Check your {'step' if steps.workload.step else 'loss'} too: this error's notes show where."
            )
        raise WorkloadError(
            f"With nothing compiled, a step of {type(model).__name__} fails on {which} "
            f"({describe_inputs(steps.batches[index])}): {summary(error)}\n{remedy}"
        ) from error
