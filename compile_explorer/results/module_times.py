"""What `ce.profile` found."""

import gzip
from dataclasses import dataclass, field

from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Document, Table
from compile_explorer.present.shown import Shown, as_text
from compile_explorer.present.wording import duration_ms
from compile_explorer.results.trace import Cost
from compile_explorer.runtime.status import RegionStatus

_SHOWN_ROWS = 20


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile(Shown):
    plan: Plan
    workload: str
    eager: dict[str, Cost]
    """By path, for each module that the step calls and those that hold it."""
    planned: dict[str, Cost]
    """The same under the plan, without the modules inside a region. Empty for an eager plan."""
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
        """The modules that take longest in eager, in the model's order."""
        return as_text(self.document(rows))

    def document(self, rows: int = _SHOWN_ROWS) -> Document:
        paths = self.eager | self.planned
        longest = set(sorted(paths, key=lambda path: -(self.eager.get(path) or self.planned[path]).ms)[:rows])
        sides = {"Eager": self.eager} | ({"Plan": self.planned} if self.planned else {})
        on_device = any(cost.kernels is not None for cost in paths.values())
        figures = {"ms": "GPU ms", "host_ms": "host ms", "kernels": "kernels"} if on_device else {"ms": "ms"}
        table = [["Module", *(f"{side} {title}" for title in figures.values() for side in sides), "Region"]]
        for path in filter(longest.__contains__, paths):
            cells = [
                f"{getattr(costs[path], name):,.{0 if name == 'kernels' else 3}f}" if path in costs else "–"
                for name in figures
                for costs in sides.values()
            ]
            table.append([path or "@root", *cells, self.regions[path].state if path in self.regions else ""])
        more = [f"… and {len(paths) - rows:,} quicker modules"] * (len(paths) > rows)
        planned = "" if self.step_ms is None else f" and {duration_ms(self.step_ms)} with the plan"
        eager = [s for s in self.regions.values() if not s.ran_compiled]
        notes = [f"{len(eager)} of {len(self.regions)} regions ran eager. {eager[0].reason}"] if eager else []
        titles, *lines = (row if self.regions else row[:-1] for row in table)
        return [
            f"Profile of {self.workload}",
            Table(titles, lines),
            *more,
            f"Host times are scaled to a step without the profiler: {duration_ms(self.eager_step_ms)} eager{planned}.",
            *notes,
            *self.notes,
        ]
