"""Slips outside a compile section, which would otherwise leave a plan quietly eager or on its defaults."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from compile_explorer.recipes.entries import Location, is_list, is_record

HOLD_MAPPINGS = ("options", "dynamo_options", "kwargs", "torch_kwargs")
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class NearMiss:
    location: Location
    meant: str

    @property
    def question(self) -> str:
        return f"It has {'.'.join(self.location)!r:.200}. Is that meant to be {self.meant!r}?"

    @property
    def notice(self) -> str:
        return f"A key of this configuration is not read. {self.question}"


def misspelt(key: str, names: Iterable[str]) -> str | None:
    """The name that `key` is one typo away from: a sign added, dropped, replaced or swapped, or its case."""
    folded = key.strip().lower().replace("-", "_")
    return next((name for name in names if key != name and _is_one_edit(folded, name)), None)


def could_be_ours(key: str, value: Any) -> bool:
    """Whether this value suits that key of a compile section. Training has its own `mode` and `backend`."""
    if is_record(value) or is_list(value):
        return key in HOLD_MAPPINGS
    if key in ("mode", "backend"):
        known = _MODES if key == "mode" else ("thunder", *torch.compiler.list_backends(()))
        return isinstance(value, str) and value.strip().lower() in known
    return value is not None and (key not in ("model", "loss") or isinstance(value, bool))


def _is_one_edit(a: str, b: str) -> bool:
    if abs(len(a) - len(b)) > 1:
        return False
    at = next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[at:], b[at:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])
