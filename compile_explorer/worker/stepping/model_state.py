"""What a model holds between steps: weights, buffers, and the tensors in its modules' attributes."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from compile_explorer.structure.arguments import is_record, tensors_in

_NOT_STATE = frozenset([*vars(nn.Module()), "forward"])
_PLAIN = (Tensor, int, float, type(None), list, tuple, dict)


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """Each under a name for messages, such as "buffer norm.running_mean"."""
    found: dict[str, Tensor] = {f"weight {name}": weight for name, weight in model.named_parameters()}
    found |= {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
    return {name: t for name, t in found.items() if not nn.parameter.is_lazy(t)} | attribute_tensors(model)


def attribute_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Those that are neither weights nor buffers, also inside lists, dicts and KV caches."""
    registered = set(map(id, (*model.parameters(), *model.buffers())))
    return {
        f"attribute {name}": tensor
        for path, module in model.named_modules()
        for name, tensor in tensors_in(_attributes(module), path)
        if id(tensor) not in registered
    }


def attribute_restorers(model: nn.Module) -> list[Callable[[], object]]:
    """Calling them puts back the objects that the attributes hold now, and their random generators' states."""
    restorers: list[Callable[[], object]] = []
    visited: set[int] = set()
    for module in model.modules():
        attributes = _attributes(module)
        plain = {
            name: held for name, held in attributes.items() if isinstance(held, _PLAIN) or is_record(held)
        }
        restorers.append(partial(vars(module).update, plain))
        for held in attributes.values():
            restorers += _restorers(held, visited)
    return restorers


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _NOT_STATE}


def _restorers(value: Any, visited: set[int]) -> Iterator[Callable[[], object]]:
    if isinstance(value, torch.Generator | numpy.random.RandomState):
        yield partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, numpy.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        yield partial(value.setstate, value.getstate())
    # A configuration is a record too, but holds no tensor.
    elif id(value) not in visited and (
        type(value) in (list, tuple, dict) or (is_record(value) and any(tensors_in(value)))
    ):
        visited.add(id(value))
        held = value if isinstance(value, list | tuple | dict) else vars(value)
        if not isinstance(held, tuple):
            yield partial(_refill, held, held.copy())
        for item in held.values() if isinstance(held, dict) else held:
            yield from _restorers(item, visited)


def _refill(container: Any, content: Any) -> None:
    """One that is as it was is not touched, since Dynamo may guard on its version."""
    now, then = ([*c, *c.values()] if isinstance(c, dict) else c for c in (container, content))
    if list(map(id, now)) != list(map(id, then)):
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(content)
