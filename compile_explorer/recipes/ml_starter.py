"""ml-starter: one switch for the whole model, and one for plain functions."""

from compile_explorer.plans.plan import Plan
from compile_explorer.recipes.sections import Backend, Keys, Reading

_MODEL_MODE, _FUNC_MODE = "max-autotune", "reduce-overhead"
_VARIABLES = {"model": "COMPILE_MODEL", "func": "COMPILE_FUNC"}


class _Compiler(Keys):
    model: bool = False
    func: bool = False
    fullgraph: bool = False
    dynamic: bool | None = False
    backend: Backend = "auto"
    model_mode: str | None = _MODEL_MODE
    func_mode: str | None = _FUNC_MODE


def read(reading: Reading) -> Plan:
    section = reading.named("compiler", _Compiler.model_fields)
    entries = reading.entries(section, _Compiler.model_fields) if section else {}
    keys = reading.validate(_Compiler, reading.environment(_Compiler, _VARIABLES, entries) | entries)
    if section is None:
        reading.note_missing("'compiler' section", is_eager=not (keys.model or keys.func))
    shared = {"backend": keys.backend, "fullgraph": keys.fullgraph, "dynamic": keys.dynamic}
    plan = Plan()
    if keys.model:
        mode = reading.mode_for(keys.backend, "model_mode", keys.model_mode, _MODEL_MODE)
        plan = Plan.full(mode=mode, **shared)
    if keys.func:
        mode = reading.mode_for(keys.backend, "func_mode", keys.func_mode, _FUNC_MODE)
        plan = plan.compile_functions(mode=mode, **shared)
    return plan
