"""What to measure: a model, its inputs, and what one step does with them."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from numbers import Integral
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from compile_explorer.errors import ModelError, WorkloadError, did_you_mean
from compile_explorer.runtime.backends import default_device
from compile_explorer.structure.arguments import tensors_in
from compile_explorer.structure.pipelines import Model, Pipeline, as_module
from compile_explorer.torch_private.modules import is_compiled, method_compiled_in
from compile_explorer.workloads.inputs import (
    Call,
    as_call,
    autocast_dtype,
    fresh_copy,
    innermost,
    is_hugging_face,
)
from compile_explorer.workloads.named.pretrained import load_skeleton
from compile_explorer.workloads.pipeline_calls import is_diffusers
from compile_explorer.workloads.randomness import own_randomness
from compile_explorer.workloads.room import SMALL_BYTES, free_bytes

Kind = Literal["forward", "train", "generate"]
MAX_BATCHES = 1024


class Workload:
    """A model and one step of work on it.

    Args:
        model: A module; a pipeline or another object that holds modules; or the name or folder of a Hugging
            Face model or pipeline, which then loads in the worker.
        inputs: A tensor, a tuple of positional arguments or a mapping of keywords. They are copied now.
            Left out for a Hugging Face model, they are made up from its config.
        kind: `"forward"` (without gradients), `"train"` or `"generate"`.
        step: `step(model, inputs)`, in place of `kind`. What it computes and writes is compared with eager's.
        batches: Several inputs, in place of `inputs`. Steps go through them in turn.
        loss: For training, `loss(output)` or `loss(output, target)`. The default is the model's own loss.
        targets: The loss's second argument, one for each batch. The default is the batch itself.
        optimizer: For training, an optimizer, or a function from parameters to one. The default is AdamW.
        autocast: The dtype to autocast to.
        dtype: For a model given by name. The default is float32 on the CPU, else the checkpoint's.
        device: Where a trial puts its copy of the model; yours stays where it is. For a model given by name, the
            default is the accelerator, if there is one.
        batch_size: For made-up inputs. The default is 1.
        sequence_length: For made-up inputs, the number of tokens. The default is 32.
        layers: For a model given by name: build only its first layers, with random weights, and download none.
    """

    layers: int | None = None
    default_device: torch.device | None = None
    """The caller's, if that is an accelerator."""

    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        inputs: Any = None,
        kind: Kind = "forward",
        *,
        step: Callable[[Any, Any], Any] | None = None,
        batches: Iterable[Any] | None = None,
        loss: Callable[..., Tensor] | None = None,
        targets: Iterable[Any] | None = None,
        optimizer: torch.optim.Optimizer | Callable[..., torch.optim.Optimizer] | None = None,
        autocast: torch.dtype | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        batch_size: int | None = None,
        sequence_length: int | None = None,
        layers: int | None = None,
    ) -> None:
        self.model: Model | str = os.fspath(model) if isinstance(model, os.PathLike) else model
        if not isinstance(self.model, str):
            as_module(model)
        self.kind, self.step, self.loss, self.optimizer = kind, step, loss, optimizer
        self.autocast, self.dtype = _as_dtype("autocast", autocast), _as_dtype("dtype", dtype)
        self.device = None if device is None else _as_device(device)
        if inputs is not None and batches is not None:
            raise WorkloadError("Give either inputs or batches, not both.")
        self.batches = _copies("batches", batches if inputs is None else [inputs])
        """Empty where the inputs are to be made up."""
        if step is None and any(map(_is_text, self.batches)) and isinstance(self.skeleton, Pipeline):
            self.batches = tuple(Call((batch,)) if _is_text(batch) else batch for batch in self.batches)
        self.targets = _copies("targets", targets)
        self.batch_size, self.sequence_length = batch_size, sequence_length
        self.layers = _as_depth(layers, self.model)
        self._held_user_compiles = False
        """Set in a pickle, where `Module.compile()` leaves no trace."""
        self._check_step()
        self._check_sizes()
        self._check_model()

    @classmethod
    def capture(
        cls, module: nn.Module, program: Callable[[], object], *, calls: int = 1, **keywords: Any
    ) -> "Workload":
        """Run `program()` until it ends or has made `calls` calls of `module`, which become the batches.

        All but the last of those calls really run. `keywords` go to `Workload`.
        """
        kept: list[Call] = []

        def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            _require_room(Call(args, kwargs), len(kept))
            kept.append(fresh_copy(Call(args, kwargs)))
            if dtype := autocast_dtype(next(module.parameters(), torch.empty(0)).device):
                keywords.setdefault("autocast", dtype)
            if len(kept) >= calls:
                raise _Captured

        if isinstance(held := as_module(module), Pipeline):
            raise WorkloadError(
                f"capture takes one module, and this {held.in_words()}. "
                "Pass one of them, or measure the whole of it with ce.Workload(pipe, step=...)."
            )
        if not callable(program):
            raise WorkloadError("Pass a function that runs the program, as in lambda: pipe('a cat').")
        if isinstance(calls, bool) or not isinstance(calls, Integral) or not 1 <= calls <= MAX_BATCHES:
            raise WorkloadError(f"calls is a whole number from 1 to {MAX_BATCHES:,}, not {calls!r:.40}.")
        hook = module.register_forward_pre_hook(record, with_kwargs=True, prepend=True)
        with hook, own_randomness(), suppress(_Captured):
            program()
        if kept:
            return cls(module, batches=kept, **keywords)
        raise WorkloadError(
            f"The program never called this {type(module).__name__}. Pass the very module that it calls. If it "
            "calls another method, such as vae.decode, capture the submodule that does the work (vae.decoder)."
        )

    @cached_property
    def skeleton(self) -> nn.Module:
        """The module to draw and to resolve plans against. For a name, it is on the meta device."""
        return as_module(
            load_skeleton(self.model, self.layers) if isinstance(self.model, str) else self.model
        )

    @property
    def name(self) -> str:
        if self.layers:
            return f"{self.model} (cut to {self.layers} layer{'s' * (self.layers > 1)}, random weights)"
        return self.model if isinstance(self.model, str) else type(innermost(self.skeleton)).__name__

    def holds_user_compiles(self) -> bool:
        modules = () if isinstance(self.model, str) else self.skeleton.modules()
        return self._held_user_compiles or any(
            is_compiled(module) or any(map(method_compiled_in, vars(module).values())) for module in modules
        )

    def __repr__(self) -> str:
        return f"<Workload: {self.name}, {'custom step' if self.step else self.kind}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "skeleton"}
        return state | {"_held_user_compiles": self.holds_user_compiles()}

    def _check_step(self) -> None:
        if self.kind not in get_args(Kind):
            raise WorkloadError(
                f"There is no kind {self.kind!r}. {did_you_mean(str(self.kind), get_args(Kind))}"
            )
        for name, value in (("step", self.step), ("loss", self.loss), ("optimizer", self.optimizer)):
            if not (value is None or callable(value) or isinstance(value, torch.optim.Optimizer)):
                raise WorkloadError(f"{name}= takes a function, not {value!r:.80}.")
        if self.step and self.kind != "forward":
            raise WorkloadError(f"A custom step does all the work itself, so leave out kind={self.kind!r}.")
        if self.kind != "train" and (self.loss is not None or self.optimizer or self.targets):
            raise WorkloadError('loss, targets and optimizer are for training. Add kind="train".')
        if self.targets and (self.loss is None or len(self.targets) != len(self.batches)):
            raise WorkloadError("targets= needs a loss, and is a list with one entry for each batch.")
        if not self.step:
            for batch in self.batches:
                as_call(batch)

    def _check_sizes(self) -> None:
        for name, size in (("batch_size", self.batch_size), ("sequence_length", self.sequence_length)):
            if size is None:
                continue
            if isinstance(size, bool) or not isinstance(size, Integral) or not 1 <= int(size) < 2**31:
                raise WorkloadError(f"{name} is a whole number, 1 or more, not {size!r:.40}.")
            if self.batches or not (isinstance(self.model, str) or self._can_make_up_inputs()):
                raise WorkloadError(
                    f"{name} is for the inputs that are made up for a Hugging Face model. Leave it out, and "
                    "pass inputs of that size."
                )

    def _can_make_up_inputs(self) -> bool:
        return is_hugging_face(self.skeleton) or is_diffusers(self.model)

    def _check_model(self) -> None:
        if isinstance(self.optimizer, torch.optim.Optimizer):
            own = set() if isinstance(self.model, str) else set(self.skeleton.parameters())
            if own.isdisjoint(p for group in self.optimizer.param_groups for p in group["params"]):
                raise WorkloadError(
                    "The optimizer holds none of this model's parameters. Pass the model's own optimizer, "
                    "or a function such as lambda parameters: torch.optim.SGD(parameters, lr=0.01)."
                )
        if isinstance(self.model, str):
            return
        if self.dtype:
            raise WorkloadError("dtype= is for a model given by name. Use model.to(...) first.")
        if self.device and not hasattr(self.model, "to"):
            raise WorkloadError(
                f"device= moves a copy with its to method, and {self.name} has none. Leave it out."
            )
        if isinstance(self.skeleton, Pipeline):
            check_pipeline_step(self, self.model)
        elif not self.batches and not self.step and not self._can_make_up_inputs():
            raise WorkloadError(
                f"{self.name} needs inputs, as in ce.Workload(model, torch.randn(8, 64)). "
                "They can only be made up for Hugging Face models."
            )
        if self.kind == "generate" and not hasattr(self.model, "generate"):
            raise ModelError(f'{self.name} has no generate method. Use kind="forward", or pass step=.')


