"""torchtune: each attention layer, and the loss."""

import os

from compile_explorer.formats.validation import unquoted_boolean
from compile_explorer.plans.plan import Plan
from compile_explorer.recipes.entries import entry, keys_of
from compile_explorer.recipes.sections import Keys, Reading
from compile_explorer.structure.layers import layers_if_declared
from compile_explorer.structure.selector_syntax import Selector
from compile_explorer.structure.tree import ModuleTree, Node

_LAYER_CLASSES = {"TransformerSelfAttentionLayer", "TransformerCrossAttentionLayer"}
_NOT_HONOURED = {"optimizer_step": "the optimizer's step", "scale_grads": "the scaling of gradients"}


class _Compile(Keys):
    model: bool = True
    loss: bool = True
    optimizer_step: bool = False
    scale_grads: bool = False
    """On by default in torchtune. Only what a file asks for gets a notice."""


class _Switch(Keys):
    compile: bool = False


def read(reading: Reading) -> Plan:
    section = reading.named("compile", _Compile.model_fields)
    if section and not section.location and not _holds_only_switches(reading):
        section = None
        reading.note_misspelt(["compile"])
    if section is None:
        reading.note_missing("'compile' key")
        return Plan()
    if reading.holds_keys(section):
        keys = reading.validate(_Compile, reading.entries(section, _Compile.model_fields))
    else:
        is_on = reading.validate(_Switch, {"compile": reading.plain(section)}).compile
        keys = _Compile(model=is_on, loss=is_on)
    reading.notices.extend(
        f"compile.{key} is not used: a plan compiles modules and the loss, so {what} stays eager."
        for key, what in _NOT_HONOURED.items()
        if getattr(keys, key)
    )
    plan, backend = Plan(), os.environ.get("TORCH_COMPILE_BACKEND", "inductor")
    dynamo = {"capture_scalar_outputs": True} if keys.model else None
    if keys.model:
        plan = plan.compile(_layers(reading.tree), backend=backend, dynamo=dynamo)
    return plan.compile_functions(backend=backend, dynamo=dynamo) if keys.loss else plan


def _holds_only_switches(reading: Reading) -> bool:
    """A whole configuration has a `model` and a `loss` too."""
    keys = keys_of(reading.config, _Compile.model_fields)
    return bool(keys) and all(isinstance(unquoted_boolean(entry(reading.config, key)), bool) for key in keys)


def _layers(tree: ModuleTree | None) -> Selector:
    """torchtune finds the layers of its own models by class. Any other model declares them."""
    if tree is None:
        return "@layers"
    top = tree.root.inner
    if _is_instance(top, {"DeepFusionModel"}):
        top = top.children["decoder"]
    layers = [node for node in top.walk() if _is_instance(node, _LAYER_CLASSES)]
    declared = {layer.inner for layer in layers_if_declared(tree, tree.root)}
    return [node.path for node in layers] if layers and set(layers) != declared else "@layers"


def _is_instance(node: Node, class_names: set[str]) -> bool:
    return any(cls.__name__ in class_names for cls in type(node.module).__mro__)
