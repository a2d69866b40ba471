"""Lets steps start again from a model's first weights. The model is the trial's own, never the user's."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from compile_explorer.errors import TrialError
from compile_explorer.structure.arguments import is_record, tensors_in
from compile_explorer.torch_private.measuring.precision import InWiderType, Precision, writes_so_far
from compile_explorer.torch_private.measuring.trials import WriteGuard
from compile_explorer.worker.stepping.distances import is_same
from compile_explorer.workloads.room import SMALL_BYTES, free_bytes

_PROBES = 4
_NOT_STATE = frozenset([*vars(nn.Module()), "forward"])
_PLAIN = (Tensor, int, float, type(None), list, tuple, dict)


class InitialState:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        loose = (value for m in model.modules() for value in vars(m).values() if isinstance(value, Tensor))
        self._tensors = list(chain(model.parameters(), model.buffers(), loose))
        self._originals: dict[Tensor, Tensor] = {}
        self._kept_on_host: dict[Tensor, torch.device] = {}
        self._slots = [(module, dict(module.named_buffers(recurse=False))) for module in model.modules()]
        self._restorers: list[Callable[[], object]] | None = None
        self._marked: dict[Tensor, Tensor] = {}

    def is_written(self, tensor: Tensor) -> bool:
        return tensor in self._originals

    def copy(self, tensors: Iterable[Tensor]) -> None:
        wanted = [tensor for tensor in dict.fromkeys(tensors) if tensor not in self._originals]
        crowded = _crowded_cards(wanted)
        for tensor in wanted:
            if tensor.device in crowded:
                self._originals[tensor] = tensor.data.cpu()
                self._kept_on_host[tensor] = tensor.device
            else:
                self._originals[tensor] = tensor.data
                tensor.data = tensor.data.clone()

    def copy_what_is_written_by(self, step: Callable[[], object]) -> None:
        """Run `step`. Each time it is about to write to an original, copy that and start over."""
        for _ in range(_PROBES):
            shared: dict[int, list[Tensor]] = {}
            for tensor in self._tensors:
                if tensor not in self._originals and (address := _address(tensor)):
                    shared.setdefault(address, []).append(tensor)

            def stop_if_shared(tensor: Tensor, shared: dict[int, list[Tensor]] = shared) -> None:
                if _address(tensor) in shared:
                    raise _AboutToWrite(shared[_address(tensor)])

            try:
                # Dynamo gives up for good on a function that it first meets under a dispatch mode.
                with torch.compiler.set_stance("force_eager"), WriteGuard(stop_if_shared):
                    step()
            except _AboutToWrite as write:
                self.copy([*write.args[0], *self._with_gradients()])
                self.model.zero_grad()
            else:
                # A later step may update them, as with gradient accumulation.
                self.copy(self._with_gradients())
                return
        self.copy(self._tensors)
        step()

    def mark(self) -> None:
        """`rewind` goes back to the attributes as they are now: without a step's caches, other graphs would run."""
        self._restorers = _attribute_restorers(self.model)
        held = _attribute_tensors(self.model).values()
        self._marked = {t: t.detach().clone() for t in held if t not in self._originals and _address(t)}

    def rewind(self) -> None:
        """Put the first values back, at the same addresses: CUDA graphs have recorded those."""
        if self._restorers is None:
            self.mark()
        for restore in self._restorers or ():
            restore()
        for tensor, original in self._originals.items():
            tensor.data.copy_(original)
        for tensor, marked in self._marked.items():
            if tensor.shape != marked.shape:
                tensor.data = marked.clone()
            elif not is_same(tensor.data, marked):
                tensor.data.copy_(marked)
        for module, buffers in self._slots:
            for name, buffer in buffers.items():
                setattr(module, name, buffer)
        self.model.zero_grad()

    @contextmanager
    def writes(self) -> Iterator[dict[str, Tensor]]:
        """Filled at its end with the state that its body has written, and that which an eager step writes."""
        before = {name: (t, _address(t), writes_so_far(t)) for name, t in _state_of(self.model).items()}
        written: dict[str, Tensor] = {}
        yield written
        for name, tensor in _state_of(self.model).items():
            old, address, count = before.get(name, (None, None, None))
            is_kept = old is not None and address == _address(tensor) and count == writes_so_far(old)
            original, marked = self._originals.get(old), self._marked.get(old)  # type: ignore[arg-type]
            if original is None:
                if is_kept and (marked is None or is_same(tensor.data, marked)):
                    continue
            # A widened weight that was only read is not worth a copy.
            elif is_same(tensor.data, original) or (
                is_kept and tensor.requires_grad and tensor.dtype != original.dtype
            ):
                written[name] = original
                continue
            written[name] = tensor.detach().clone()

    @contextmanager
    def widened(self, precision: Precision | None, also: Iterable[Tensor] = ()) -> Iterator[None]:
        """For a run in a wider type: what is written or gets a gradient has to be of that type itself."""
        narrow: dict[Tensor, Tensor] = {}
        try:
            if isinstance(precision, InWiderType):
                wanted = [t for t in dict.fromkeys(chain(self._originals, self._marked, also)) if t.is_leaf]
                _require_room_to_widen(wanted, precision.dtype)
                for tensor in wanted:
                    if (wide := precision.widened(tensor.data)).dtype != tensor.dtype:
                        narrow[tensor], tensor.data = tensor.data, wide
            yield
        finally:
            for tensor, data in narrow.items():
                tensor.grad, tensor.data = None, data

    def release(self) -> None:
        for tensor, original in self._originals.items():
            tensor.data = original.to(self._kept_on_host.get(tensor, original.device))

    def _with_gradients(self) -> list[Tensor]:
        return [parameter for parameter in self.model.parameters() if parameter.grad is not None]


