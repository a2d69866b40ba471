"""NeMo Automodel's `compile:` section: the whole model, with static shapes."""

from compile_explorer.plans.plan import Plan
from compile_explorer.recipes.entries import is_record, keys_of
from compile_explorer.recipes.sections import Backend, Count, Keys, Options, Reading, Section

SECTION = "compile"


class _Compile(Keys):
    enabled: bool = False
    backend: Backend = "auto"
    mode: str = "default"
    options: Options | None = None
    fullgraph: bool = False
    dynamic: bool | None = False
    dynamo_cache_size_limit: Count = 256


KNOWN = tuple(_Compile.model_fields)


def find(reading: Reading) -> Section | None:
    """Other NeMo recipes have a bare `compile: true` for other things."""
    found = reading.outermost(lambda s: s.location[-1:] == (SECTION,) and _may_be_it(s), [SECTION])
    is_bare = "enabled" in keys_of(reading.config, KNOWN) and reading.is_bare_section(KNOWN)
    return found or (Section((), reading.config) if is_bare else None)


def read(reading: Reading, section: Section) -> Plan:
    reading.note_unindented(section, KNOWN)
    entries = reading.entries(section, KNOWN)
    keys = reading.validate(_Compile, entries)
    if keys.options and keys.mode.lower() != "default":
        raise reading.error(f"'options' cannot go with mode={keys.mode!r:.80}. Remove one of them.")
    if not keys.enabled:
        if entries and "enabled" not in entries:
            reading.note_missing("'enabled: true' in its 'compile' section")
        return Plan()
    return Plan.full(
        backend=keys.backend,
        mode=reading.mode_for(keys.backend, "mode", keys.mode),
        options=keys.options,
        fullgraph=keys.fullgraph,
        dynamic=keys.dynamic,
        recompile_limit=keys.dynamo_cache_size_limit,
    )


def _may_be_it(section: Section) -> bool:
    is_reference = isinstance(section.value, str) and "${" in section.value
    return is_record(section.value) or is_reference or (section.value is None and len(section.location) == 1)
