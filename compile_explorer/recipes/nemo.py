"""NVIDIA NeMo: selected modules, compiled by torch or by Thunder."""

from collections.abc import Mapping
from typing import Any

from compile_explorer.errors import did_you_mean
from compile_explorer.formats.validation import Count
from compile_explorer.plans.plan import Plan
from compile_explorer.recipes import nemo_automodel
from compile_explorer.recipes.entries import entry, is_list, keys_of
from compile_explorer.recipes.nemo_selectors import translate
from compile_explorer.recipes.sections import CompileKeys, Keys, Reading, Section, levels


class _Selected(Keys):
    module_selector: str = ""
    apply_pre_wrap: bool = True


class _Torch(_Selected):
    kwargs: dict[str, Any] | None = None


class _Thunder(_Selected):
    profile: bool = False


class _Older(_Selected):
    use_torch: bool = False
    torch_kwargs: dict[str, Any] | None = None
    use_thunder: bool = False
    profile_thunder: bool = False


class _TorchKeywords(CompileKeys):
    disable: bool = False
    recompile_limit: Count | None = None
    name: Any = None
    isolate_recompiles: Any = None
    shapes_spec: Any = None


_FORMS: dict[str, type[_Selected]] = {
    "TorchCompileConfig": _Torch,
    "ThunderConfig": _Thunder,
    "JitConfig": _Older,
}
_KNOWN = {"_target_", *(name for form in _FORMS.values() for name in form.model_fields)}
_OLDER_ONLY = _Older.model_fields.keys() - _Selected.model_fields.keys()
_SECTION_NAMES = ("jit", "jit_config")


def read(reading: Reading) -> Plan:
    sections = _sections(reading)
    if not sections and (automodel := nemo_automodel.read(reading)) is not None:
        return automodel
    if sections is None:
        reading.note_misspelt([nemo_automodel.SECTION, *_SECTION_NAMES])
        reading.note_missing(
            "'compile' section or 'enable_compile', nor one with 'module_selector' or NeMo's '_target_'"
        )
    plan = Plan()
    for section in sections or ():
        keys = _read_form(reading, section)
        settings = _settings(reading, keys)
        if settings is None:
            continue
        plan = plan.compile(translate(reading, keys.module_selector), **settings)
        if not keys.apply_pre_wrap:
            reading.notices.append(
                "apply_pre_wrap=False is not used: regions lie inside DDP and FSDP wrappers, "
                "whether you call ce.apply before or after wrapping."
            )
    return plan


def _sections(reading: Reading) -> list[Section] | None:
    """NeMo takes one configuration or a list of them, wherever the recipe puts it. None if there is no trace of one."""
    if reading.config is None:
        return []
    is_switched_off = False
    for level in levels(reading.config, [*_KNOWN, *_SECTION_NAMES]):
        found = [s for s in level if _is_marked(s.value) or (s.location and s.location[-1] in _SECTION_NAMES)]
        for section in found:
            reading.note_unindented(section, _KNOWN)
        if members := [member for section in found for member in _members(section)]:
            return members
        is_switched_off |= bool(found)  # Some other `jit: false` must not hide a section further down.
    if is_switched_off:
        return []
    is_target_alone = keys_of(reading.config) == ["_target_"]
    if is_list(reading.config) or is_target_alone or reading.is_bare_section(_KNOWN - {"_target_"}):
        return _members(reading.top)
    return None


def _members(section: Section) -> list[Section]:
    if is_list(section.value):
        members = [Section((*section.location, str(i)), value) for i, value in enumerate(section.value)]
    else:
        members = [section]
    return [member for member in members if member.value is not None and member.value is not False]


def _is_marked(value: Any) -> bool:
    """`kwargs` and `profile` are too common in training configurations to mark a section."""
    marks = {"module_selector", "apply_pre_wrap", *_OLDER_ONLY}
    return _class_name(value) in _FORMS or not marks.isdisjoint(keys_of(value, _KNOWN))


def _class_name(value: Any) -> str:
    if "_target_" in keys_of(value, _KNOWN):
        target = entry(value, "_target_")
        return str(getattr(target, "__name__", target)).strip().rpartition(".")[2]
    return "" if isinstance(value, Mapping) or type(value).__name__ not in _FORMS else type(value).__name__


def _read_form(reading: Reading, section: Section) -> _Selected:
    if holder := next((name for name in _SECTION_NAMES if name in keys_of(section.value)), None):
        # Only such a key makes what holds the section look like the section.
        stray = next((key for key in keys_of(section.value) if key in _KNOWN), "_target_")
        raise reading.error(f"{stray!r} stands beside {holder!r}. If it belongs in that section, indent it.")
    entries = reading.entries(section, _KNOWN)
    if type(selector := entries.get("module_selector")) is int:  # YAML reads the child 0 as a number.
        entries["module_selector"] = str(selector)
    name = _class_name(entries if "_target_" in entries else section.value)
    if name and name not in _FORMS:
        raise reading.error(
            f"The _target_ {name!r} is no compile configuration. {did_you_mean(name, _FORMS)}"
        )
    if not name:
        # The keys decide the form, so a mistyped one is compared with those of every form.
        if unknown := [key for key in entries if key not in _KNOWN and not key.startswith("_")]:
            raise reading.error(f"There is no key {unknown[0]!r:.80}. {did_you_mean(unknown[0], _KNOWN)}")
        is_older = not _OLDER_ONLY.isdisjoint(entries)
        name = "JitConfig" if is_older else "ThunderConfig" if "profile" in entries else "TorchCompileConfig"
    return reading.validate(_FORMS[name], entries)


def _settings(reading: Reading, keys: _Selected) -> dict[str, Any] | None:
    if isinstance(keys, _Torch):
        return _torch_settings(reading, keys.kwargs)
    if isinstance(keys, _Thunder):
        return {"backend": "thunder", "nvtx": keys.profile}
    assert isinstance(keys, _Older)
    if keys.use_torch and keys.use_thunder:
        raise reading.error("use_torch and use_thunder are both on. Turn one of them off.")
    for key, switch in (("torch_kwargs", "use_torch"), ("profile_thunder", "use_thunder")):
        if getattr(keys, key) and not getattr(keys, switch):
            reading.notices.append(f"{key} is not used, since {switch} is off.")
    if keys.use_thunder:
        return {"backend": "thunder", "nvtx": keys.profile_thunder}
    return _torch_settings(reading, keys.torch_kwargs) if keys.use_torch else None


def _torch_settings(reading: Reading, keywords: dict[str, Any] | None) -> dict[str, Any] | None:
    keys = reading.validate(_TorchKeywords, keywords or {})
    if keys.disable:
        return None
    reading.notices.extend(
        f"The keyword {name} is not used: a plan has no such setting."
        for name in ("name", "isolate_recompiles", "shapes_spec")
        if getattr(keys, name) is not None
    )
    return reading.settings(keys) | (
        {"recompile_limit": keys.recompile_limit} if keys.recompile_limit else {}
    )
