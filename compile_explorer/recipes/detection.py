"""Telling which system a configuration was written for."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from compile_explorer.errors import ExplorerWarning, RecipeError
from compile_explorer.formats.saved_file import format_of
from compile_explorer.plans.plan import Plan
from compile_explorer.recipes.loading import SYSTEMS, Toml, known_system, plan_of
from compile_explorer.recipes.near_misses import NearMiss
from compile_explorer.recipes.sections import Reading, inner_sections
from compile_explorer.structure.tree import ModuleTree

# These systems give one key different meanings, so the rest of the configuration has to tell them apart.
_SHARING = {
    "compile": {"nemo", "hyper-parallel", "torchtitan", "torchtune"},
    "torch_compile": {"trainer", "longlive"},
}
_OWN_KEYS = {
    "trainer": {
        *("output_dir", "per_device_train_batch_size", "per_device_eval_batch_size", "num_train_epochs"),
        *(
            "learning_rate",
            "lr_scheduler_type",
            "logging_steps",
            "save_strategy",
            "eval_strategy",
            "report_to",
        ),
    },
    "longlive": {"generator_ckpt", "num_frame_per_block", "image_or_video_shape", "num_output_frames"},
    "nemo": {"step_scheduler", "dist_env"},
    "hyper-parallel": {"plan_overrides", "validate_placement"},
    "torchtitan": {"dump_folder", "flavor", "data_parallel_shard_degree", "tensor_parallel_degree"},
    "torchtune": {"_component_"},
}
_PACKAGES = {"nemo": "nemo", "nemo_automodel": "nemo", "hyper_parallel": "hyper-parallel"}
"""The first name in a `_target_`."""
_SECTION_NAMES = {*_SHARING, "compiler"}


@dataclass(frozen=True)
class _Attempt:
    reading: Reading
    plan: Plan | None = None
    problem: str | None = None

    @property
    def compiles(self) -> bool:
        return self.plan not in (None, Plan())


def is_own_file(data: Any) -> bool:
    """Whether this package saved it."""
    return format_of(data).startswith("compile_explorer.")


def system_of(config: Any, tree: ModuleTree | None, named: str | None = None) -> str:
    """The one system whose compile section `config` holds; with `named`, that system or an error."""
    names = SYSTEMS if named is None else [known_system(named)]
    if config is None or (isinstance(config, Mapping | list) and not config):
        raise RecipeError("This configuration holds no keys, so it has no compile section.")
    signed = set() if named else _signed_by(config)
    for rivals in _SHARING.values():
        if rivals & signed:
            names = [name for name in names if name in signed or name not in rivals]
    attempts = [_attempt(Reading(name, config, tree, is_whole=bool(signed))) for name in names]
    if named and attempts[0].compiles:  # The environment may supply what the configuration lacks.
        return names[0]
    found = [attempt for attempt in attempts if attempt.plan is not None and not attempt.reading.lacks]
    # A section that one system can read is no mistake, whatever the others that use its key make of it.
    read = _with_rivals({attempt.reading.system for attempt in found})
    problems = [a.problem for a in attempts if a.problem and a.reading.system not in read]
    slips = _slips(attempts, is_anything_found=bool(found), is_named=bool(named))
    compiling = {attempt.reading.system for attempt in found if attempt.compiles}
    if not compiling:
        # A mistyped section outweighs another system's key that happens to be false.
        if found and not problems and not slips:
            return max(found, key=lambda attempt: attempt.reading.system in signed).reading.system
        raise RecipeError(_why_not(attempts, problems, slips))
    meant = _with_rivals(compiling)
    chosen, *others = [attempt.reading for attempt in found if attempt.reading.system in meant]
    if others:
        fitting = ", ".join(reading.system for reading in (chosen, *others))
        raise RecipeError(f"This configuration fits several systems: {fitting}. Name yours.")
    for slip in slips:
        if slip not in chosen.near_misses:  # Loading tells of those.
            warnings.warn(slip.notice, ExplorerWarning, stacklevel=2)
    return chosen.system


def _with_rivals(systems: set[str]) -> set[str]:
    return systems.union(*(rivals for rivals in _SHARING.values() if rivals & systems))


def _signed_by(config: Any) -> set[str]:
    """The systems that have left signs outside the compile section."""
    signed = {"torchtitan"} if isinstance(config, Toml) else set()
    for section in inner_sections(config):
        key = section.location[-1]
        signed.update(system for system, keys in _OWN_KEYS.items() if key in keys)
        if key == "_target_" and isinstance(section.value, str):
            signed.add(_PACKAGES.get(section.value.partition(".")[0], ""))
    return signed - {""}


def _attempt(reading: Reading) -> _Attempt:
    try:
        return _Attempt(reading, plan_of(reading))
    except RecipeError as error:
        return _Attempt(reading, problem=str(error))


def _slips(attempts: list[_Attempt], is_anything_found: bool, is_named: bool) -> list[NearMiss]:
    """One for each key. `compile` is no slip for `compiler`, nor are `vit` and `dit` likely ones for `jit`."""
    slips: dict[str, NearMiss] = {}
    for slip in (slip for attempt in attempts for slip in attempt.reading.near_misses):
        is_innocent = slip.location[-1] in _SECTION_NAMES or (is_anything_found and slip.meant == "jit")
        if is_named or not is_innocent:
            slips.setdefault(slip.location[-1], slip)
    return list(slips.values())


def _why_not(attempts: list[_Attempt], problems: list[str], slips: list[NearMiss]) -> str:
    if len(problems) > 1:
        problems = ["None of the systems can read this configuration.", *problems]
    if slips:
        return "\n".join([*(slip.notice for slip in slips), *problems])
    lacking: dict[str, list[str]] = {}
    for reading in (attempt.reading for attempt in attempts if attempt.reading.lacks):
        lacking.setdefault(reading.lacks[0], []).append(reading.system)
    lacks = ", ".join(f"no {what} ({', '.join(systems)})" for what, systems in lacking.items())
    return "\n".join(problems) or f"This configuration has {lacks}."
