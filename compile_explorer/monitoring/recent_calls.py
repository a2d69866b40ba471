"""The shapes of each call, and copies of a few recent ones for a trial."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compile_explorer.errors import WorkloadError
from compile_explorer.monitoring.step import Shapes, Step
from compile_explorer.torch_private.modules import CALL_IMPLS
from compile_explorer.workloads.inputs import Call, autocast_dtype, fresh_copy, innermost, tensors_in
from compile_explorer.workloads.workload import Workload

KEPT_SHAPES, KEPT_BYTES, KEPT_CALLS = 8, 256 * 2**20, 16
_REST_S = 1.0
"""Between two copies once all places are taken, for a program whose shapes never repeat."""
_MOST_TENSORS = 16
_WITH_SHAPES = (Tensor, dict, list, tuple, Mapping)


class _Kept(NamedTuple):
    callee: tuple[Any, str]
    """What was called, and by which method."""
    call: Call
    autocast: torch.dtype | None
    size: int


def shapes_of(callee: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Shapes:
    shapes: dict[str, tuple[int, ...]] = {}
    for position, value in enumerate(args):
        names = _argument_names(_class_of(callee), method)
        _add_shapes(shapes, names[position] if position < len(names) else f"args[{position}]", value)
    for name, value in kwargs.items():
        _add_shapes(shapes, name, value)
    return shapes


def decides_shapes(values: Iterable[Any]) -> bool:
    """Whether a call's shapes follow from the shapes of its plain tensors, and the types of its other values."""
    return not any(type(value) is not Tensor and isinstance(value, _WITH_SHAPES) for value in values)


def _add_shapes(shapes: dict[str, tuple[int, ...]], name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        if not value.is_nested:
            shapes[name] = tuple(value.shape)
    elif isinstance(value, dict | list | tuple | Mapping):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for _, (key, held) in zip(range(_MOST_TENSORS), items, strict=False):
            if isinstance(held, Tensor):
                _add_shapes(shapes, f"{name}[{key}]" if isinstance(key, int) else f"{name}.{key}", held)


def _class_of(callee: Any) -> type:
    """A wrapper's `forward` only takes `*args`."""
    cls: type = type(callee)
    takes_any = isinstance(callee, nn.Module) and not _argument_names(cls, "forward")
    return type(innermost(callee)) if takes_any else cls


@cache
def _argument_names(cls: type, method: str) -> tuple[str, ...]:
    function = inspect.unwrap(getattr(cls, "forward" if method in CALL_IMPLS else method, None) or len)
    code = getattr(function, "__code__", None)
    return code.co_varnames[1 : code.co_argcount] if code else ()


class RecentCalls:
    """The first call of each recent shape stands for the others, so most steps copy nothing."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Any, ...], _Kept] = {}
        self._order: dict[tuple[str, bool], deque[tuple[Any, ...]]] = {}
        self._next_copy = 0.0
        self._why_none = "The model has not been called yet. Run some steps first."

    def add(
        self, step: Step, callee: tuple[Any, str], call: tuple[Any, Any], now: float
    ) -> Callable[[], None] | None:
        """If the call is kept, gives a quicker way to add one more like it."""
        mode = (step.kind, torch.is_grad_enabled())
        key = (mode, id(callee[0]), callee[1], *step.shapes.items())
        if key not in self._kept and (len(self._kept) < KEPT_SHAPES or now >= self._next_copy):
            self._next_copy = now + _REST_S
            self._keep(key, callee, Call(*call))
        if mode not in self._order:
            self._order[mode] = deque(maxlen=KEPT_CALLS)
        if key not in self._kept:
            return None
        self._order[mode].append(key)
        return partial(self._order[mode].append, key)

    def workload(self, has_backward: bool) -> Workload:
        """Of training if there was any, since evaluation usually comes last."""
        by_rank = sorted(self._order, key=lambda mode: (not mode[1], mode[0] == "eval"))
        for kind, has_gradients in by_rank:
            if kept := list(filter(None, map(self._kept.get, list(self._order[kind, has_gradients])))):
                break
        else:
            raise WorkloadError(self._why_none)
        (model, method), _, autocast, _ = kept[-1]
        batches = [each.call for each in kept if each.callee[0] is model and each.callee[1] == method]
        if all(batch is batches[0] for batch in batches):
            batches = batches[:1]
        if method not in (*CALL_IMPLS, "generate"):
            return Workload(model, batches=batches, step=partial(_call, method), autocast=autocast)
        is_training = has_gradients and (has_backward or kind == "train")
        step_kind: Any = "generate" if kind == "generate" else "train" if is_training else "forward"
        return Workload(model, batches=batches, kind=step_kind, autocast=autocast)

    def _keep(self, key: tuple[Any, ...], callee: tuple[Any, str], call: Call) -> None:
        tensors = [tensor for _, tensor in tensors_in(call)]
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if size > KEPT_BYTES:
            self._why_none = (
                f"Each call's inputs take over {KEPT_BYTES // 2**20} MiB, so none was kept. "
                "Use ce.Workload.capture."
            )
            return
        while self._kept and (
            len(self._kept) >= KEPT_SHAPES
            or size + sum(each.size for each in self._kept.values()) > KEPT_BYTES
        ):
            # Evaluation must not push training's calls out.
            del self._kept[next((old for old in self._kept if old[0] == key[0]), next(iter(self._kept)))]
        # A streamer would send the trial's tokens to the user's reader.
        call = Call(call.args, {name: value for name, value in call.kwargs.items() if name != "streamer"})
        autocast = autocast_dtype(tensors[0].device if tensors else torch.device("cpu"))
        self._kept[key] = _Kept(callee, fresh_copy(call), autocast, size)


@torch.no_grad()
def _call(method: str, model: Any, call: Call) -> Any:
    return getattr(model, method)(*call.args, **call.kwargs)