@contextmanager
def restoring(model: nn.Module) -> Iterator[InitialState]:
    """Afterwards the model's weights, buffers, gradients, modes, hooks and attributes are as they were."""
    attributes = [vars(module) for module in model.modules()]
    tables = [
        *attributes,
        *(value for held in attributes for value in held.values() if isinstance(value, dict)),
    ]
    contents = [(table, dict(table)) for table in tables]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    state = InitialState(model)
    try:
        model.zero_grad()
        state.copy(buffer for buffer in model.buffers() if _address(buffer) and buffer.nbytes <= SMALL_BYTES)
        yield state
    finally:
        state.release()
        for table, content in contents:
            if table.keys() != content.keys() or any(table[key] is not held for key, held in content.items()):
                for added in table.keys() - content.keys():
                    del table[added]
                table.update(content)
        for parameter, gradient in gradients:
            parameter.grad = gradient


class _AboutToWrite(BaseException):
    """No `Exception`, so that the step's own handlers let it through."""


def _state_of(model: nn.Module) -> dict[str, Tensor]:
    """Each under a name for messages, such as "buffer norm.running_mean"."""
    found: dict[str, Tensor] = {f"weight {name}": weight for name, weight in model.named_parameters()}
    found |= {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
    return {name: t for name, t in found.items() if not nn.parameter.is_lazy(t)} | _attribute_tensors(model)


def _attribute_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Those that are neither weights nor buffers, also inside lists, dicts and KV caches."""
    registered = set(map(id, (*model.parameters(), *model.buffers())))
    return {
        f"attribute {name}": tensor
        for path, module in model.named_modules()
        for name, tensor in tensors_in(_attributes(module), path)
        if id(tensor) not in registered
    }


def _attribute_restorers(model: nn.Module) -> list[Callable[[], object]]:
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


def _address(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def _require_room_to_widen(tensors: list[Tensor], dtype: torch.dtype) -> None:
    """A card raises when it is full, but a host ends the process."""
    sizes = (t.numel() * dtype.itemsize * (1 + t.requires_grad) for t in tensors if t.is_cpu)
    if 2 * sum(sizes) > free_bytes(torch.device("cpu")):
        raise MemoryError(f"The weights do not fit as {dtype}.")


def _crowded_cards(tensors: list[Tensor]) -> set[torch.device]:
    """Those that need their room for the step, so that the first values of `tensors` are kept on the host."""
    sizes: Counter[torch.device] = Counter()
    for tensor in tensors:
        sizes[tensor.device] += tensor.nbytes
    host = torch.device("cpu")
    # Gradients and Adam's state take three times as much again, and activations come on top.
    crowded = {
        device for device, size in sizes.items() if device.type == "cuda" and 8 * size > free_bytes(device)
    }
    needed = sum(size for device, size in sizes.items() if device.type != "cuda" or device in crowded)
    if needed and needed > (free := free_bytes(host)):
        raise TrialError(
            f"The step writes to {needed / 2**30:.1f} GiB of weights. Their first values are kept, so that plan "
            f"and eager start alike, but the host has only {free / 2**30:.1f} GiB free. Freeze what you do not "
            "train, use a smaller dtype, or measure a model with fewer layers."
        )
    return crowded
