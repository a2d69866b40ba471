"""What each batch of a trial took and caused."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from pydantic import NonNegativeFloat

from compile_explorer.plans.literals import literal
from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Table
from compile_explorer.present.wording import count, duration, duration_ms

Shapes = dict[str, tuple[int, ...]]

_TITLES = ["Batch", "Shapes", "Step", "Eager", "Compile", "What it caused"]
_SHOWN_TENSORS = 3


@dataclass(frozen=True, kw_only=True)
class Batch:
    shapes: Shapes
    """Of each tensor, by the argument that it is or lies in."""
    step_ms: NonNegativeFloat
    """The median over the timed steps on it."""
    eager_step_ms: NonNegativeFloat
    compile_s: NonNegativeFloat
    """What regions spent on compiling in steps on it."""
    recompiled: bool
    """Whether a region that had a graph needed another for it."""
    recompiles: tuple[str, ...]
    """Why, each with the first region that it happened in."""
    ran_eager: bool
    """Whether a region ran it eager, because it was at its `recompile_limit`."""


def batch_table(batches: Sequence[Batch], most: int) -> Table:
    """Batches of the same shapes share a row, unless one caused something. Those that did are kept first."""
    groups: dict[object, list[int]] = {}
    for index, batch in enumerate(batches):
        key = index if _is_eventful(batch) else (tuple(batch.shapes.items()), batch.ran_eager)
        groups.setdefault(key, []).append(index)
    kept = sorted(groups.values(), key=lambda group: not _is_eventful(batches[group[0]]))[:most]
    names = _telling_names(batches)
    rows = [_row(group, [batches[index] for index in group], names) for group in sorted(kept)]
    if left_out := len(batches) - sum(map(len, kept)):
        rows.append([f"{left_out:,} more", "", "", "", "", ""])
    return Table(_TITLES, rows)


def batches_in_words(batches: Sequence[Batch]) -> str:
    kinds = len({tuple(batch.shapes.items()) for batch in batches})
    recompiled, eager = sum(b.recompiled for b in batches), sum(b.ran_eager for b in batches)
    words = f"{count(len(batches), 'batch', 'batches')} of {count(kinds, 'shape')}"
    words += f"; {recompiled or 'none'} caused a recompile"
    return words + (f", and {eager} ran eager at the recompile limit" if eager else "")


def advice(plan: Plan, suggested: Plan) -> str:
    changed = (new.settings for old, new in zip(plan.rules, suggested.rules, strict=False) if old != new)
    typed = dict.fromkeys(f"dynamic={literal(settings.dynamic)}" for settings in changed if settings)
    return (
        f"With {' and '.join(typed)}, the first graph serves these sizes. A size of 1, and a change other than "
        "in size, still need graphs of their own."
    )


def _row(numbers: list[int], alike: list[Batch], names: list[str]) -> list[str]:
    first = alike[0]
    shown = [f"{name} {list(first.shapes[name])}".strip() for name in names if name in first.shapes]
    more = f"\nand {len(shown) - _SHOWN_TENSORS} more" if len(shown) > _SHOWN_TENSORS else ""
    caused = [f"recompile in {cause}" for cause in first.recompiles[:1]]
    caused += [f"and {count(len(first.recompiles) - 1, 'other cause')}"] * (len(first.recompiles) > 1)
    caused += ["ran eager at the recompile limit"] * first.ran_eager
    return [
        str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]} and {len(numbers) - 1:,} alike",
        ",\n".join(shown[:_SHOWN_TENSORS]) + more or "no tensors",
        duration_ms(median(batch.step_ms for batch in alike)),
        duration_ms(median(batch.eager_step_ms for batch in alike)),
        duration(first.compile_s) if first.compile_s else "",
        ", ".join(caused) or ("first compile" if first.compile_s else ""),
    ]


def _is_eventful(batch: Batch) -> bool:
    return batch.recompiled or batch.compile_s > 0


def _telling_names(batches: Sequence[Batch]) -> list[str]:
    """The tensors whose shapes differ between batches, or else all."""
    names = list(dict.fromkeys(name for batch in batches for name in batch.shapes))
    return [name for name in names if len({batch.shapes.get(name) for batch in batches}) > 1] or names