def check_pipeline_step(workload: Workload, pipe: object) -> None:
    name, example = type(pipe).__name__, "step=lambda pipe, inputs: ..."
    if workload.kind != "forward":
        raise WorkloadError(
            f"kind={workload.kind!r} is for one model, and {Pipeline(pipe).in_words()}. "
            f"Pass one of them, or say what a step does: {example}"
        )
    if not workload.step and not callable(pipe):
        raise WorkloadError(f"{name} cannot be called, so say what a step does with it: {example}")
    if not (workload.step or workload.batches or is_diffusers(pipe)):
        raise WorkloadError(f"{name} needs the inputs to call it with, or {example}")


def _is_text(batch: object) -> bool:
    return isinstance(batch, str) or (
        isinstance(batch, list) and all(isinstance(item, str) for item in batch)
    )


class _Captured(BaseException):
    """Ends the program. It is no `Exception`, so that the program's own handlers let it through."""


def _require_room(call: Call, kept: int) -> None:
    """Calls that carry a KV cache add up quickly, and the workload copies each once more."""
    sizes: Counter[torch.device] = Counter()
    for _, tensor in tensors_in(call):
        sizes[tensor.device] += tensor.numel() * tensor.element_size()
    for device, size in sizes.items():
        if kept and size > SMALL_BYTES and (kept + 2) * size > free_bytes(device):
            raise WorkloadError(
                f"After {kept:,} calls, of which the next takes {size / 2**20:,.0f} MiB, {device} has no room for "
                f"more. Pass calls={kept}, or fewer."
            )


