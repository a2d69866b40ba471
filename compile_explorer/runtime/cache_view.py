"""One graph for a stack of blocks that index a Hugging Face KV cache by their own `layer_idx`.

Dynamo guards on that index, and so compiles each block anew. A view hands a block its own cache layer,
chosen outside the graph, wherever it asks by its `layer_idx`. Every other use reaches the real cache, under
the usual guards, so a block that reads another's layer stays right.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch import nn

from compile_explorer.torch_private.lazy_index import (
    INDEX_ATTRIBUTE,
    LazilySubscripted,
    is_unguarded_own_index,
)

# Methods of `Cache` that touch nothing but the layer that they are given.
_ONE_LAYER_METHODS = (
    "update",
    "get_seq_length",
    "get_query_offset",
    "get_max_length",
    "get_conv_state",
    "get_recurrent_state",
    "get_recurrent_states_to_keep",
    "has_previous_state",
    "increase_count",
    "is_recording_past",
    "update_conv_state",
    "update_recurrent_state",
)


class _Layers(LazilySubscripted):
    """Stands for `cache.layers`."""

    def __init__(self, layers: list[Any], index: int) -> None:
        self.every = layers
        self.own = layers[index]
        self.index = index

    def __getitem__(self, index: Any) -> Any:
        return self.own if is_unguarded_own_index(index=index, own=self.index) else self.every[index]

    def __len__(self) -> int:
        return len(self.every)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.every)


class _Flags(LazilySubscripted):
    """Stands for an encoder-decoder cache's `is_updated`. The block's own flag is written back afterwards."""

    def __init__(self, flags: dict[int, bool], index: int) -> None:
        self.every = flags
        self.own = flags.get(index)
        self.index = index

    def get(self, index: int, default: Any = None) -> Any:
        if is_unguarded_own_index(index=index, own=self.index) or index == self.index:
            return default if self.own is None else self.own
        return self.every.get(index, default)

    def __getitem__(self, index: int) -> Any:
        flag = self.get(index)
        if flag is None:
            raise KeyError(index)
        return flag

    def __contains__(self, index: int) -> bool:
        return self.get(index) is not None

    def __setitem__(self, index: int, flag: bool) -> None:
        if is_unguarded_own_index(index=index, own=self.index) or index == self.index:
            self.own = flag
        else:
            self.every[index] = flag


class _View:
    """Mixed into the cache's own class, since blocks test for it."""

    _view_whole: Any
    _view_alone: Any
    _view_index: int

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_view_"):
            raise AttributeError(name)
        return getattr(self._view_whole, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._view_whole, name, value)


class CacheViewer:
    """Swaps the caches among a block's arguments for views, and back."""

    def __init__(self, indexed: list[nn.Module]) -> None:
        caches = sys.modules["transformers.cache_utils"]
        self._indexed = [vars(module) for module in indexed]
        # Exact types: a subclass may keep state that a view knows nothing of.
        self._viewers: dict[type, Callable[[Any, int], Any]] = {
            caches.DynamicCache: _view,
            caches.StaticCache: _view,
            caches.EncoderDecoderCache: self._pair_view,
        }

    def call(
        self, function: Callable[..., Any], forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """`function(forward, args, kwargs)`, with views."""
        # It runs in every call of a block, where comprehensions and generators cost microseconds each.
        viewers, index = self._viewers, self._indexed[0][INDEX_ATTRIBUTE]
        for module in self._indexed:
            if module[INDEX_ATTRIBUTE] != index:
                return function(forward, args, kwargs)
        views: dict[int, Any] = {}
        for position, value in enumerate(args):
            if type(value) in viewers:
                view = views.setdefault(id(value), viewers[type(value)](value, index))
                args = (*args[:position], view, *args[position + 1 :])
        for name, value in kwargs.items():
            if type(value) in viewers:
                kwargs = {**kwargs, name: views.setdefault(id(value), viewers[type(value)](value, index))}
        try:
            result = function(forward, args, kwargs)
        finally:
            for view in views.values():
                flags = vars(view).get("is_updated")
                if isinstance(flags, _Flags) and flags.own is not None:
                    flags.every[index] = flags.own
        if type(result) is tuple:
            return tuple([value._view_whole if isinstance(value, _View) else value for value in result])
        return result

    def _pair_view(self, pair: Any, index: int) -> Any:
        halves = (pair.self_attention_cache, pair.cross_attention_cache)
        if any(self._viewers.get(type(half)) is not _view for half in halves):
            return pair
        view = object.__new__(_view_class(pair.__class__))
        vars(view).update(
            _view_whole=pair,
            self_attention_cache=_view(halves[0], index),
            cross_attention_cache=_view(halves[1], index),
            is_updated=_Flags(pair.is_updated, index),
        )
        return view


def cache_viewer(module: nn.Module) -> CacheViewer | None:
    """None where the module is no block with one index of its own."""
    indexed = [part for part in module.modules() if type(vars(part).get(INDEX_ATTRIBUTE)) is int]
    is_model = hasattr(module, "base_model_prefix")  # A model would return the view as its cache.
    if is_model or "transformers.cache_utils" not in sys.modules:
        return None
    return CacheViewer(indexed) if len({vars(part)[INDEX_ATTRIBUTE] for part in indexed}) == 1 else None


def _view(whole: Any, index: int) -> Any:
    layers = whole.layers
    if whole.offloading:
        return whole
    if index >= len(layers) and whole.layer_class_to_replicate is not None:
        # As the block's `update` is about to do.
        layers.extend(whole.layer_class_to_replicate() for _ in range(len(layers), index + 1))
    if not 0 <= index < len(layers):
        return whole
    alone = object.__new__(type(whole))
    alone.__dict__ = {**vars(whole), "layers": [layers[index]], "layer_class_to_replicate": None}
    view = object.__new__(_view_class(whole.__class__))
    vars(view).update(_view_whole=whole, _view_alone=alone, _view_index=index, layers=_Layers(layers, index))
    return view


@cache
def _view_class(cls: type) -> Any:
    has_layers = cls is not sys.modules["transformers.cache_utils"].EncoderDecoderCache
    names = [name for name in _ONE_LAYER_METHODS if has_layers and hasattr(cls, name)]
    return type(f"{cls.__name__}View", (_View, cls), {name: _routed(getattr(cls, name)) for name in names})


def _routed(method: Callable[..., Any]) -> Callable[..., Any]:
    position = list(inspect.signature(method).parameters).index(INDEX_ATTRIBUTE) - 1

    def routed(self: _View, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position and is_unguarded_own_index(index=args[position], own=self._view_index):
            return method(self._view_alone, *args[:position], 0, *args[position + 1 :], **kwargs)
        if "layer_idx" in kwargs and is_unguarded_own_index(index=kwargs["layer_idx"], own=self._view_index):
            kwargs["layer_idx"] = 0
            return method(self._view_alone, *args, **kwargs)
        return method(self._view_whole, *args, **kwargs)

    return routed
