"""What a region's state means, and what to try next, in plain words."""

from compile_explorer.runtime.status import RegionStatus

MEANINGS = {
    "compiling": "It is compiling now.",
    "pending": "The step has not reached it yet.",
    "never_called": "A whole step ran without calling it.",
    "compiled": "It built a graph, and runs it.",
    "reused": "It runs a graph that another region built.",
    "partial": "It runs compiled in pieces, with Python between them.",
    "no_graph": "It was called, and Dynamo found nothing to compile.",
    "fell_back": "It runs eager.",
}


def next_step(status: RegionStatus, state: str) -> str:
    if state in ("compiling", "pending"):
        return ""
    if state == "never_called":
        return "Switch it off, or measure a step that uses it. If its parent reads its weights, compile the parent."
    if state == "no_graph":
        return "Switch it off, or compile its parent, so that there is tensor work to compile."
    if status.breaks and state == "partial":
        return (
            "Move the line that breaks the graph out of forward (a print, .item() or a branch on a tensor's "
            "value), or compile this module's children instead."
        )
    if state == "fell_back" and status.recompiles:
        return (
            "Something that it depends on keeps changing. For a size, set dynamic to True; for a Python "
            "number, pass a tensor; for a few fixed values, raise recompile_limit."
        )
    if state == "fell_back":
        return (
            "Try aot_eager here: if that compiles, the backend is the cause, and otherwise the module's code. "
            "With fullgraph on, any graph break ends here."
        )
    if status.recompiles:
        return (
            "It compiled more than once. If the guard names a size, set dynamic to True to compile just once."
        )
    if status.backend in ("eager", "aot_eager"):
        return f"{status.backend} checks that it traces, and generates no faster code. Choose inductor for speed."
    if state == "partial":
        return "Compile this module's children instead, or set fullgraph to see what splits it."
    return "Nothing to mend here. Results says whether the plan pays."
