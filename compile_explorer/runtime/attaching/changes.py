"""What has been done to a model since its plan was applied, where that keeps calls from reaching a region."""

from dataclasses import replace
from functools import cached_property

from torch import nn

from compile_explorer.runtime.attaching.attachment import Attachment
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.torch_private import modules as private

_APPLY_AGAIN = "If it stays so, apply the plan again."
_SWAPPED = f"It was replaced by another module, or removed, after the plan was applied. {_APPLY_AGAIN}"
BYPASSED = f"Its forward was replaced after the plan was applied. {_APPLY_AGAIN}"
_WRAPPED = "Its forward was replaced by a wrapper, and no call has come through that yet."


class Changes:
    """For one reading of the status."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def applied_to(self, status: RegionStatus, attachment: Attachment | None) -> RegionStatus:
        if attachment is None or not attachment.is_on:
            return status
        if self._module_at(status.path) is not attachment.module:
            if attachment.module not in self._modules:
                return replace(status, state="pending", reason=_SWAPPED, cause=None)
            moved = f"It is now at {self._modules[attachment.module]!r}. What has taken its place is not compiled."
            status = replace(status, notes=(*status.notes, moved))
        reach = attachment.reach
        if reach == "bypassed":
            return replace(status, state="pending", reason=BYPASSED, cause=None)
        return replace(status, reason=f"{status.reason} {_WRAPPED}".strip()) if reach == "wrapped" else status

    def _module_at(self, path: str) -> nn.Module | None:
        module: nn.Module | None = private.without_compile_wrapper(self._model)
        for name in path.split(".") if path else ():
            module = None if module is None else private.child(module, name)
        return module

    @cached_property
    def _modules(self) -> dict[nn.Module, str]:
        return {module: path for path, module in self._model.named_modules()}
