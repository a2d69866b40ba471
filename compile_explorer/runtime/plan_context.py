"""What the regions of one plan share."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from compile_explorer.plans.plan import Plan
from compile_explorer.runtime.backends import choose_backend
from compile_explorer.runtime.shipping.loaded_file import LoadedFile
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.runtime.weight_copies import WeightCopies
from compile_explorer.torch_private import support

Watcher = Callable[[RegionStatus, bool], None]
_log = logging.getLogger("compile_explorer")


class PlanContext:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.broken_frames: dict[Any, Any] = {}
        """The `BrokenFrames` of each entry."""
        self.watchers: list[Watcher] = []
        self.compilations = 0
        self.loaded_file: LoadedFile | None = None
        self.freezes: list[None] = []
        """One for each open `frozen()`, in any thread."""
        self.weight_copies = WeightCopies()
        self.choose_backend = cache(choose_backend)
        self.switched_off = support.switched_off()
        self._logged: set[str] = set()

    def why_off(self, optimisation: str) -> str | None:
        """The environment counts as it was when the plan was applied."""
        return support.why_off(optimisation, self.switched_off)

    def try_remedies(self) -> None:
        """Traces each new break that a setting might mend, once. That takes about as long as its first trace."""
        for entry, broken in list(self.broken_frames.items()):
            broken.try_settings(entry.breaks)

    def log_once(self, reason: str, message: str) -> None:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if reason not in self._logged and not (is_distributed and torch.distributed.get_rank()):
            self._logged.add(reason)
            _log.warning("%s %s", message, reason)
