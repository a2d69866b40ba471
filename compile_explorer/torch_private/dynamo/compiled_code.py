"""What Dynamo made of one frame: new bytecode, and the guards that say when it may run."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

from torch._dynamo.guards import DeletedGuardManagerWrapper, get_guard_fail_reason_helper
from torch._dynamo.types import ConvertFrameReturn

Locals = dict[str, Any]


class CompiledCode:
    def __init__(self, converted: ConvertFrameReturn) -> None:
        self.converted = converted
        self.guarded = cast(Any, converted.guarded_code)
        self.guards: Any = self.guarded.guard_manager

    @property
    def guard_scope(self) -> dict[str, Any]:
        """The globals in which Dynamo's expressions for a value can be evaluated, given the locals as `L`."""
        return {**self.guards.closure_vars, "G": self.guards.global_scope["G"]}

    def evaluate(self, expression: str, frame_locals: Locals) -> Any:
        """One of Dynamo's own, such as that for a graph's input."""
        return eval(expression, self.guard_scope | {"L": frame_locals})

    def add_guard(self, holds: Callable[[Locals], bool]) -> None:
        """It runs before Dynamo's guards on values. The garbage collector cannot see what it refers to."""
        self.guards.root.add_lambda_guard(holds, ["compile_explorer's own guard"], None)

    def holds(self, frame_locals: Locals) -> bool:
        return bool(self.guards.root.check(frame_locals))

    def failed_guard(self, frame_locals: Locals) -> str:
        return get_guard_fail_reason_helper(self.guards, frame_locals, self.guarded.compile_id, None)

    def for_one_call(self) -> ConvertFrameReturn:
        """An answer to Dynamo that runs this code without putting it into Dynamo's cache a second time."""
        never = DeletedGuardManagerWrapper("It served one call, in which another thread hid it.")
        never.root.add_false_match_guard([never.invalidation_reason], None)
        guarded = dataclasses.replace(self.guarded, guard_manager=never)
        return dataclasses.replace(self.converted, guarded_code=guarded)
