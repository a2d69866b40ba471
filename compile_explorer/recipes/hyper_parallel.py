"""hyper-parallel: the decoder layers that the model declares."""

from collections.abc import Mapping

from compile_explorer.plans.plan import Plan
from compile_explorer.recipes.entries import is_record
from compile_explorer.recipes.sections import Backend, Count, Keys, Options, Reading

_TAKEN_OVER = {
    "use_joint_graph": "another compiler takes over",
    "validate_placement": "a run that validates placement compiles nothing",
}


class _Compile(Keys):
    enabled: bool = True
    backend: Backend = "auto"
    mode: str = "default"
    options: Options | None = None
    fullgraph: bool = False
    dynamic: bool | None = False
    dynamo_cache_size_limit: Count = 256
    use_joint_graph: bool = False
    validate_placement: bool = False


def read(reading: Reading) -> Plan:
    if reading.config is None:
        return Plan()
    section = reading.named("compile", _Compile.model_fields)
    if section is None:
        reading.note_missing("'compile' section")
        return Plan()
    if is_record(section.value) or is_record(reading.plain(section)):
        entries = reading.entries(section, _Compile.model_fields)
        if is_record(section.value) and not isinstance(section.value, Mapping):
            entries.setdefault("enabled", False)  # Only a mapping turns compilation on by being there.
    else:
        entries = {"enabled": reading.plain(section) or False}
    # The trainer keeps this switch outside the compile section.
    if switch := reading.outermost(lambda s: s.location[-1:] == ("validate_placement",), _TAKEN_OVER):
        entries.setdefault("validate_placement", reading.plain(switch))
    keys = reading.validate(_Compile, entries)
    if keys.options and keys.mode.lower() != "default":
        raise reading.error(f"'options' cannot go with mode={keys.mode!r}. Remove one of them.")
    if not keys.enabled:
        return Plan()
    for key, reason in _TAKEN_OVER.items():
        if getattr(keys, key):
            reading.notices.append(
                f"{key} is on: {reason}, so the plan is eager. Turn it off to try the layers."
            )
            return Plan()
    return Plan().compile(
        "@layers",
        backend=keys.backend,
        mode=reading.mode_for(keys.backend, "mode", keys.mode),
        options=keys.options,
        fullgraph=keys.fullgraph,
        dynamic=keys.dynamic,
        recompile_limit=keys.dynamo_cache_size_limit,
        on_error="raise",
    )
