"""A pipeline, or any other object that holds modules, seen as a module whose children they are."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from compile_explorer.errors import ModelError
from compile_explorer.torch_private.modules import ComputedChildren

Model = Any
"""A module, or an object that holds modules."""

_LISTED = 12


class Pipeline(ComputedChildren):
    """It keeps nothing but its holder, so a component that is replaced later shows at once."""

    def __init__(self, holder: object) -> None:
        super().__init__()
        self.holder = holder

    def present_children(self) -> dict[str, nn.Module]:
        return {
            name: value if isinstance(value, nn.Module) else Pipeline(value)
            for name, value in _members(self.holder).items()
            if isinstance(value, nn.Module) or _is_collection_of_modules(value)
        }

    def in_words(self) -> str:
        return f"{type(self.holder).__name__} holds {', '.join(self.present_children()):.200}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and other.holder is self.holder

    def __hash__(self) -> int:
        return id(self.holder)


def as_module(model: Model) -> nn.Module:
    """`model` itself, or else its `Pipeline`. For anything else, an error that says what it has."""
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, type):
        raise ModelError(f"Got the class {model.__name__}; pass an instance of torch.nn.Module.")
    pipeline = Pipeline(model)
    is_mixed = isinstance(model, list | tuple) and not _is_collection_of_modules(model)
    if pipeline.present_children() and not is_mixed:
        return pipeline
    problem = f"Expected a torch.nn.Module or an object that holds some, but got a {type(model).__name__}."
    raise ModelError(f"{problem} {_remedy(model)}")


def as_given(module: Model) -> Model:
    """What the user knows it as."""
    return module.holder if isinstance(module, Pipeline) else module


def _members(holder: object) -> dict[str, Any]:
    """No property is read, since one may load or compute anything."""
    if isinstance(holder, Mapping):
        return {str(name): value for name, value in holder.items()}
    if isinstance(holder, list | tuple):
        return dict(zip(getattr(holder, "_fields", map(str, range(len(holder)))), holder, strict=True))
    state = object.__getstate__(holder) if hasattr(holder, "__slots__") else None
    slots = state[1] if isinstance(state, tuple) else {}
    return {**getattr(holder, "__dict__", {}), **slots}


def _is_collection_of_modules(value: object) -> bool:
    if not isinstance(value, list | tuple | dict) or not value:
        return False
    return all(isinstance(item, nn.Module) for item in (value.values() if isinstance(value, dict) else value))


def _remedy(model: object) -> str:
    members = _members(model)
    if isinstance(model, list | tuple) and any(isinstance(item, nn.Module) for item in model):
        return "Only some of its items are modules. Pass the model and its inputs as separate arguments."
    for name, value in members.items():
        is_object = hasattr(value, "__dict__") and not isinstance(value, type)
        if is_object and (inside := Pipeline(value).present_children()):
            return f"It holds none itself, but its {name!r} holds {', '.join(inside):.200}. Pass that."
    if callable(model) and hasattr(model, "__name__"):
        return "To compile a plain function, use ce.compile_function."
    if not members:
        return "Pass the model object itself."
    kinds = [f"{name:.40} ({type(value).__name__})" for name, value in list(members.items())[:_LISTED]]
    more = f" and {len(members) - _LISTED:,} more" if len(members) > _LISTED else ""
    return f"It has {', '.join(kinds)}{more}, and none is a module. Pass the model object itself."
