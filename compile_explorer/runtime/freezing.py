"""`applied.frozen()`: every call of a region has to run graphs that exist."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from compile_explorer.errors import CompileError
from compile_explorer.runtime.plan_context import PlanContext
from compile_explorer.runtime.status import RegionStatus

FROZEN = "the plan is frozen"


@contextmanager
def frozen(context: PlanContext, status: Callable[[], Mapping[str, RegionStatus]]) -> Iterator[None]:
    _refuse_unreached(status())
    context.freezes.append(None)
    try:
        yield
    finally:
        context.freezes.pop()
    _refuse_unreached(status())


def not_compiled(name: str, what: str, why: str) -> CompileError:
    return CompileError(f"{name} {what}, but {FROZEN}. {why}".strip())


def _refuse_unreached(statuses: Mapping[str, RegionStatus]) -> None:
    """Calls that go round a region cannot raise, so this is asked on entering and on leaving."""
    for path, status in statuses.items():
        if status.state == "pending" and status.reason:
            raise not_compiled(repr(path) if path else "The model", "gets no calls", status.reason)
