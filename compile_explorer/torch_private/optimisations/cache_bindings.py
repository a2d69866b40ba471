"""The part of the cache view that runs in every call: picking a block's own items out of its KV cache.

A graph that was traced through the view reads `own.layers_…` where its source reads `cache.layers[i]`. One
guard checks all that the trace assumed, and sets those attributes on the call's record.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.dynamo import frames


class Write:
    """Dynamo replays a change to a list as `the_list[:] = items`. This takes that, and does the real write."""

    def __init__(self, container: Any, key: int, appends: bool) -> None:
        self._container, self._key, self._appends = container, key, appends

    def __setitem__(self, everything: slice, items: list[Any]) -> None:
        if self._appends:
            self._container.append(items[-1])
        else:
            self._container[self._key] = items[-1]


frames.never_compile(Write.__setitem__)


@dataclass
class Bindings:
    """Expressions over a frame's locals `L` and globals `G`, as Dynamo writes them for its own guards."""

    steps: dict[tuple[str | None, str], None] = field(default_factory=dict)
    """In order: an attribute and its value, or None and a condition."""

    def define(self, name: str, expression: str) -> None:
        self.steps[name, expression] = None

    def assume(self, condition: str) -> None:
        self.steps[None, condition] = None

    def guard(self, scope: dict[str, Any]) -> Callable[[dict[str, Any]], str | None]:
        """A function of the frame's locals that binds, or gives the first step that does not hold."""
        lines = ["def bind(L):", "  own = current.call", "  try:"]
        for name, expression in self.steps:
            lines.append(f"    step = {expression!r}")
            lines.append(
                f"    own.{name} = {expression}" if name else f"    if not ({expression}): return step"
            )
        # It runs before Dynamo's guards on types, so the cache may be anything.
        lines += ["  except (AttributeError, LookupError, TypeError):", "    return step"]
        scope = scope | {"current": current, "Write": Write}
        exec("\n".join(lines), scope)
        return scope["bind"]  # type: ignore[no-any-return]
