"""What a region's state means, and what to try next, in plain words."""

from compile_explorer.runtime.status import RegionStatus

_MEANINGS = {
    "compiling": "It is compiling now.",
    "pending": "The step has not reached it yet.",
    "stopped": "The job ended before a call of it had finished.",
    "never_called": "A whole step ran without calling it.",
    "compiled": "It built a graph, and runs it.",
    "reused": "It runs a graph that another region built.",
    "partial": "It runs compiled in pieces, with Python between them.",
    "no_graph": "It was called, and no graph ran.",
    "fell_back": "It runs eager.",
}
_REMOVE_THE_CAUSE = "Remove the cause above from the step, or switch it off."


def meaning(status: RegionStatus, state: str) -> str:
    if state == "pending" and status.reason:
        return "Calls do not reach it."
    if state == "fell_back" and status.cause == "recompile_limit":
        return "It compiles no more. Its graphs go on serving, and calls that fit none of them run eager."
    if state == "partial" and _is_mostly_eager(status):
        return "It has a graph, but most of its calls ran eager."
    return _MEANINGS[state]


def next_step(status: RegionStatus, state: str) -> str:
    match state:
        case "compiling":
            return ""
        case "stopped":
            return "Press Run, and let it finish."
        case "pending" if status.cause == "enclosing_compile":
            return "Remove the torch.compile around it, or switch it off."
        case "pending":
            return status.reason and "Make that change to the model before you explore it, or switch it off."
        case "never_called":
            return "Switch it off, or measure a step that uses it. If its parent reads its weights, compile the parent."
        case "fell_back":
            return _after_falling_back(status)
        case "no_graph" | "partial":
            return _after_running_eager(status, state)
    if status.recompiles:
        return (
            "It compiled more than once. If the guard names a size, set dynamic to True, or take the narrower setting "
            "that the Shapes tab offers."
        )
    if status.backend in ("eager", "aot_eager"):
        return f"{status.backend} checks that it traces, and generates no faster code. Choose inductor for speed."
    return "Nothing to mend here. Results says whether the plan pays."


def _after_running_eager(status: RegionStatus, state: str) -> str:
    if status.breaks:
        first = status.breaks[0]
        line = f"{first.file}:{first.line}" + (f" ({first.source})" if first.source else "")
        if state == "no_graph":
            return (
                f"Move the line at {line} out of forward, or compile this module's children instead. It breaks "
                "the graph, and inside a loop, try or with block that can leave the whole forward eager."
            )
        return f"Move the line at {line} out of forward, or compile this module's children instead."
    if status.cause == "no_operations":
        return "Switch it off, or compile its parent, so that there is tensor work to compile."
    if state == "no_graph" or _is_mostly_eager(status):
        return _REMOVE_THE_CAUSE
    return "Compile this module's children instead, or set fullgraph to see what splits it."


def _after_falling_back(status: RegionStatus) -> str:
    if status.cause == "recompile_limit":
        return (
            "Something that it depends on keeps changing. For a size, set dynamic to True; for a Python "
            "number, pass a tensor; for a few fixed values, raise recompile_limit."
        )
    if status.cause == "graph_break":
        return "Move the line named above out of forward, or turn fullgraph off to compile around it."
    if status.cause in ("tracing_error", "own_fault") or status.backend == "eager":
        return "No other backend would help. Compile this module's children instead, or switch it off."
    if status.backend == "aot_eager":
        return "Try the eager backend here: if that compiles, AOTAutograd is the cause, and otherwise tracing is."
    return "Try aot_eager here: if that compiles, the backend is the cause, and otherwise the module's code."


def _is_mostly_eager(status: RegionStatus) -> bool:
    return not status.breaks and status.eager_calls > status.calls / 2
