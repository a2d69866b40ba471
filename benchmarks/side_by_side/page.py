"""The tables and the figure of docs/performance.md."""

import math
import os
import re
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

Results = dict[str, dict[str, dict[str, Any]]]


def row(contender: str, figures: dict[str, Any]) -> str:
    if "error" in figures:
        cells = ["", "", "", "", f"failed: `{figures['error'].replace('|', '/').replace('`', '')}`"]
    else:
        warm = (
            f" (disk cache: {figures['warm_first_call_s']:.1f} s)" if "warm_first_call_s" in figures else ""
        )
        cells = [
            f"{figures['first_call_s']:.1f} s{warm}",
            f"{figures['step_ms']:.1f} ms",
            "{:.2f}× ({:.2f} to {:.2f})".format(figures["speedup"], *figures["interval"]),
            f"{figures['layers_compiled']} of {figures['layers']}",
            "equal" if figures["is_equal"] else "**differ**",
        ]
    return f"| {' | '.join([CONTENDERS[contender][0], *cells])} |"


def targets(results: Results) -> str:
    lines = ["| `Plan.regional()` | Ratio | Target | |", "|---|--:|--:|---|"]

    def add(title: str, ratio: float, target: float, at_most: bool = False) -> None:
        is_met = ratio <= target if at_most else ratio >= target
        wanted = f"{'at most ' * at_most}{target:g}×"
        lines.append(f"| {title} | {ratio:.2f}× | {wanted} | {'met' if is_met else '**missed**'} |")

    for case in sorted(results, key=lambda case: case != TARGET_CASE):
        ours, theirs, whole = (results[case][name] for name in (OURS, ACCELERATE, WHOLE))
        sooner, faster = theirs["first_call_s"] / ours["first_call_s"], ours["speedup"] / theirs["speedup"]
        is_target = case == TARGET_CASE
        add(f"{case}: first call, against accelerate", sooner, 2 if is_target else 1)
        add(f"{case}: step speed, against accelerate", faster, 1.5 if is_target else 1)
        if is_target:
            add(f"{case}: first call, against whole-model", whole["first_call_s"] / ours["first_call_s"], 7)
            add(f"{case}: step speed, against whole-model", ours["speedup"] / whole["speedup"], 0.85)
            add(f"{case}: warm disk cache, against cold", ours["first_call_s"] / ours["warm_first_call_s"], 4)
    if {"llama-8", "llama-80"} <= set(results):
        deep, shallow = (results[case][OURS]["first_call_s"] for case in ("llama-80", "llama-8"))
        add("First call at 80 layers, over that at 8", deep / shallow, 1.2, at_most=True)
    return "\n".join(lines)


def write(results: Results) -> None:
    cases = {name: case for name, case in CASES.items() if name in results}
    device = (
        torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} CPU cores, no GPU"
    )
    versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, accelerate))
    parts = [
        f"Measured on {device}, with {versions}.",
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


def _figure(results: Results) -> Figure:
    cases = {name: case for name, case in CASES.items() if name in results}
    rows = math.ceil(len(cases) / 4)
    figure = Figure(figsize=(10, 1.8 + 2.4 * rows), layout="constrained")
    markers = dict(zip(list(CONTENDERS)[1:], "*osD^v", strict=True))
    for position, (name, case) in enumerate(cases.items(), start=1):
        axes = figure.add_subplot(rows, min(len(cases), 4), position)
        axes.axhline(1, color="0.6", linewidth=1, linestyle="--", label="eager")
        for number, (contender, marker) in enumerate(markers.items()):
            if "speedup" in (figures := results[name].get(contender, {})):
                point, label = (figures["first_call_s"], figures["speedup"]), CONTENDERS[contender][0]
                size = 190 if contender == OURS else 45
                axes.scatter(
                    *point, size, f"C{number}", marker=marker, label=label.replace("`", ""), zorder=3
                )
        axes.set_xscale("log")
        axes.margins(0.2)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
        axes.set_title(case.title.replace(", ", "\n", 1), fontsize=9)
    figure.supxlabel("Cold first call, in seconds (left is better)", fontsize=10)
    figure.supylabel("Step speed over eager", fontsize=10)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    return figure
