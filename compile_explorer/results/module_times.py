"""What `ce.profile` found."""

import gzip
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Aside, Document, Facts, Labelled, Section, Table
from compile_explorer.present.shown import Shown, as_text
from compile_explorer.present.wording import count, duration_ms, one_line
from compile_explorer.results.forecast import Advice, LibraryRate
from compile_explorer.results.work_kinds import KINDS, Parts, ceiling_of, removable_ms, stacks_of, total_ms
from compile_explorer.runtime.status import RegionStatus

_SHOWN_ROWS = 20


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What a module and everything that it calls take of one step, backward included."""

    host_ms: float
    """Time in Python and on the processor. With a GPU, that is mostly launching kernels."""
    device_ms: float | None
    """Time that the GPU worked for it; None if there is no GPU, or torch cannot trace it."""
    kernels: float | None
    calls: float
    parts: Parts
    share: float
    """Of the step, from 0 to 1."""
    ceiling: float
    """The most that the whole step could gain from compiling this alone."""

    @property
    def ms(self) -> float:
        """The GPU's time if there is one, or else the host's."""
        return self.host_ms if self.device_ms is None else self.device_ms


@dataclass(frozen=True)
class Alike:
    """The same place in every repeated block, or one module that is in none."""

    class_name: str
    paths: tuple[str, ...]
    eager: Cost
    planned: Cost | None
    """Both are sums. None inside a region, and without a plan."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile(Shown):
    plan: Plan
    workload: str
    parts: Parts
    """The eager step by kind of work. They add up to `eager_step_ms`."""
    planned_parts: Parts | None
    first_token: Parts | None
    later_token: Parts | None
    """For `generate`: the eager step up to its first new token, and the mean of each later one."""
    ceiling: float
    """The most that fusing and removing overhead could gain."""
    library_rate: LibraryRate | None
    """None where the step has no product or convolution, or one whose operations cannot be counted."""
    advice: tuple[Advice, ...]
    """Best first."""
    eager: dict[str, Cost]
    """By path, for each module that the step calls and those that hold it."""
    planned: dict[str, Cost]
    """The same under the plan, without the modules inside a region. Empty for an eager plan."""
    layers: dict[str, Alike]
    """The modules that are called, with alike ones rolled up under a name such as `model.layers.*.mlp`."""
    eager_step_ms: float
    """A step with the profiler off. Host times are scaled to it, and to `step_ms`."""
    step_ms: float | None
    regions: dict[str, RegionStatus]
    notes: tuple[str, ...]
    packed_trace: bytes = field(compare=False)

    def save_trace(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the trace as JSON, for Perfetto."""
        save(path, gzip.decompress(self.packed_trace), Kind.TRACE, overwrite)

    def table(self, rows: int = _SHOWN_ROWS) -> str:
        """The printed form, with that many of the layers that take longest in eager."""
        return as_text(self.document(rows))

    def document(self, rows: int = _SHOWN_ROWS) -> Document:
        eager = [s for s in self.regions.values() if not s.ran_compiled]
        notes = [f"{len(eager)} of {len(self.regions)} regions ran eager. {eager[0].reason}"] if eager else []
        advice: Document = []
        for number, entry in enumerate(self.advice, 1):
            plan = "" if entry.plan is None else f" Plan: {one_line(repr(entry.plan))}"
            advice.append(Labelled(f"{number}. {entry.title}.", entry.why + plan))
        return [
            f"Profile of {self.workload}",
            *overview(self),
            Section("What to try", advice),
            *layer_table(self, rows),
            *notes,
            *self.notes,
        ]


def summed(costs: Sequence[Cost], step_ms: float) -> Cost:
    """Of modules of which none holds another."""
    parts = {kind: sum(cost.parts[kind] for cost in costs) for kind in KINDS}
    on_device = costs[0].device_ms is not None
    return Cost(
        host_ms=sum(cost.host_ms for cost in costs),
        device_ms=sum(cost.device_ms or 0 for cost in costs) if on_device else None,
        kernels=sum(cost.kernels or 0 for cost in costs) if on_device else None,
        calls=sum(cost.calls for cost in costs),
        parts=parts,
        share=total_ms(parts) / step_ms,
        ceiling=ceiling_of(step_ms, removable_ms(parts)),
    )


def overview(profile: Profile) -> Document:
    facts = [("ceiling", f"{profile.ceiling:.2f}×, the most that fusing and removing overhead could gain")]
    if rate := profile.library_rate:
        words = f"{rate.gflops:,.1f} GFLOP/s, {rate.share:.0%} of the rate of a large product"
        facts.append(("libraries", words))
    document: Document = [Facts(facts), stacks_of({"eager": profile.parts, "plan": profile.planned_parts})]
    if profile.first_token:
        document.append(stacks_of({"first token": profile.first_token, "later token": profile.later_token}))
    return document


def layer_table(profile: Profile, rows: int) -> Document:
    """The costliest first."""
    layers = sorted(profile.layers.items(), key=lambda item: -item[1].eager.share)
    lines = [_cells(profile, name, alike) for name, alike in layers[:rows]]
    more = f" {count(len(layers) - rows, 'quicker layer')} left out." * (len(layers) > rows)
    return [
        Table([*lines[0]] if lines else [], [[*line.values()] for line in lines]),
        Aside(
            f"A time includes the modules below. A ceiling is the step's, if only they are compiled.{more}"
        ),
    ]


def _cells(profile: Profile, name: str, alike: Alike) -> Mapping[str, str]:
    cost = alike.eager
    cells = {
        "Modules": name or "@root",
        "Class": alike.class_name + f" × {len(alike.paths)}" * (len(alike.paths) > 1),
        "Share": f"{cost.share:.0%}",
        "Ceiling": f"{cost.ceiling:.2f}×",
        "Eager": _time(cost),
    }
    if profile.planned:
        cells["With the plan"] = _time(alike.planned) if alike.planned else "inside a region"
    cells |= {"Calls": f"{round(cost.calls, 1):,g}", "Mostly": max(KINDS, key=cost.parts.__getitem__)}
    if profile.regions:
        states = (profile.regions[path].state for path in alike.paths if path in profile.regions)
        cells["Region"] = ", ".join(dict.fromkeys(states))
    return cells


def _time(cost: Cost) -> str:
    if cost.kernels is None:
        return duration_ms(cost.ms)
    return (
        f"{duration_ms(cost.ms)} in {count(round(cost.kernels), 'kernel')}, host {duration_ms(cost.host_ms)}"
    )
