"""The text of docs/compatibility.md."""

import re
from collections.abc import Collection, Iterable

import torch
import transformers

from benchmarks.sweep import causal_sweep, linked_steps
from benchmarks.sweep.architectures import ARCHITECTURES
from benchmarks.sweep.causal_sweep import Outcome
from benchmarks.sweep.findings import TOLERANCE, Finding

_INTRODUCTION = """\
# Compatibility

`make sweep` writes this page. It builds models small, with random weights, and runs them on the CPU under
`Plan.regional()` and `Plan.linked()`. No code in the package depends on a model's name, so the lists show what was
tried, not what is supported.

Graphs and their calls are counted by the sweep's own backend. A region is **silently eager** if it was called, ran no
graph, and its status does not say so and why. Outputs are **equal** if they differ from eager's by at most {tolerance}
of the largest value; for `generate` that covers the tokens and the logits of every step.

The last two columns are for `Plan.linked()`, and the others for `Plan.regional()`. **Linked** names the steps that ran
as one graph: a forward pass with the {forward} backend, and a training step with {training}. A step that is not named
ran block by block, and is listed below its table. Both are compared with eager either way. For training that covers
outputs, buffers, gradients, and which weights get no gradient; the loss takes only the first output. The sweep fails
if a model no longer links that `tests/release` lists.

The figures are for torch {torch} and transformers {transformers}.

| `make sweep ARGS=...` | Runs, and leaves this page as it is |
|---|---|
| `"llama rwkv"` | These models, each as in the first table that lists it |
| `"--registry"`, `"--registry llama"` | The causal language models alone, or those named |
| `"--registry --json figures.json"` | The same, and writes each model's figures and failed guards, for `diff` |
"""

_ARCHITECTURES = """\
## Architectures of every kind

One forward pass with {backend} and the model's default cache, then, where the model can, {tokens} tokens of greedy
`generate` with aot_eager: **{count} models, {faults}. {links}.**

| Model | Family | Regions | States | Graphs | Equal | Graphs in `generate` | Equal | Silently eager | Linked | Equal |
|---|---|--:|---|--:|---|--:|---|--:|---|---|"""

_REGISTRY = """\
## Every causal language model in transformers

Each class that `AutoModelForCausalLM` knows is built from its default configuration, shrunk to about four layers, with
each kind of layer twice. It runs one forward pass with its default cache, then {tokens} tokens of greedy `generate`,
both with the {backend} backend, which traces but generates no code. A model **shares** graphs if, in both steps, some
graph ran in more than one region. One whose default configuration has each kind of layer once, such as nemotron_h, has
nothing to share until it is deeper.

**{summary}.**

| Model | Regions | States | Graphs | Equal | More graphs in `generate` | Equal | Silently eager | Shares \
| Linked | Equal |
|---|--:|---|--:|---|--:|---|--:|---|---|---|"""

# What the status cannot tell: why the model is written so. Shown only while its status has something to explain.
_CAUSES = {
    "rwkv": "It has no cache object: each block slices state tensors of the whole model by its `layer_id`.",
    "minimax": "Its cache is a class of its own, which fills a list in a loop up to the block's index.",
    "jetmoe": "Its router turns the experts' token counts into a Python list, so the sizes depend on the data.",
    "hrm_text": "It runs the same layers in several cycles, and computes each call's cache index from the cycle.",
}


def page(architectures: dict[str, Outcome], registry: dict[str, Outcome], backend: str, tokens: int) -> str:
    lines = [
        _INTRODUCTION.format(
            tolerance=TOLERANCE,
            torch=torch.__version__,
            transformers=transformers.__version__,
            **linked_steps.BACKENDS,
        ),
        _ARCHITECTURES.format(
            backend=backend,
            tokens=tokens,
            count=len(architectures),
            faults=_faults(architectures.values()),
            links=_links(architectures.values()),
        ),
        *(architecture_row(name, each) for name, each in architectures.items()),
        *_section(
            "Regions that did not run as one graph",
            [note for name, each in architectures.items() for note in state_notes(name, each.findings)],
        ),
        *_link_section(architectures),
        "",
        _REGISTRY.format(
            backend=causal_sweep.BACKEND, tokens=causal_sweep.NEW_TOKENS, summary=summary(registry)
        ),
        *(registry_row(name, outcome) for name, outcome in registry.items() if outcome.findings),
        *_section(
            "Models that share no graph, or do not run a region as one graph",
            [note for name, outcome in registry.items() for note in registry_notes(name, outcome)],
        ),
        *_link_section(registry),
        *_section(
            "Left out",
            [f"- {name}, {outcome.left_out}" for name, outcome in registry.items() if outcome.left_out],
        ),
    ]
    return "\n".join([*lines, ""])