def _copies(name: str, values: Iterable[Any] | None) -> tuple[Any, ...]:
    if values is None:
        return ()
    if isinstance(values, Tensor | Mapping | str) or not isinstance(values, Iterable):
        raise WorkloadError(f"{name}= takes a list, not a {type(values).__name__}. Write {name}=[...].")
    taken = list(islice(values, MAX_BATCHES + 1))
    if not 0 < len(taken) <= MAX_BATCHES:
        raise WorkloadError(f"{name}= takes 1 to {MAX_BATCHES:,} entries. One batch of each shape is enough.")
    return tuple(map(fresh_copy, taken))


def _as_depth(layers: object, model: object) -> int | None:
    if layers is None:
        return None
    if isinstance(layers, bool) or not isinstance(layers, Integral) or int(layers) < 1:
        raise WorkloadError(f"layers is a whole number, 1 or more, not {layers!r:.40}.")
    if not isinstance(model, str):
        raise WorkloadError(
            "layers= is for a model given by name. Build a model of your own with fewer layers."
        )
    return int(layers)


def _as_dtype(name: str, value: object) -> torch.dtype | None:
    dtype = getattr(torch, value.removeprefix("torch."), value) if isinstance(value, str) else value
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        return dtype
    raise WorkloadError(f"{name}= takes a floating-point dtype such as torch.bfloat16, not {value!r:.80}.")


def _as_device(value: torch.device | str) -> torch.device:
    try:
        device = torch.device(value)
    except (RuntimeError, TypeError):
        raise WorkloadError(f'device= takes a device such as "cpu" or "cuda:0", not {value!r:.80}.') from None
    is_there = device.type == default_device().type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not is_there:
        raise WorkloadError(f"This machine has no device {str(device)!r}. Use {str(default_device())!r}.")
    return device
