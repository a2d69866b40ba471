"""Compares drawn programs under plans with eager.

For a long campaign: python -m tests.runtime.drawn.comparing FIRST_SEED LAST_SEED [BACKEND]
"""

import logging
import sys
from collections import Counter

import torch
from torch.testing import assert_close

import compile_explorer as ce
from tests.runtime.drawn.programs import draw

PRESETS = (ce.Plan.regional, ce.Plan.linked)


def steps(model, losses):
    """By name, all that each step leaves behind. A missing gradient is None."""
    found = {}
    for step, taken in enumerate(losses):
        x = torch.randn(4, 4, generator=torch.Generator().manual_seed(step), requires_grad=taken is not None)
        model.zero_grad()
        with torch.set_grad_enabled(taken is not None):
            outputs = model(x)
        terms = [outputs[at % len(outputs)].sin().sum() for at in taken or ()]
        if terms := [term for term in terms if term.requires_grad]:
            sum(terms).backward()
        values = {f"output {position}": output for position, output in enumerate(outputs)}
        values |= {f"{name}.grad": weight.grad for name, weight in (("x", x), *model.named_parameters())}
        values |= dict(model.named_buffers())
        found |= {f"{n} in step {step}": v if v is None else v.detach().clone() for n, v in values.items()}
    return found


def eager_result(program):
    """None for a program that eager refuses, as when it overwrites a tensor that autograd has saved."""
    try:
        return steps(program.build(), program.losses)
    except (RuntimeError, StopIteration):
        return None


def check(program, expected, plan):
    """Raises unless the plan gives `expected`. Returns how it ran."""
    model = program.build()
    with ce.apply(model, plan) as applied:
        try:
            actual = steps(model, program.losses)
        except ce.ExplorerError as error:
            if "only a part of the gradient" not in str(error):
                raise
            return "refused"
    missing = [{name for name, value in each.items() if value is None} for each in (actual, expected)]
    assert missing[0] == missing[1], f"only one of the two is None: {sorted(missing[0] ^ missing[1])}"
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    statuses = applied.status().values()
    said = " ".join(text for status in statuses for text in (status.reason, *status.notes))
    assert "compile_explorer itself failed" not in said, said
    if not all(status.ran_compiled for status in statuses):
        return "eager"
    if not plan.is_linked or any(status.not_linked for status in statuses):
        return "block by block"
    return "linked, traced apart" if "a trace of its own" in said else "linked"


def campaign(seeds, backend):
    counts = Counter()
    for seed in seeds:
        program = draw(seed)
        if (expected := eager_result(program)) is None:
            counts["refused by eager"] += 1
            continue
        for preset in PRESETS:
            try:
                counts[f"{preset.__name__}: {check(program, expected, preset(backend=backend))}"] += 1
            except Exception as error:  # noqa: BLE001 - it is printed, and the campaign goes on
                counts["wrong"] += 1
                print(
                    f"{seed}, {preset.__name__}: {program}\n  {' '.join(repr(error).split())[:400]}",
                    flush=True,
                )
        torch.compiler.reset()
    return counts


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    first, last, *backend = sys.argv[1:]
    counts = campaign(range(int(first), int(last) + 1), backend[0] if backend else "aot_eager")
    print(dict(sorted(counts.items())))
    sys.exit(bool(counts["wrong"]))
