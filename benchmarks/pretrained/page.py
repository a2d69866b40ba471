"""The tables of docs/performance.md for pretrained models, and the targets that they are held to."""

from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.pretrained.cases import CASES
from benchmarks.pretrained.contenders import CONTENDERS, PEERS
from benchmarks.pretrained.turns import Figures

Results = dict[str, dict[str, Figures]]
"""By case and batch size, as in "minilm 1", and then by contender."""
Target = tuple[str, str, float, float]
"""What is compared, where, the ratio, and the least that it should be."""


def speeds(results: Results) -> str:
    names = [*list(PEERS)[1:], "linked-frozen", "tune"]
    titles = ["Model", "Batch", "Eager", *(CONTENDERS[name][0] for name in names), "Its pick"]
    lines = [_line(titles), f"|---|{'--:|' * (len(titles) - 2)}---|"]
    for key, found in results.items():
        case, batch = key.split()
        cells = [_cell(found.get(name), with_first_call=name != "tune") for name in names]
        eager, pick = f"{found['eager']['step_ms']:.0f} ms", found.get("tune", {}).get("pick", "")
        lines.append(_line([CASES[case].title, batch, eager, *cells, pick]))
    return "\n".join(lines)


def targets(results: Results) -> Iterator[Target]:
    over_whole = []
    for key, found in results.items():
        sound = {name: f for name, f in found.items() if f.get("is_equal") and not f.get("problem")}
        speed = {name: figures["speedup"] for name, figures in sound.items()}
        if "tune" in found:
            best = max(speed.get(name, 0) for name in PEERS)
            yield "tune's pick against the best peer", key, speed.get("tune", 0) / best, 0.9
            if key.endswith(" 1") and "whole" in speed:
                over_whole.append(speed.get("tune", 1) / speed["whole"])
        if "frozen" in sound and "linked-frozen" in found:
            what = "Linked against the whole model, both frozen and autotuned"
            first_s = found["linked-frozen"].get("first_call_s", float("inf"))
            yield f"{what}: a step", key, speed.get("linked-frozen", 0) / speed["frozen"], 0.9
            yield f"{what}: the first call", key, sound["frozen"]["first_call_s"] / first_s, 1
        for name in ("regional", "linked"):
            if "full" in speed and name in found:
                yield f"`{name}` against `full`", key, speed.get(name, 0) / speed["full"], 0.95
    if over_whole:
        what = "tune's pick against `torch.compile`"
        yield what, "geometric mean at batch 1", geometric_mean(over_whole), 1.3


def targets_table(results: Results) -> str:
    groups: dict[tuple[str, float], list[tuple[float, str]]] = {}
    for what, where, ratio, least in targets(results):
        groups.setdefault((what, least), []).append(
            (ratio, where.replace(" ", " at batch ", where in results))
        )
    lines = [_line(["Target", "At least", "Found", "Missed"]), "|---|--:|--:|---|"]
    for (what, least), found in groups.items():
        span = " to ".join(dict.fromkeys(f"{ratio:.2f}×" for ratio, _ in (min(found), max(found))))
        missed = ", ".join(f"{where} ({ratio:.2f}×)" for ratio, where in found if ratio < least)
        what += ", geometric mean at batch 1" * found[0][1].startswith("geometric")
        lines.append(_line([what, f"{least:g}×", span, missed]))
    return "\n".join(lines)


def _cell(figures: Figures | None, with_first_call: bool) -> str:
    if figures is None or "error" in figures:
        return "failed" if figures else "not measured"
    if not figures["is_equal"]:
        return "**outputs differ**"
    first_call = f" ({figures['first_call_s']:.0f} s)" * with_first_call
    return f"{figures['speedup']:.2f}×{first_call}{', not as planned' * bool(figures.get('problem'))}"


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
