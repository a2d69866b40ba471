"""The loss, labels and optimizer of a training step, where the user gave none."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.errors import WorkloadError
from compile_explorer.structure.arguments import tensors_in
from compile_explorer.workloads.inputs import Call, as_call, fresh_copy, innermost, is_hugging_face
from compile_explorer.workloads.workload import Workload

LEARNING_RATE = 1e-5


def make_optimizer(workload: Workload, model: nn.Module) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise WorkloadError(
            f'{workload.name} has no trainable parameter. Unfreeze some, or use kind="forward".'
        )
    if workload.optimizer is None:
        return torch.optim.AdamW(trainable, lr=LEARNING_RATE)
    if isinstance(workload.optimizer, torch.optim.Optimizer):
        # The same parameters under a copy of its state. Accelerate's wrapper would skip accumulation steps.
        own = getattr(workload.optimizer, "optimizer", workload.optimizer)
        duplicate = copy.deepcopy(own, {id(parameter): parameter for parameter in model.parameters()})
        # Torch copies no hooks, and nothing that a subclass has added. A scheduler's `step` calls the original.
        left_out = vars(own).keys() - {*own.__getstate__(), "step"}
        vars(duplicate).update({name: vars(own)[name] for name in left_out})
        return duplicate
    optimizer = workload.optimizer(trainable)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise WorkloadError(
            f"optimizer= must return a torch optimizer, but gave a {type(optimizer).__name__}."
        )
    return optimizer


def takes_target(loss: Callable[..., Any], has_targets: bool) -> bool:
    function = loss.forward if isinstance(loss, nn.Module) else loss
    if has_targets or inspect.isbuiltin(function):
        return has_targets
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(function).parameters.values()
    return sum(p.kind in positional and p.default is p.empty for p in parameters) > 1


def with_labels(model: nn.Module, batch: Any, autocast: AbstractContextManager[Any]) -> Any:
    """The batch with made-up labels, if that makes a Hugging Face model compute its own loss."""
    call = as_call(batch)
    accepted = inspect.signature(type(innermost(model)).forward).parameters
    if not is_hugging_face(model) or "labels" not in accepted or "labels" in call.kwargs:
        return batch
    tokens = call.kwargs.get("decoder_input_ids", call.kwargs.get("input_ids", next(iter(call.args), None)))
    is_text = isinstance(tokens, Tensor) and not tokens.is_floating_point()
    if is_text and hasattr(model, "can_generate") and innermost(model).can_generate():
        return Call(call.args, call.kwargs | {"labels": tokens})
    trial = fresh_copy(call)
    with torch.no_grad(), autocast:
        logits = getattr(model(*trial.args, **trial.kwargs), "logits", None)
    if not isinstance(logits, Tensor) or not (logits.ndim == 2 or (is_text and logits.ndim == 3)):
        return batch
    config = innermost(model).config
    if logits.shape[-1] == 1 or config.problem_type in ("regression", "multi_label_classification"):
        return Call(call.args, call.kwargs | {"labels": torch.zeros_like(logits, dtype=torch.float32)})
    return Call(call.args, call.kwargs | {"labels": logits.new_zeros(logits.shape[:-1], dtype=torch.long)})


def default_loss(output: Any, notice: Callable[[str], None]) -> Tensor:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(own, Tensor):
        return own
    first = next((tensor for _, tensor in tensors_in(output) if tensor.requires_grad), None)
    if first is None:
        raise WorkloadError(
            "Nothing that the model returns has a gradient. Pass loss=, or step= for full control."
        )
    if first.ndim == 0:
        return first
    notice("The model returns no loss, so the mean square of its output stands in. Pass loss= to use yours.")
    return first.float().square().mean()
