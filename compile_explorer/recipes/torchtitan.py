"""torchtitan: each transformer block as one graph, and the loss."""

from typing import Annotated, Any

import pydantic

from compile_explorer.errors import did_you_mean
from compile_explorer.formats.validation import unquoted_boolean
from compile_explorer.plans.plan import Plan
from compile_explorer.recipes.entries import is_record
from compile_explorer.recipes.sections import Keys, Reading
from compile_explorer.structure.layers import layers_if_declared
from compile_explorer.structure.tree import ModuleTree

_COMPONENTS = ("model", "loss")
_OLDER = ("training", "compile")


def _split(names: Any) -> Any:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


class _Compile(Keys):
    enable: bool = False
    components: Annotated[tuple[str, ...], pydantic.BeforeValidator(_split)] = _COMPONENTS
    backend: str = "inductor"
    enable_async_tensor_parallel: bool = False


def read(reading: Reading) -> Plan:
    section = reading.named("compile", _Compile.model_fields)
    older = reading.outermost(lambda s: s.location[-2:] == _OLDER and not is_record(s.value), _OLDER)
    if older and section and section.location == older.location:
        return _plan(reading, reading.validate(_Compile, {"enable": reading.plain(older)}), {})
    if section is None or not reading.holds_keys(section):  # A bare `compile: true` is another system's.
        reading.note_missing("'compile' section")
        return Plan()
    entries = reading.entries(section, _Compile.model_fields)
    keys = reading.validate(_Compile, entries)
    if entries and "enable" not in entries:
        reading.note_missing("'enable = true' in its 'compile' section")
    if older and unquoted_boolean(reading.plain(older)):
        reading.notices.append("training.compile is not used, since the 'compile' section replaces it.")
    return _plan(reading, keys, {"capture_scalar_outputs": True})


def _is_from_0_3(keys: _Compile) -> bool:
    """That release moved this key here, and replaced TOML by objects, which have all their keys."""
    return "enable_async_tensor_parallel" in keys.model_fields_set


def _plan(reading: Reading, keys: _Compile, dynamo: dict[str, bool]) -> Plan:
    plan = Plan()
    if not keys.enable:
        return plan
    reading.notices.extend(
        f"The component {name!r:.80} is not used. {did_you_mean(name, _COMPONENTS)}"
        for name in keys.components
        if name not in _COMPONENTS
    )
    if keys.enable_async_tensor_parallel:
        reading.notices.append("enable_async_tensor_parallel is not used: a plan does not shard the model.")
    if "model" in keys.components:
        plan = plan.compile(_blocks(reading.tree), backend=keys.backend, fullgraph=True, dynamo=dynamo)
        if reading.tree and not _is_from_0_3(keys) and (experts := _experts(reading.tree)):
            plan = plan.eager(experts)
    return plan.compile_functions(backend=keys.backend) if "loss" in keys.components else plan


def _blocks(tree: ModuleTree | None) -> str:
    is_flux = tree is not None and {"double_blocks", "single_blocks"} <= tree.root.inner.children.keys()
    return "double_blocks, single_blocks" if is_flux else "@layers"


def _experts(tree: ModuleTree) -> list[str]:
    """Before 0.3, torchtitan compiles its own mixture-of-experts blocks part by part, around these."""
    blocks = (layer.inner for layer in layers_if_declared(tree, tree.root))
    return sorted(
        part.children["experts"].path
        for block in blocks
        if getattr(block.module, "moe_enabled", False)
        for part in block.children.values()
        if "experts" in part.children
    )