def summary(registry: dict[str, Outcome]) -> str:
    outcomes = registry.values()
    return (
        f"{sum(bool(outcome.findings) for outcome in outcomes)} of {len(outcomes)} models ran, "
        f"and {sum(outcome.shares_graphs for outcome in outcomes)} of them share graphs, "
        f"with {_faults(outcomes)}. {_links(outcomes)}"
    )


def architecture_row(name: str, outcome: Outcome) -> str:
    return _row([name, ARCHITECTURES[name].family, *_figures(outcome), *_link_figures(outcome)])


def registry_row(name: str, outcome: Outcome) -> str:
    return _row([name, *_figures(outcome), _yes(outcome.shares_graphs), *_link_figures(outcome)])


def state_notes(name: str, findings: list[Finding]) -> list[str]:
    return [f"- {name}, {reason}" for reason in sorted({r for finding in findings for r in finding.reasons})]


def registry_notes(name: str, outcome: Outcome) -> list[str]:
    notes = state_notes(name, outcome.findings)
    if unshared := next((finding for finding in outcome.findings if not finding.shared_graphs), None):
        causes = "; ".join(f"`{cause}`" for cause in unshared.recompiles) or "no two regions are alike"
        notes.append(f"- {name}, not shared: {causes}")
    if outcome.error:
        notes.append(f"- {name}, {outcome.error}")
    if notes and name in _CAUSES:
        notes.append(f"  - {_CAUSES[name]}")
    return notes


def link_notes(name: str, outcome: Outcome) -> list[str]:
    steps: dict[str, list[str]] = {}
    for step, finding in outcome.linked.items():
        wrong = finding.difference and f"**Wrong**: {finding.difference}."
        left_out = finding.left_out and f"It fails in eager ({finding.left_out})."
        for note in filter(None, (wrong, left_out, _without_advice(finding.why_not_linked))):
            steps.setdefault(note, []).append(step)
    return [f"- {name}, {' and '.join(names)}: {note}" for note, names in steps.items()]


def _without_advice(why: str) -> str:
    """Of a graph break, the place and the kind."""
    return re.sub(r"(a graph break at [^(]*\([^:)]*).*", r"\1).", why.partition(" For more information")[0])


def _link_section(outcomes: dict[str, Outcome]) -> list[str]:
    notes = [note for name, outcome in outcomes.items() for note in link_notes(name, outcome)]
    return _section("Steps that did not link", notes)


def _link_figures(outcome: Outcome) -> list[str]:
    linked = ", ".join(step for step, finding in outcome.linked.items() if finding.is_linked)
    return [linked or "neither", _yes(not any(finding.difference for finding in outcome.linked.values()))]


def _figures(outcome: Outcome) -> list[object]:
    findings = outcome.findings
    states = findings[0].states
    cells: list[object] = [sum(states.values()), ", ".join(f"{n} {state}" for state, n in states.items())]
    for finding in findings:
        cells += [finding.graphs, _yes(finding.is_equal)]
    return [*cells, *["", ""] * (2 - len(findings)), outcome.silently_eager]


def _section(title: str, notes: list[str]) -> list[str]:
    return ["", f"### {title}", "", *notes] if notes else []


def _row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _yes(holds: bool) -> str:
    return "yes" if holds else "**no**"


def _faults(outcomes: Collection[Outcome]) -> str:
    silent, wrong = sum(each.silently_eager for each in outcomes), sum(each.wrong for each in outcomes)
    return f"{silent} silently eager regions and {wrong} wrong results"


def _links(outcomes: Collection[Outcome]) -> str:
    forward, training = (
        sum(outcome.linked[step].is_linked for outcome in outcomes if outcome.linked)
        for step in linked_steps.BACKENDS
    )
    return f"{forward} link their forward pass, and {training} a training step"
