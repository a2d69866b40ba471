"""Hugging Face Accelerate: the whole model, or its repeated blocks and the rest."""

import os
from typing import Any

import torch

from compile_explorer.formats.validation import unquoted_boolean
from compile_explorer.plans.plan import Plan
from compile_explorer.recipes.entries import keys_of
from compile_explorer.recipes.sections import Keys, Options, Reading

_PREFIX = "dynamo_"
_LAUNCHER_KEYS = {"compute_environment", "distributed_type", "mixed_precision", "num_processes"}
_VARIABLES = {
    _PREFIX + name: f"ACCELERATE_DYNAMO_{name.upper()}"
    for name in ("backend", "mode", "use_fullgraph", "use_dynamic", "use_regional_compilation")
}


class _Dynamo(Keys):
    dynamo_backend: str = "no"
    dynamo_mode: str | None = None
    dynamo_use_fullgraph: bool = False
    dynamo_use_dynamic: bool | None = None
    dynamo_use_regional_compilation: bool = False
    dynamo_options: Options | None = None
    dynamo_disable: bool = False


# Files may leave the prefix out, and TorchDynamoPlugin also drops "use_" from two names.
_SPELLINGS = {
    spelling: name for name in _Dynamo.model_fields for spelling in (name, name.removeprefix(_PREFIX))
} | {f"{prefix}{name}": f"dynamo_use_{name}" for prefix in ("", _PREFIX) for name in ("fullgraph", "dynamic")}


def read(reading: Reading) -> Plan:
    in_file = _entries(reading)
    keys = with_environment(reading, in_file or {})
    plan = plan_for(reading, keys, "dynamo_mode", _uses_fsdp2(reading))
    if in_file is None:
        reading.note_missing("'dynamo_config' section", is_eager=not plan.rules)
    elif in_file and "dynamo_backend" not in keys.model_fields_set:
        reading.note_missing("'dynamo_backend'")
    if plan.rules and _turns_tf32_on(reading):
        note_tf32(reading, "With Dynamo on and no mixed precision, Accelerate")
    return plan


def with_environment(reading: Reading, given: dict[str, Any]) -> _Dynamo:
    entries = reading.environment(_Dynamo, _VARIABLES, given) | given
    if entries.get("dynamo_backend") is False:  # YAML reads a bare NO as false.
        entries["dynamo_backend"] = "no"
    return reading.validate(_Dynamo, entries)


def plan_for(reading: Reading, keys: _Dynamo, mode_key: str, uses_fsdp2: bool = False) -> Plan:
    backend = keys.dynamo_backend.lower()
    if backend in ("no", "false") or keys.dynamo_disable:
        return Plan()
    captures_scalars = uses_fsdp2 and keys.dynamo_use_regional_compilation
    return Plan().compile(
        "@repeated, @rest" if keys.dynamo_use_regional_compilation else "@root",
        backend=backend,
        mode=reading.mode_for(backend, mode_key, keys.dynamo_mode),
        options=keys.dynamo_options,
        fullgraph=keys.dynamo_use_fullgraph,
        dynamic=keys.dynamo_use_dynamic,
        dynamo={"capture_scalar_outputs": True} if captures_scalars else None,
    )


def note_tf32(reading: Reading, who: str) -> None:
    if torch.backends.cuda.matmul.fp32_precision != "tf32":
        reading.notices.append(
            f"{who} turns TF32 on for CUDA, and a plan does not. For its speed and its rounding, call "
            'torch.set_float32_matmul_precision("high").'
        )


def _uses_fsdp2(reading: Reading) -> bool:
    if str(reading.value(reading.top, "distributed_type")).upper() != "FSDP":
        return False
    fsdp = reading.outermost(lambda section: section.location == ("fsdp_config",), ["fsdp_config"])
    return fsdp is not None and str(reading.value(fsdp, "fsdp_version")) == "2"


def _turns_tf32_on(reading: Reading) -> bool:
    """A launcher's file may be meant for another machine. Of a bare section we only know this one."""
    precision, use_cpu = (reading.value(reading.top, key) for key in ("mixed_precision", "use_cpu"))
    if unquoted_boolean(use_cpu) is True or (precision is None and not torch.cuda.is_available()):
        return False
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") if precision is None else precision
    return unquoted_boolean(precision) is False


def _entries(reading: Reading) -> dict[str, Any] | None:
    """What the configuration sets, under the names that `accelerate config` writes."""
    top = set(keys_of(reading.config))
    # Older files keep dynamo_backend among the launcher's other keys.
    is_old_file = "dynamo_backend" in top and "dynamo_config" not in top and bool(_LAUNCHER_KEYS & top)
    section = reading.top if is_old_file else reading.named("dynamo_config", _SPELLINGS)
    if section is None:
        return None
    entries: dict[str, Any] = {}
    for spelling, value in reading.entries(section, _SPELLINGS, _PREFIX if is_old_file else "").items():
        name = _SPELLINGS.get(spelling, spelling)
        if value is not None and entries.setdefault(name, value) != value:
            raise reading.error(f"{name!r} is given twice, once as {spelling!r}. Keep one of them.")
    return entries
