"""What to do about each kind of graph break."""

import re
from collections.abc import Iterable

from compile_explorer.plans.literals import literal
from compile_explorer.runtime.status import ANY_BREAK, BreakKind, Remedy
from compile_explorer.torch_private.dynamo import frames
from compile_explorer.torch_private.dynamo.region_settings import SWITCHES

_KINDS: dict[BreakKind, tuple[str, str]] = {
    # The first whose pattern is in Dynamo's message applies.
    "branch": (
        r"(?i)data.dependent (branching|jump|assertion)|Could not guard on",
        "The branch depends on a tensor's values. Compute both sides and choose with torch.where, use torch.cond, "
        "or decide by a shape or a Python flag.",
    ),
    "logging": (
        r"logging\.Logger|builtin print|_warnings\.warn|_logging_functions",
        "Print or log outside forward, or under `if not torch.compiler.is_compiling():`, which drops the message "
        "in compiled calls. torch._dynamo.config's reorderable_logging_functions delays it until the graph has "
        "run, and its ignore_logging_functions drops it. Both change what you see, so no plan sets them.",
    ),
    "numpy": (
        r"(?i)numpy|ndarray",
        "Dynamo translates only a part of numpy. Write this with torch's functions, or compute it once and keep "
        "it as a buffer.",
    ),
    "scalar": (
        r"Tensor\.item\(\)|[tT]olist|to_list|Data dependent operator|capture_scalar_outputs",
        "It turns a tensor into a Python value. Keep it a tensor, and read it after the step.",
    ),
    "shape": (
        r"Dynamic shape operator|capture_dynamic_output_shape_ops|(?i:dynamic slicing)",
        "The result's shape depends on a tensor's values. Keep the shape fixed, with a mask and torch.where or "
        "masked_fill.",
    ),
    "quantised": (
        r"(?i)quantiz|ScriptObject|PackedParams|bitsandbytes",
        "Dynamo cannot trace this quantised operator. Quantise with torchao, whose layers compile, or leave the "
        "layer eager.",
    ),
    "hook": (
        r"(?i)backwards? hooks?|register_\w*hook",
        "Dynamo cannot trace this hook. Remove it while you compile, or register it on the region itself, whose "
        "own hooks run outside the graph.",
    ),
    "disabled": (
        r"torch\.compiler\.disable|graph_break\(\)",
        "The code asks for this break. Remove that call or decorator if its cause is gone.",
    ),
    "operator": (
        r"running with fake tensors|C/C\+\+|C extension|Unsupported custom op|NotImplementedError",
        "Dynamo cannot see into this operator. Wrap it with torch.library.custom_op, and give it a register_fake "
        "function that tells the output's shape.",
    ),
}
_IN_A_HOOK = (
    "This line is in a hook of a module inside the region. Remove the hook while you compile, or compile that "
    "module by itself, since a region's own hooks run outside its graph."
)


def kind_of(found: frames.Break) -> BreakKind:
    # Dynamo quotes the user's lines after a "#", and their words must not count.
    message = re.sub(r"(?m)^\s*#.*", "", found.message)
    texts = (found.kind, re.sub(r"(?m)^\s*Hint: .*", "", message), message)
    kinds = (kind for text in texts for kind, (pattern, _) in _KINDS.items() if re.search(pattern, text))
    return next(kinds, "other")


def first_remedy(found: frames.Break) -> Remedy:
    """Before any setting has been tried."""
    kind = kind_of(found)
    text = _KINDS[kind][1] if kind in _KINDS else ANY_BREAK.text
    hints = tuple(hint.strip() for hint in re.findall(r"(?m)^\s*Hint: (.+)", found.message))
    named = (name for hint in hints for name in re.findall(r"config\.(\w+) ?= ?True", hint))
    settings = tuple(dict.fromkeys(name for name in named if name in SWITCHES))
    return Remedy(f"{_IN_A_HOOK} {text}" if found.is_in_hook else text, hints=hints, settings=settings)


def as_keyword(settings: Iterable[str]) -> str:
    return f"dynamo={literal(dict.fromkeys(sorted(settings), True))}"
