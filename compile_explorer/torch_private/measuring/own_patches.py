"""What torch does to its own code as a program runs, which is no patch of the user's.

Whatever a later torch adds to this is taken for a patch, so it reaches the worker or keeps the trial out of it.
"""

_TOOLS = (
    *("_decomp", "_dynamo", "_export", "_functorch", "_higher_order_ops", "_inductor", "_library", "_numpy"),
    *(
        "_prims",
        "_refs",
        "_subclasses",
        "compiler",
        "export",
        "fx",
        "jit",
        "onnx",
        "testing",
        "utils._pytree",
        "utils._cxx_pytree",
    ),
)
_TOOL_PREFIXES = tuple(f"torch.{name}." for name in _TOOLS)


def is_compiler_module(name: str) -> bool:
    """Such a module is full of caches, and replaces its own functions while it traces."""
    return f"{name}.".startswith(_TOOL_PREFIXES)


def is_instrumentation(module: str, qualified_name: str) -> bool:
    """Dynamo's first compile wraps parts of torch, and so do an optimizer's first instance and a plan."""
    wrappers = ("torch._dynamo.", "compile_explorer.torch_private.autograd.")
    return module.startswith(wrappers) or qualified_name.startswith("Optimizer.profile_hook_step.")
