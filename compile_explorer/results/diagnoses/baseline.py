"""What a check or a script's run compiled, as a file that later ones are held against.

The file holds nothing that changes from run to run or between machines: no time, folder, line number or address.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, Literal

import pydantic

from compile_explorer.errors import FileError
from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath
from compile_explorer.formats.saved_file import SavedFile
from compile_explorer.formats.validation import Record
from compile_explorer.results.diagnoses.rehearsal import Rehearsal
from compile_explorer.runtime.status import CudaGraphs, GraphBreak, RegionStatus

ROOT = "@root"

Source = Literal["check", "run"]
Replays = Literal["never", "in part", "whole"]
KINDS = {"check": Kind.BASELINE, "run": Kind.RUN_BASELINE}
_WRITERS = {
    "check": "A check's save() writes a check's.",
    "run": "compile-explorer run --save writes a run's.",
}
_WITHOUT_CODE = ("eager", "aot_eager")
_ADDRESS = re.compile(r"0x[0-9a-f]+|\b\d{9,}\b")
_CELL = re.compile(r"<.*>|\d+\.py")


class SavedBreak(Record):
    file: str
    source: str
    cause: str


class SavedRegion(Record):
    state: Literal["compiled", "partial", "no_graph", "fell_back", "never_called"]
    """Which of several alike regions builds their graph is chance, so `reused` counts as `compiled`."""
    graphs: pydantic.NonNegativeInt
    breaks: tuple[SavedBreak, ...] = ()
    recompiles: tuple[str, ...] = ()
    not_linked: bool = False
    skipped: tuple[str, ...] = ()
    """The functions that its breaks leave eager."""
    has_eager_calls: bool = False
    generates_no_code: bool = False
    asks_for_cuda_graphs: bool = False
    no_cuda_graph: tuple[str, ...] = ()
    """Each cause, with the text of its line. Only a rehearsal knows this, and whether it asks."""
    replays: Replays = "never"
    """As a CUDA graph. Only steps that ran on a card know this."""
    replays_backward: bool = False


class Baseline(SavedFile):
    """Version 1 lacks all that follows `graphs` but the regions, and in those all that follows `not_linked`."""

    FORMAT = "compile_explorer.check"
    VERSION = 2
    NOUN = "baseline"
    HINT = " ".join(_WRITERS.values())

    of: Source = "check"
    workload: str
    torch: str
    transformers: str
    graphs: pydantic.NonNegativeInt
    steps: pydantic.NonNegativeInt = 0
    """Of a run."""
    linked: tuple[str, ...] = ()
    """The models that the plan links into one graph."""
    eager_modules: pydantic.NonNegativeInt = 0
    """How many modules without children lie outside all that ran compiled."""
    untraced_quantisation: str = ""
    is_rehearsal: bool = False
    compiled_by_generate: tuple[str, ...] = ()
    remedies: dict[str, str] = pydantic.Field(default_factory=dict)
    """By the line of each break. They are for the reader, and are never compared."""
    regions: dict[str, SavedRegion]


@dataclass(frozen=True)
class Layout:
    """What a baseline has to know of a model and its plan, beside the regions' statuses."""

    modules: frozenset[str] = frozenset()
    linked: tuple[str, ...] = ()
    """The paths of the models that the plan links."""
    backends: Mapping[str, str] = field(default_factory=dict)
    """The plan's, by region, where another backend ran in their place."""


def baseline_of(
    workload: str,
    statuses: Mapping[str, RegionStatus],
    layout: Layout,
    rehearsal: Rehearsal | None = None,
    **fields: Any,
) -> Baseline:
    compiled = {*layout.linked, *(path for path, status in statuses.items() if status.graphs)}
    parents = {path.rpartition(".")[0] for path in layout.modules if path}
    return Baseline(
        **Baseline.header(),
        workload=workload,
        torch=version("torch").partition("+")[0],
        transformers=version("transformers"),
        graphs=len({number for status in statuses.values() for number in status.graphs}),
        linked=tuple(path or ROOT for path in layout.linked),
        eager_modules=sum(compiled.isdisjoint(with_parents(path)) for path in layout.modules - parents),
        remedies={b.source: b.remedy.text for status in statuses.values() for b in status.breaks},
        is_rehearsal=rehearsal is not None,
        compiled_by_generate=rehearsal.compiled_by_generate if rehearsal else (),
        regions={
            path or ROOT: _saved_region(path, status, layout.backends.get(path, status.backend), rehearsal)
            for path, status in statuses.items()
        },
        **fields,
    )


def with_parents(path: str) -> list[str]:
    """The path, then that of each module around it. Nothing is around `@loss`."""
    parts = path.split(".") if path else []
    return [".".join(parts[:end]) for end in range(len(parts), 0 if path.startswith("@") else -1, -1)]


def save_baseline(baseline: Baseline, path: FilePath, overwrite: bool) -> None:
    data = baseline.model_dump(mode="json", exclude_defaults=True)
    # One line for each region, so that a diff names the region beside what has changed.
    regions = ",\n".join(f"  {_json(name)}: {_json(region)}" for name, region in data.pop("regions").items())
    head = "".join(f" {_json(name)}: {_json(value)},\n" for name, value in data.items())
    save(path, f'{{\n{head} "regions": {{\n{regions}\n }}\n}}\n', KINDS[baseline.of], overwrite)


def load_baseline(path: FilePath, of: Source = "check") -> Baseline:
    baseline = Baseline.load(path)
    if baseline.of != of:
        raise FileError(
            f"Cannot use {path} as {KINDS[of]}: it is {KINDS[baseline.of]}, of other steps. {_WRITERS[of]}"
        )
    return baseline


def saved_break(found: GraphBreak) -> SavedBreak:
    name = re.split(r"[/\\]", found.file)[-1]  # A result may come from another system.
    cause = _ADDRESS.sub("…", found.cause.partition(": ")[0])
    return SavedBreak(file="a cell" if _CELL.fullmatch(name) else name, source=found.source, cause=cause)


def _saved_region(
    path: str, status: RegionStatus, backend: object, rehearsal: Rehearsal | None
) -> SavedRegion:
    unrecorded = rehearsal.no_cuda_graph if rehearsal else ()
    state: Any = {"reused": "compiled", "pending": "never_called"}.get(status.state, status.state)
    causes = dict.fromkeys(_ADDRESS.sub("…", found.cause) for found in status.recompiles)
    return SavedRegion(
        state=state,
        graphs=len(status.graphs),
        breaks=tuple(map(saved_break, status.breaks)),
        recompiles=tuple(causes),
        not_linked=bool(status.not_linked),
        skipped=tuple(sorted({name for found in status.breaks for name in found.skipped})),
        has_eager_calls=status.ran_compiled and status.eager_calls > 0,
        generates_no_code=backend in _WITHOUT_CODE,
        asks_for_cuda_graphs=rehearsal is not None and path in rehearsal.asking,
        no_cuda_graph=tuple(
            sorted({each.known_as for each in unrecorded if each.path in with_parents(path)})
        ),
        replays=_replays(status.cuda_graphs),
        replays_backward=bool(status.cuda_graphs and status.cuda_graphs.backward_replays),
    )


def _replays(usage: CudaGraphs | None) -> Replays:
    """That the last call had a new shape is chance, and does not count."""
    if not (usage and usage.replayed):
        return "never"
    return "in part" if usage.is_refused else "whole"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
