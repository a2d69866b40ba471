"""A workload made ready in the process that measures it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn

from compile_explorer.errors import ModelError
from compile_explorer.runtime.backends import default_device
from compile_explorer.structure.pipelines import Pipeline, as_module
from compile_explorer.torch_private.modules import own_tensors
from compile_explorer.workloads.cards import devices_of
from compile_explorer.workloads.inputs import describe_batches, is_hugging_face, map_tensors, tensors_in
from compile_explorer.workloads.made_up import made_up_inputs
from compile_explorer.workloads.named.pretrained import load_pretrained, load_without_weights
from compile_explorer.workloads.named.quantisation import missing_quantisation
from compile_explorer.workloads.pipeline_calls import is_diffusers, made_up_call
from compile_explorer.workloads.weightless import Weightless
from compile_explorer.workloads.workload import Workload, check_pipeline_step


@dataclass(frozen=True)
class Subject:
    workload: Workload
    model: nn.Module
    batches: tuple[Any, ...]
    targets: tuple[Any, ...]
    device: torch.device

    @cached_property
    def devices(self) -> tuple[torch.device, ...]:
        """`device`, and the model's other cards."""
        return devices_of(self.model, self.device)

    @property
    def missing_quantisation(self) -> str:
        """The config's method, if the model was built from that config with plain layers."""
        is_from_config = self.workload.layers or isinstance(self.workload, Weightless)
        return missing_quantisation(self.model) if is_from_config else ""

    def describe(self) -> str:
        kind = "custom step" if self.workload.step else self.workload.kind
        method = self.missing_quantisation
        plain = method and f" with plain layers in place of quantised ones ({method})"
        return f"{self.workload.name}{plain}, {kind}, {describe_batches(self.batches)}"


def load_subject(workload: Workload) -> Subject:
    device = device_of(workload)
    model, batches, targets = workload.model, workload.batches, workload.targets
    is_weightless = isinstance(workload, Weightless)
    if isinstance(model, str) and (is_weightless or workload.layers):
        model = load_without_weights(model, workload.dtype, device, workload.layers, random=not is_weightless)
    elif isinstance(model, str):
        model = load_pretrained(model, workload.dtype, device)
    elif workload.device and not is_weightless:
        _move(workload, device)
    given, model = model, as_module(model)
    if isinstance(model, Pipeline):
        check_pipeline_step(workload, given)
    if not batches and is_diffusers(given) and not workload.step:
        batches = (made_up_call(given, workload.batch_size, workload.sequence_length),)
        if is_weightless and "output_type" in batches[0]:
            batches[0]["output_type"] = "pt"  # An array would need values.
    elif not batches:
        batches = (made_up_inputs(model, workload) if is_hugging_face(model) else None,)
    if isinstance(workload.model, str) or workload.device or not workload.batches:
        batches, targets = map_tensors(lambda t: t if t.is_meta else t.to(device), (batches, targets))
    if workload.kind == "generate" and not hasattr(model, "generate"):
        raise ModelError(f'{type(model).__name__} has no generate method. Use kind="forward", or pass step=.')
    return Subject(workload, model, batches, targets, device)


def _move(workload: Workload, device: torch.device) -> None:
    """The workload is the trial's own copy."""
    for part in (workload.model, workload.loss):
        if move := getattr(part, "to", None):
            move(device)
    if isinstance(optimizer := workload.optimizer, torch.optim.Optimizer):
        optimizer.load_state_dict(optimizer.state_dict())  # That puts the state where its parameter is.


def device_of(workload: Workload) -> torch.device:
    """The accelerator that holds the weights or the inputs, or else the CPU."""
    if isinstance(workload.model, str):
        return workload.device or default_device()
    tensors = [tensor for module in workload.skeleton.modules() for _, tensor in own_tensors(module)]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ModelError(f"{workload.name} has lazy layers without weights yet. Call it once first.")
    weights = list(dict.fromkeys(tensor.device for tensor in tensors))
    if weights and all(device.type == "meta" for device in weights) and not isinstance(workload, Weightless):
        raise ModelError(
            f"{workload.name} is on the meta device, so it cannot run. Load its weights first; a check needs none."
        )
    if workload.device:
        return workload.device
    devices = chain(weights, (tensor.device for _, tensor in tensors_in(workload.batches)))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))
