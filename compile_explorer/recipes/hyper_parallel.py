"""hyper-parallel: the decoder layers that the model declares."""

from collections.abc import Mapping

from compile_explorer.plans.plan import Plan
from compile_explorer.recipes.entries import is_record
from compile_explorer.recipes.nemo_automodel import CompileSection
from compile_explorer.recipes.sections import Reading

_TAKEN_OVER = {
    "use_joint_graph": "another compiler takes over",
    "validate_placement": "a run that validates placement compiles nothing",
}


class _Compile(CompileSection):
    enabled: bool = True
    use_joint_graph: bool = False
    validate_placement: bool = False


def read(reading: Reading) -> Plan:
    if reading.config is None:
        return Plan()
    section = reading.named("compile", _Compile.model_fields)
    if section is None:
        reading.note_missing("'compile' section")
        return Plan()
    if reading.holds_keys(section):
        entries = reading.entries(section, _Compile.model_fields)
        if is_record(section.value) and not isinstance(section.value, Mapping):
            entries.setdefault("enabled", False)  # Only a mapping turns compilation on by being there.
    else:
        entries = {"enabled": reading.plain(section) or False}
    # The trainer keeps this switch outside the compile section.
    if switch := reading.outermost(lambda s: s.location[-1:] == ("validate_placement",), _TAKEN_OVER):
        entries.setdefault("validate_placement", reading.plain(switch))
    keys = reading.validate(_Compile, entries)
    if not keys.enabled:
        return Plan()
    for key, reason in _TAKEN_OVER.items():
        if getattr(keys, key):
            reading.notices.append(
                f"{key} is on: {reason}, so the plan is eager. Turn it off to try the layers."
            )
            return Plan()
    return Plan().compile(
        "@layers", **reading.settings(keys), recompile_limit=keys.dynamo_cache_size_limit, on_error="raise"
    )
