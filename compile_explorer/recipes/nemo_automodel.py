"""NeMo Automodel: the whole model by `compile:`, or each decoder layer by `distributed.enable_compile`."""

from dataclasses import replace
from typing import Self

import pydantic

from compile_explorer.formats.validation import Count
from compile_explorer.plans.plan import Plan
from compile_explorer.recipes.entries import is_record, keys_of
from compile_explorer.recipes.near_misses import NearMiss, misspelt
from compile_explorer.recipes.sections import CompileKeys, Keys, Reading, Section, levels

SECTION = "compile"
_SWITCH = "enable_compile"
_SHARDING_SECTIONS = ("distributed", "distributed_config", "fsdp")


class CompileSection(CompileKeys):
    """hyper-parallel has these keys too."""

    enabled: bool = False
    dynamic: bool | None = False
    dynamo_cache_size_limit: Count = 256

    @pydantic.model_validator(mode="after")
    def _mode_or_options(self) -> Self:
        if self.options and (self.mode or "default").lower() != "default":
            raise ValueError(f"'options' cannot go with mode={self.mode!r:.80}. Remove one of them.")
        return self


class _Sharding(Keys):
    """The keys of that section which bear on compiling."""

    strategy: str = "fsdp2"
    enable_compile: bool = False
    enable_async_tensor_parallel: bool = False
    tp_size: int = 1


_KNOWN = tuple(CompileSection.model_fields)


def read(reading: Reading) -> Plan | None:
    """None if the configuration has neither way to turn compiling on."""
    section, sharding = _find(reading), _find_sharding(reading)
    keys = _read_sharding(reading, sharding)
    if keys.enable_compile or keys.tp_size > 1:
        if keys.strategy.lower() != "fsdp2":
            raise reading.error(
                f"Automodel compiles layers only with the strategy 'fsdp2', not {keys.strategy!r:.80}. "
                "Use that, or the 'compile' section."
            )
        if section and _whole_model(replace(reading, notices=[], lacks=[]), section).rules:
            reading.notices.append("The 'compile' section is not used: with FSDP2, each layer compiles.")
        if keys.enable_async_tensor_parallel:
            reading.notices.append(
                "enable_async_tensor_parallel only compiles the layers here: a plan does not shard the model."
            )
        return Plan().compile("@layers")
    if section is None:
        if _SWITCH not in keys.model_fields_set:
            return None
        reading.note_misspelt([SECTION])
        return Plan()
    plan = _whole_model(reading, section)
    if plan.rules and "strategy" in keys.model_fields_set and keys.strategy.lower() == "fsdp2":
        reading.notices.append(
            "This plan compiles the whole model, as the 'compile' section asks. With FSDP2, Automodel 0.7 skips "
            f"that section, and compiles only by distributed.{_SWITCH}."
        )
    return plan


def _find(reading: Reading) -> Section | None:
    """Other NeMo recipes have a bare `compile: true` for other things."""
    found = reading.outermost(lambda s: s.location[-1:] == (SECTION,) and _may_be_it(s), [SECTION])
    is_bare = "enabled" in keys_of(reading.config, _KNOWN) and reading.is_bare_section(_KNOWN)
    return found or (reading.top if is_bare else None)


def _find_sharding(reading: Reading) -> Section | None:
    sections = [
        section for level in levels(reading.config, (*_SHARDING_SECTIONS, _SWITCH)) for section in level
    ]
    named = [
        s for s in sections if s.location and s.location[-1] in _SHARDING_SECTIONS and is_record(s.value)
    ]
    switches = [s for s in sections if _SWITCH in keys_of(s.value, [_SWITCH])]
    for section in switches:
        if section.location[-1] in _SHARDING_SECTIONS if section.location else not named:
            return section
    reading.note_misspelt([_SWITCH])
    for location in (section.location for section in switches):
        if not location:
            reading.near_misses.append(NearMiss((_SWITCH,), f"distributed.{_SWITCH}"))
        elif meant := misspelt(location[-1], _SHARDING_SECTIONS):
            reading.near_misses.append(NearMiss(location, meant))
    return named[0] if named else None


def _read_sharding(reading: Reading, section: Section | None) -> _Sharding:
    """Asynchronous tensor parallelism compiles the layers too. Without it, `tp_size` is not read."""
    if section is None:
        return _Sharding()
    entries = {key: reading.value(section, key) for key in _Sharding.model_fields if key != "tp_size"}
    if not isinstance(entries["strategy"], str):  # Other trainers keep a mapping there.
        del entries["strategy"]
    if reading.validate(_Sharding, entries).enable_async_tensor_parallel:
        entries["tp_size"] = reading.value(section, "tp_size")
    return reading.validate(_Sharding, entries)


def _whole_model(reading: Reading, section: Section) -> Plan:
    reading.note_unindented(section, _KNOWN)
    entries = reading.entries(section, _KNOWN)
    keys = reading.validate(CompileSection, entries)
    if not keys.enabled:
        if entries and "enabled" not in entries:
            reading.note_missing("'enabled: true' in its 'compile' section")
        return Plan()
    return Plan.full(
        **reading.settings(keys),
        recompile_limit=keys.dynamo_cache_size_limit,
        dynamo={"capture_scalar_outputs": True},
    )


def _may_be_it(section: Section) -> bool:
    is_reference = isinstance(section.value, str) and "${" in section.value
    return is_record(section.value) or is_reference or (section.value is None and len(section.location) == 1)
