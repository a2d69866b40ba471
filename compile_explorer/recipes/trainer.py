"""transformers' Trainer, which hands its backend and mode to Accelerate."""

from typing import Any

import torch

from compile_explorer.formats.validation import unquoted_boolean
from compile_explorer.plans.plan import Plan
from compile_explorer.recipes import accelerate
from compile_explorer.recipes.sections import Keys, Reading, Section

_SWITCH = "torch_compile"
_OLDER_BACKEND = "torchdynamo"


class _Arguments(Keys):
    torch_compile: bool = False
    torch_compile_backend: str | None = None
    torch_compile_mode: str | None = None


_KNOWN = (*_Arguments.model_fields, _OLDER_BACKEND)


def read(reading: Reading) -> Plan:
    section = reading.with_prefix((_SWITCH, _OLDER_BACKEND), _KNOWN)
    entries = reading.entries(section, _KNOWN, _SWITCH) if section else {}
    reading.note_misspelt([name for name in _Arguments.model_fields if name not in entries])
    if section and (older := reading.value(section, _OLDER_BACKEND)):
        entries["torch_compile_backend"] = older
    if entries.get("torch_compile_backend") is False:  # YAML reads a bare no as false.
        entries["torch_compile_backend"] = "no"
    keys = reading.validate(_Arguments, entries)
    given: dict[str, Any] = {}
    if keys.torch_compile or keys.torch_compile_backend or keys.torch_compile_mode:
        given["dynamo_backend"] = (keys.torch_compile_backend or "inductor").lower()
        if keys.torch_compile_mode:
            given["dynamo_mode"] = keys.torch_compile_mode
        if given["dynamo_backend"] == "neuron":
            given["dynamo_use_dynamic"] = False
    # What Trainer leaves open comes from the environment, even with torch_compile off.
    plan = accelerate.plan_for(reading, accelerate.with_environment(reading, given), "torch_compile_mode")
    if section is None:
        reading.note_missing(f"{_SWITCH!r} key", is_eager=not plan.rules)
    elif plan.rules and _turns_tf32_on(reading, section):
        accelerate.note_tf32(reading, "With these arguments, Trainer")
    return plan


def _turns_tf32_on(reading: Reading, section: Section) -> bool:
    if not torch.cuda.is_available():
        return False
    tf32, fp16, use_cpu = (
        unquoted_boolean(reading.value(section, key)) for key in ("tf32", "fp16", "use_cpu")
    )
    return not use_cpu and (not fp16 if tf32 is None else bool(tf32))
