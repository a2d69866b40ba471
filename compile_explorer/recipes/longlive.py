"""NVIDIA LongLive: a whole model or a function, falling back to eager."""

from typing import Any

from compile_explorer.plans.plan import Plan
from compile_explorer.recipes.entries import keys_of
from compile_explorer.recipes.sections import Backend, Keys, Options, Reading

_SWITCH = "torch_compile"
_MODE = "max-autotune-no-cudagraphs"
_NOT_HONOURED = {
    "torch_compile_min_samples": "ce.measure gives the number of steps after which compiling pays",
    "torch_compile_target": "the plan compiles the model that you apply it to",
}


class _TorchCompile(Keys):
    torch_compile: bool = False
    torch_compile_backend: Backend = "inductor"
    torch_compile_mode: str | None = _MODE
    torch_compile_fullgraph: bool = False
    torch_compile_dynamic: bool | None = False
    torch_compile_options: Options | None = None
    torch_compile_suppress_errors: bool = True
    torch_compile_min_samples: Any = None
    torch_compile_target: Any = None


def read(reading: Reading) -> Plan:
    section = reading.with_prefix((_SWITCH,), _TorchCompile.model_fields)
    if not section and not keys_of(reading.config):
        return Plan()
    entries = reading.entries(section, _TorchCompile.model_fields, _SWITCH) if section else {}
    if _SWITCH not in entries:
        reading.note_misspelt([_SWITCH])
        reading.note_missing(f"{_SWITCH!r} key")
    elif str(entries[_SWITCH]).strip().lower() == "auto":
        entries[_SWITCH] = True
        reading.notices.append(
            f"{_SWITCH}='auto' is read as true, on any device and for any number of steps."
        )
    keys = reading.validate(_TorchCompile, entries)
    if not keys.torch_compile:
        return Plan()
    reading.notices.extend(
        f"{key} is not used: {reason}."
        for key, reason in _NOT_HONOURED.items()
        if key in keys.model_fields_set
    )
    mode = reading.mode_for(keys.torch_compile_backend, "torch_compile_mode", keys.torch_compile_mode, _MODE)
    if keys.torch_compile_options and mode and mode.lower() == _MODE:
        if "torch_compile_mode" in keys.model_fields_set:
            reading.notices.append("torch_compile_mode is not used, since torch_compile_options replaces it.")
        mode = None
    settings = {
        "backend": keys.torch_compile_backend,
        "mode": mode,
        "options": keys.torch_compile_options,
        "fullgraph": keys.torch_compile_fullgraph,
        "dynamic": keys.torch_compile_dynamic,
        "on_error": "fallback" if keys.torch_compile_suppress_errors else "raise",
    }
    return Plan.full(**settings).compile_functions(**settings)
