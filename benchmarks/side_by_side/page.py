"""The tables and the figure of docs/performance.md."""

import math
import os
import re
import textwrap
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.side_by_side.cases import CASES
from benchmarks.side_by_side.contenders import ACCELERATE, CONTENDERS, OURS, WHOLE

ROOT = Path(__file__).parents[2]
TARGET_CASE = "llama-24"
_GENERATED = re.compile(r"(?<=<!-- make bench: start -->\n).*(?=<!-- make bench: end -->)", re.DOTALL)
_HEADER = """\
| Contender | First call | Step | Speed-up over eager | Layers compiled | Outputs |
|---|--:|--:|--:|--:|---|"""
_RIVALS = {ACCELERATE: "accelerate", WHOLE: "whole-model"}
# How many times sooner the first call ends, and how many times faster a step is.
_MAIN_TARGETS = {ACCELERATE: (2, 1.5), WHOLE: (7, 0.85)}
_OTHER_TARGETS = {ACCELERATE: (1, 1)}
_OUTCOMES = {True: "met", False: "**missed**"}

Figures = dict[str, Any]
Results = dict[str, dict[str, Figures]]


def row(contender: str, figures: Figures) -> str:
    if "error" in figures:
        cells = ["", "", "", "", f"failed: `{figures['error'].replace('|', '/').replace('`', '')}`"]
    else:
        warm = (
            f" (disk cache: {figures['warm_first_call_s']:.1f} s)" if "warm_first_call_s" in figures else ""
        )
        calls = f" ({figures['calls_compiled']} of {figures['calls']} calls)"
        is_called_again = figures["calls"] > figures["layers"]
        cells = [
            f"{figures['first_call_s']:.1f} s{warm}",
            f"{figures['step_ms']:.1f} ms",
            "{:.2f}× ({:.2f} to {:.2f})".format(figures["speedup"], *figures["interval"]),
            f"{figures['layers_compiled']} of {figures['layers']}{calls * is_called_again}",
            "equal" if figures["is_equal"] else "**differ**",
        ]
    return f"| {' | '.join([CONTENDERS[contender][0], *cells])} |"


def targets(results: Results) -> str:
    lines = ["| `Plan.regional()` | Ratio | Target | |", "|---|--:|--:|---|"]

    def add(title: str, ratio: str, target: str, outcome: str) -> None:
        lines.append(f"| {title} | {ratio} | {target} | {outcome} |")

    def add_sooner(title: str, ours_s: float, other_s: float, target: float) -> None:
        add(title, f"{other_s / ours_s:.2f}×", f"{target:g}×", _OUTCOMES[other_s / ours_s >= target])

    def add_faster(title: str, ours: Figures, other: Figures, target: float) -> None:
        low, high = ours["interval"][0] / other["interval"][1], ours["interval"][1] / other["interval"][0]
        ratio = f"{ours['speedup'] / other['speedup']:.2f}× ({low:.2f} to {high:.2f})"
        add(
            title,
            ratio,
            f"{target:g}×",
            "too close to tell" if low < target <= high else _OUTCOMES[low >= target],
        )

    # A contender that failed has no ratio; its own row gives the error.
    ran = {
        case: {name: f for name, f in found.items() if "error" not in f} for case, found in results.items()
    }
    ran = {case: found for case, found in ran.items() if OURS in found}
    for case in sorted(ran, key=lambda case: case != TARGET_CASE):
        ours = ran[case][OURS]
        for name, (sooner, faster) in (_MAIN_TARGETS if case == TARGET_CASE else _OTHER_TARGETS).items():
            if other := ran[case].get(name):
                against = f"against {_RIVALS[name]}"
                add_sooner(
                    f"{case}: first call, {against}", ours["first_call_s"], other["first_call_s"], sooner
                )
                add_faster(f"{case}: step speed, {against}", ours, other, faster)
        if case == TARGET_CASE:
            add_sooner(
                f"{case}: warm disk cache, against cold", ours["warm_first_call_s"], ours["first_call_s"], 4
            )
    if {"llama-8", "llama-80"} <= set(ran):
        growth = ran["llama-80"][OURS]["first_call_s"] / ran["llama-8"][OURS]["first_call_s"]
        add(
            "First call at 80 layers, over that at 8",
            f"{growth:.2f}×",
            "at most 1.2×",
            _OUTCOMES[growth <= 1.2],
        )
    return "\n".join(lines)


def write(results: Results) -> None:
    cases = {name: case for name, case in CASES.items() if name in results}
    versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, accelerate))
    parts = [
        f"Measured on {_device()}, with {versions}.",
        "![First call against step speed](images/performance.png)",
    ]
    parts += ["## Targets", targets({name: results[name] for name in cases}), "## Every contender"]
    for name, case in cases.items():
        parts += [
            f"### {name}: {case.title}",
            "\n".join([_HEADER, *(row(*item) for item in results[name].items())]),
        ]
    if missing := [name for name in CASES if name not in cases]:
        parts.append(f"Not measured: {', '.join(missing)}.")
    page = ROOT / "docs" / "performance.md"
    text = _GENERATED.sub(lambda _: "\n\n".join(parts) + "\n", page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
    _figure(results).savefig(ROOT / "docs" / "images" / "performance.png", dpi=110)


def _device() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{os.cpu_count()} cores of {torch.cpu.get_capabilities()['cpu_name']}, no GPU"


def _figure(results: Results) -> Figure:
    cases = {name: case for name, case in CASES.items() if name in results}
    rows = math.ceil(len(cases) / 4)
    figure = Figure(figsize=(10, 1.8 + 2.4 * rows), layout="constrained")
    markers = dict(zip(list(CONTENDERS)[1:], "*osD^v", strict=True))
    for position, (name, case) in enumerate(cases.items(), start=1):
        first = figure.axes[0] if figure.axes else None
        axes = figure.add_subplot(rows, min(len(cases), 4), position, sharex=first, sharey=first)
        axes.axhline(1, color="0.6", linewidth=1, linestyle="--", label="eager")
        for number, (contender, marker) in enumerate(markers.items()):
            if (figures := results[name].get(contender, {})).get("is_equal"):
                point, label = (figures["first_call_s"], figures["speedup"]), CONTENDERS[contender][0]
                size = 190 if contender == OURS else 45
                axes.vlines(point[0], *figures["interval"], color=f"C{number}", linewidth=1)
                axes.scatter(
                    *point, size, f"C{number}", marker=marker, label=label.replace("`", ""), zorder=3
                )
        axes.set_xscale("log")
        axes.margins(0.08)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")
        axes.set_title(textwrap.fill(case.title, 32), fontsize=9)
    figure.supxlabel("Cold first call, in seconds (left is better)", fontsize=10)
    figure.supylabel("Step speed over eager, with its interval", fontsize=10)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    return figure
