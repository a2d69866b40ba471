"""Reading back the arguments of a user's `torch.compile` or `Module.compile`."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from compile_explorer.torch_private.modules import (
    is_compile_wrapper,
    method_compiled_in,
    without_monitor_wrappers,
)


def compiled_functions(module: nn.Module) -> Iterator[Any]:
    """What `torch.compile` gave for this module or for its methods, unless a plan has set that aside."""
    attributes = vars(module)
    if is_compile_wrapper(module):
        found = [attributes.get("_forward", attributes.get("forward"))]  # A lazy module's has moved.
    else:
        found = [
            without_monitor_wrappers(attributes.get("_compiled_call_impl")),
            *filter(method_compiled_in, attributes.values()),
        ]
    for function in found:
        if hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable"):
            yield function


def keywords_of(function: Any) -> dict[str, Any]:
    """As `Plan.compile` takes them. Raises `LookupError` or `AttributeError` if torch keeps them elsewhere."""
    context = inspect.getclosurevars(function).nonlocals["self"]
    chain = [context.callback]
    while hasattr(chain[-1], "_torchdynamo_orig_backend"):
        chain.append(chain[-1]._torchdynamo_orig_backend)
    keywords = {"fullgraph": bool(context.fullgraph), "dynamic": context._dynamic} | _backend(chain[-1])
    if guard_filter := getattr(getattr(context.callback, "hooks", None), "guard_filter_fn", None):
        keywords["options"] = {**_as_options(keywords), "guard_filter_fn": guard_filter}
        keywords["mode"] = None
    if limit := next(filter(None, (getattr(link, "_recompile_limit", None) for link in chain)), None):
        keywords["recompile_limit"] = limit
    return keywords


def _backend(compiler: Any) -> dict[str, Any]:
    if isinstance(compiler, torch._TorchCompileInductorWrapper):
        options = dict(compiler.config)
        if compiler.compiler_name == "aotinductor":
            options["use_aoti"] = True
        # Torch keeps only the options that a mode stands for.
        mode = next((name for name, held in _modes().items() if held and held == options), None)
        return {"backend": "inductor"} | ({"mode": mode} if mode else {"options": options})
    if not isinstance(compiler, torch._TorchCompileWrapper):
        return {"backend": compiler}
    from torch._dynamo.backends.registry import _COMPILER_FNS

    is_named = _COMPILER_FNS.get(compiler.compiler_name) is compiler.compiler_fn
    return {"backend": compiler.compiler_name if is_named else compiler.compiler_fn, **compiler.kwargs}


def _as_options(keywords: dict[str, Any]) -> dict[str, Any]:
    return dict(keywords.get("options") or _modes().get(keywords.get("mode", "default"), {}))


def _modes() -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return dict(list_mode_options())
