"""The figure, the table and the misses of docs/performance.md, and the table of docs/gpu.md."""

import re
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.side_by_side.cases import CASES, GPU_CASES
from benchmarks.side_by_side.contenders import ACCELERATE, CONTENDERS, LINKED, ON_GPU, OURS, REST, WHOLE
from benchmarks.side_by_side.targets import TARGET_CASE, Figures, Results, targets

ROOT = Path(__file__).parents[2]
_SHOWN_CASES = {TARGET_CASE: "24 layers", "llama-80": "80 layers"}
_MARKERS = {OURS: "o", REST: "s", LINKED: "*", ACCELERATE: "^", WHOLE: "v"}
"""The contenders that the page shows. The data file has all."""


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


def table(results: Results) -> str:
    cases = [case for case in _SHOWN_CASES if case in results]
    titles = [f"{_SHOWN_CASES[case]}: first call | Step speed over eager | Layers compiled" for case in cases]
    lines = [f"| | {' | '.join(titles)} |", f"|---|{'--:|' * 3 * len(cases)}"]
    for name in _MARKERS:
        cells = [_cells(results[case].get(name, {"error": "not measured"})) for case in cases]
        lines.append(f"| {CONTENDERS[name][0]} | {' | '.join(cells)} |")
    return "\n".join(lines)


def misses(results: Results) -> str:
    found = list(targets(results))
    missed = [f"- {target}" for target in found if target.outcome == "missed"]
    close = [target for target in found if target.outcome == "too close to tell"]
    met = len(found) - len(missed) - len(close)
    heading = (
        f"Of the {len(found)} targets in `benchmarks/side_by_side/targets.py`, {met} are met. The others:"
    )
    return "\n".join([heading, "", *missed, *(f"- {target}" for target in close)])


def write(results: Results) -> None:
    shown = [results[case].get(name, {}) for case in _SHOWN_CASES if case in results for name in _MARKERS]
    machines = " and on ".join(dict.fromkeys(figures["machine"] for figures in shown if "machine" in figures))
    picture = "![First call against step speed](images/performance.png)"
    on_cpu = {case: found for case, found in results.items() if case not in GPU_CASES}
    figures = f"{picture}\n\n{table(results)}\n\nMeasured on {machines}."
    rewrite("performance.md", figures=figures, misses=misses(on_cpu))
    _figure(results).savefig(ROOT / "docs" / "images" / "performance.png", dpi=110)


def write_gpu(results: Results) -> None:
    cases = {case: results[case] for case in GPU_CASES if case in results}
    lines = [f"| | Eager step | {' | '.join(CONTENDERS[name][0] for name in ON_GPU)} |", f"|---|{'--:|' * 5}"]
    for case, found in cases.items():
        eager = [figures["eager_ms"] for figures in found.values() if "eager_ms" in figures]
        title = CASES[case].title + ", CUDA graphs" * bool(CASES[case].mode)
        cells = [f"{median(eager):.1f} ms" if eager else "", *(_gpu_cell(found.get(name)) for name in ON_GPU)]
        lines.append(f"| {title} | {' | '.join(cells)} |")
    machines = {figures.get("machine"): None for found in cases.values() for figures in found.values()}
    lines += ["", f"Measured on {' and on '.join(filter(None, machines))}."]
    rewrite("gpu.md", figures="\n".join(lines))


def rewrite(name: str, **parts: str) -> None:
    page = ROOT / "docs" / name
    text = page.read_text(encoding="utf-8")
    for label, part in parts.items():
        between = rf"(?<=<!-- make bench: {label} -->\n).*?(?=<!-- make bench: end -->)"
        text = re.sub(between, lambda _, part=part: f"{part}\n", text, count=1, flags=re.DOTALL)
    page.write_text(text, encoding="utf-8")


def _gpu_cell(figures: Figures | None) -> str:
    if figures is None or "error" in figures:
        return "failed" if figures else "not measured"
    step = f"{figures['step_ms']:.1f} ms" if figures["is_equal"] else "**outputs differ**"
    is_partly_eager = 2 * figures["calls_compiled"] <= figures["calls"]
    layers = f" ({figures['layers_compiled']} of {figures['layers']} layers)" * is_partly_eager
    return f"{figures['first_call_s']:.1f} s, {step}{layers}"


def _cells(figures: Figures) -> str:
    if "error" in figures:
        return f"{'not measured' if figures['error'] == 'not measured' else 'failed'} | |"
    speed = "{:.2f}× ({:.2f} to {:.2f})".format(figures["speedup"], *figures["interval"])
    speed = speed if figures["is_equal"] else "**outputs differ**"
    return f"{figures['first_call_s']:.1f} s | {speed} | {figures['layers_compiled']}"


def _figure(results: Results) -> Figure:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    all_axes = figure.subplots(1, len(_SHOWN_CASES), sharex=True, sharey=True)
    for axes, case in zip(all_axes, _SHOWN_CASES, strict=True):
        axes.axhline(1, color="0.6", linewidth=1, linestyle="--", label="eager")
        for number, (contender, marker) in enumerate(_MARKERS.items()):
            if (figures := results.get(case, {}).get(contender, {})).get("is_equal"):
                point, label = (figures["first_call_s"], figures["speedup"]), CONTENDERS[contender][0]
                size = 190 if marker == "*" else 45
                axes.vlines(point[0], *figures["interval"], color=f"C{number}", linewidth=1)
                axes.scatter(
                    *point, size, f"C{number}", marker=marker, label=label.replace("`", ""), zorder=3
                )
        axes.set_xscale("log")
        axes.margins(0.08)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")
        axes.set_title(CASES[case].title, fontsize=9)
    figure.supxlabel("Cold first call, in seconds (left is better)", fontsize=10)
    figure.supylabel("Step speed over eager", fontsize=10)
    figure.legend(
        *all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    return figure
