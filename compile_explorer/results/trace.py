"""Reading torch.profiler's trace: whose time is it?

Forward time belongs to the module's range. A backward operation has the sequence number of the forward
operation that it belongs to, and a kernel has the correlation number of the call that launched it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

TraceEvent = dict[str, Any]
MODULE = "compile_explorer.module"
"""The category of a module's range. Its `args` hold the path."""
_BACKWARD = "autograd::engine::evaluate_function"
_LAUNCHES = ("cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver")
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


@dataclass(frozen=True)
class Cost:
    """What a module and everything that it calls take of one step, backward included."""

    host_ms: float
    """Time in Python and on the processor. With a GPU, that is mostly launching kernels."""
    device_ms: float | None
    """Time that the GPU worked for it; None if there is no GPU, or torch cannot trace it."""
    kernels: float | None
    calls: float

    @property
    def ms(self) -> float:
        """The GPU's time if there is one, or else the host's."""
        return self.host_ms if self.device_ms is None else self.device_ms


@dataclass(frozen=True)
class _Owner:
    path: str
    charged: frozenset[str]
    """It, and the modules that it runs in."""


def has_kernels(events: Sequence[TraceEvent]) -> bool:
    return any(event.get("cat") == "kernel" for event in events)


def costs(
    events: Sequence[TraceEvent], window: TraceEvent, steps: int, ancestors: Mapping[str, Sequence[str]]
) -> tuple[dict[str, Cost], list[TraceEvent]]:
    """The cost of each module during `window`, and ranges that name its backward operations."""
    spans = [
        event
        for event in events
        if event.get("cat") in (MODULE, "cpu_op", *_LAUNCHES)
        and event.get("ph") == "X"
        and window["ts"] <= event["ts"] <= _end(window)
    ]
    called = {span["args"]["path"] for span in spans if span["cat"] == MODULE}
    host_us: dict[str, float] = defaultdict(float)
    calls: dict[str, int] = defaultdict(int)
    owners: dict[int, _Owner | None] = {}
    in_backward: set[int] = set()
    forward_owners: dict[int, _Owner | None] = {}
    launchers: dict[int, _Owner] = {}
    backward_ranges = []

    for span, parent in _with_parents(spans):
        outer, arguments = owners.get(id(parent)), span.get("args", {})
        owner, number = outer, arguments.get("Sequence number")
        if id(parent) in in_backward:
            in_backward.add(id(span))
        if span["cat"] == MODULE:
            path = arguments["path"]
            # A shared module is charged to its caller, and a checkpoint's recomputation to its own place.
            follows_caller = outer is not None and id(span) not in in_backward
            above = {p for p in ancestors[path] if not (follows_caller and p in called)}
            owner = _Owner(
                path, frozenset({path, *above, *(outer.charged if outer and follows_caller else ())})
            )
            calls[path] += 1
        elif id(span) in in_backward:
            pass
        elif span["name"].startswith(_BACKWARD):
            in_backward.add(id(span))
            if owner := forward_owners.get(number) or outer:
                place = {key: span[key] for key in ("ph", "pid", "tid", "ts", "dur")}
                backward_ranges.append(
                    place | {"cat": MODULE + ".backward", "name": f"{owner.path or '@root'} backward"}
                )
        elif number is not None:
            # The number moves on once an operation has made a node, so the last to have it is the one.
            forward_owners[number] = owner
        owners[id(span)] = owner
        now, before = (o.charged if o else frozenset() for o in (owner, outer))
        for path in now ^ before:
            host_us[path] += span["dur"] if path in now else -span["dur"]
        if owner and span["cat"] in _LAUNCHES and "correlation" in arguments:
            launchers[arguments["correlation"]] = owner

    device_us: dict[str, float] = defaultdict(float)
    kernels: dict[str, int] = defaultdict(int)
    for event in events:
        if event.get("cat") in _DEVICE_WORK and (owner := launchers.get(event["args"].get("correlation"))):
            for path in owner.charged:
                device_us[path] += event["dur"]
                kernels[path] += event["cat"] == "kernel"

    on_device = has_kernels(events)
    found = {
        path: Cost(
            host_ms=host_us[path] / 1000 / steps,
            device_ms=device_us[path] / 1000 / steps if on_device else None,
            kernels=kernels[path] / steps if on_device else None,
            calls=calls[path] / steps,
        )
        for path in ancestors
        if path in host_us
    }
    return found, backward_ranges


def _with_parents(spans: Sequence[TraceEvent]) -> Iterator[tuple[TraceEvent, TraceEvent | None]]:
    """In order of time, each with the span of its thread that it lies in."""
    stacks: dict[Any, list[TraceEvent]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        stack = stacks[span["pid"], span["tid"]]
        # By its middle, since neighbours' ends are rounded.
        while stack and _end(stack[-1]) < span["ts"] + span["dur"] / 2:
            stack.pop()
        yield span, stack[-1] if stack else None
        stack.append(span)


def _end(span: TraceEvent) -> float:
    return float(span["ts"] + span["dur"])
