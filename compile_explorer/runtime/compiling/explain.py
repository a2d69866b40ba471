"""Dynamo's messages, in plain words."""

import ast
import linecache
import re
import traceback
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from types import CodeType

import torch

from compile_explorer.errors import ExplorerError
from compile_explorer.runtime.calls import Failure
from compile_explorer.runtime.compiling import remedies
from compile_explorer.runtime.status import Cause, GraphBreak, Recompile
from compile_explorer.torch_private.dynamo import frames
from compile_explorer.torch_private.folders import NOT_THE_USERS, OURS
from compile_explorer.torch_private.required import one_line

_LONGEST_MESSAGE = 600

_GUARD_WORDS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (
        r"tensor '(.+)' size mismatch at index (\d+)\. expected (\S+), actual (\w+)",
        r"the size of \1 in dimension \2 changed from \3 to \4",
    ),
    (r"tensor '(.+)' rank mismatch\. expected (\S+), actual (\w+)", r"\1 has \3 dimensions instead of \2"),
    (
        r"tensor '(.+)' dtype mismatch\. expected (\S+), actual (\w+)",
        r"the dtype of \1 changed from \2 to \3",
    ),
    (r"tensor '(.+)' stride mismatch", r"the memory layout of \1 changed"),
    (r"tensor '(.+)' requires_grad mismatch", r"\1 changed whether it requires a gradient"),
    (r"tensor '(.+)' dispatch key set mismatch", r"the device, autocast or inference mode of \1 changed"),
    (r"GLOBAL_STATE changed: (.+)", lambda m: f"torch's {m[1].strip().replace('_', ' ')} changed"),
    (r".*?([\w.\[\]']+?)\._(?:forward|backward)\w*_hooks", r"the hooks of \1 changed"),
    (r"___check_type_id\((.+?), \d+\)", r"the type of \1 changed"),
    (r"___check_obj_id\((.+?), \d+\)", r"\1 is another object"),
    (r"len\((.+)\) == (\d+)", r"the length of \1 is no longer \2"),
    (r"([^ ]+) (?:==|is) ([^ ]+)$", r"\1 is no longer \2"),
]


def users_frames(stack: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [entry for entry in stack if not entry.filename.startswith(NOT_THE_USERS)]


def describe_break(found: frames.Break, otherwise_at: CodeType) -> GraphBreak:
    """Located at the innermost line outside torch."""
    if own := users_frames(found.stack):
        file, line = own[-1].filename, own[-1].lineno or 0
    else:
        file, line = otherwise_at.co_filename, otherwise_at.co_firstlineno
    explanation = re.search(r"Explanation: (.+)", found.message)
    cause = found.kind or found.message.strip().splitlines()[0]
    if explanation:
        cause = f"{cause}: {explanation[1]}"
    is_users = found.skipped_at and not found.skipped_at[0].startswith(NOT_THE_USERS)
    skipped = (_function_at(*found.skipped_at),) if found.skipped_at and is_users else ()
    source = linecache.getline(file, line).strip()
    function, kind, remedy = _function_at(file, line), remedies.kind_of(found), remedies.first_remedy(found)
    return GraphBreak(file, line, _shortened(cause), source, function, skipped, kind, remedy)


def as_written(expression: str, argument_names: Sequence[str]) -> str:
    """Dynamo's expression for a value, in the names that the source has for it."""

    def argument(match: re.Match[str]) -> str:
        return argument_names[int(match[1])] if int(match[1]) < len(argument_names) else match[0]

    text = re.sub(r"\bL\['(\w+)'\]", r"\1", expression)
    text = re.sub(r"\bargs\[(\d+)\]", argument, text)
    text = re.sub(r"\bkwargs\['(\w+)'\]", r"\1", text)
    text = re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", text)
    text = re.sub(r"G\['\w+'\]\.current\.call\.own_(\w+?)_[0-9a-f]{8}", r"cache.\1[i]", text)
    return text.replace("cache.length[i]", "len(cache)")


def describe_guard(reason: str, argument_names: Sequence[str]) -> Recompile:
    guard = re.sub(r"^\S+/\d+: ", "", reason.strip().partition("\n")[0]).split("  #")[0].strip()
    text = as_written(guard, argument_names)
    for pattern, words in _GUARD_WORDS:
        if match := re.match(pattern, text):
            text = words(match) if callable(words) else match.expand(words)
            break
    else:
        text = f"this no longer holds: {text}"
    return Recompile(re.sub(r"\b_+stack\d+", "the value that a graph break passes on", text), guard)


def failure(error: BaseException, cause: Cause, opening: str, otherwise_at: CodeType) -> Failure:
    """`cause` and `opening` hold unless the error is a graph break or this package's own."""
    if own := _describe_own_fault(error):
        return Failure("own_fault", own, error)
    if found := frames.as_break(error):
        described = describe_break(found, otherwise_at)
        return Failure(
            "graph_break", f"{opening} a graph break at {described} {described.remedy.text}", error
        )
    root = frames.root_cause(error)
    message = re.split(r"\n\s*(?:from user code:|Set TORCH)", str(root))[0]
    # The command line of the C++ compiler comes first, and is longer than any reason may be.
    _, is_cpp, output = message.partition("\nOutput:\n")
    if is_cpp:
        message = " ".join(re.findall(r"\berror\b.*", output)[:3]) or output
    text = _shortened(f"{type(root).__name__}: {' '.join(message.split())}")
    return Failure(cause, f"{opening} {text}", error)


def _describe_own_fault(error: BaseException) -> str | None:
    """Where this package raised `error` by accident, as when a private part of torch has changed."""
    cause = frames.root_cause(error)
    stack = traceback.extract_tb(cause.__traceback__)
    if isinstance(cause, ExplorerError) or not stack or not stack[-1].filename.startswith(OURS):
        return None
    place = f"{Path(stack[-1].filename).name}:{stack[-1].lineno}"
    return (
        f"compile_explorer itself failed on torch {torch.__version__}, with {one_line(cause)} ({place}). "
        "Neither the module nor the backend is at fault. Please report it."
    )


def _function_at(file: str, line: int) -> str:
    """From the source, since Dynamo's stacks name no class. Without the source, all of a file is one function."""
    around = (name for name, lines in _definitions("".join(linecache.getlines(file))) if line in lines)
    return ".".join(around) or "a function without source"


@lru_cache(maxsize=8)
def _definitions(source: str) -> list[tuple[str, range]]:
    """Classes and functions, the outer ones first."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # The file has been edited since it was imported.
        return []
    named = (node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef))
    return [(node.name, range(node.lineno, (node.end_lineno or 0) + 1)) for node in named]


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "…"
