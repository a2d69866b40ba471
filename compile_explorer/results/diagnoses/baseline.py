"""A check as a file, and what a later check finds worse than it.

The file holds nothing that changes from run to run or between machines: no time, folder, line number or address.
"""

import json
import re
from collections.abc import Container, Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import pydantic

from compile_explorer.errors import FileError
from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath, header_problem, read_json
from compile_explorer.results import wording
from compile_explorer.results.diagnoses.check import (
    LOSS,
    UNLINKED,
    Check,
    Problem,
    break_problem,
    link_problems,
    problems_of,
)
from compile_explorer.runtime.status import GraphBreak, RegionStatus

FORMAT = "compile_explorer.check"
VERSION = 1

_State = Literal["compiled", "partial", "no_graph", "fell_back", "never_called"]
_RANKS = {"compiled": 0, "partial": 1, "no_graph": 2, "fell_back": 2, "never_called": 2}
_ADDRESS = re.compile(r"0x[0-9a-f]+|\b\d{9,}\b")
_CELL = re.compile(r"<.*>|\d+\.py")


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")


class _Break(_Record):
    file: str
    source: str
    cause: str


class _Region(_Record):
    state: _State
    """Which of several alike regions builds their graph is chance, so `reused` counts as `compiled`."""
    graphs: pydantic.NonNegativeInt
    breaks: tuple[_Break, ...] = ()
    recompiles: tuple[str, ...] = ()
    not_linked: bool = False


class Baseline(_Record):
    workload: str
    torch: str
    transformers: str
    graphs: pydantic.NonNegativeInt
    regions: dict[str, _Region]


def baseline_to_data(check: Check) -> dict[str, Any]:
    content = _baseline_of(check).model_dump(mode="json", exclude_defaults=True)
    return {"format": FORMAT, "version": VERSION} | content


def save_baseline(check: Check, path: FilePath, overwrite: bool) -> None:
    if check.needs_values:
        raise FileError(
            f"A check that stopped early makes no baseline, so {path} is not written. {check.problems[0]}"
        )
    data = baseline_to_data(check)
    # One line for each region, so that a diff names the region beside what has changed.
    regions = ",\n".join(f"  {_json(name)}: {_json(region)}" for name, region in data.pop("regions").items())
    head = "".join(f" {_json(name)}: {_json(value)},\n" for name, value in data.items())
    save(path, f'{{\n{head} "regions": {{\n{regions}\n }}\n}}\n', Kind.BASELINE, overwrite)


def load_baseline(path: FilePath) -> Baseline:
    data = read_json(path)
    if problem := header_problem(data, FORMAT, VERSION, "A check's save() writes one."):
        raise FileError(f"Cannot use {path} as a baseline. {problem}")
    try:
        return Baseline.model_validate({k: v for k, v in data.items() if k not in ("format", "version")})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise FileError(
            f"Cannot use {path} as a baseline. At {'.'.join(map(str, first['loc']))}: {first['msg']}. "
            "Correct it, or save the check again."
        ) from None


def compared(check: Check, baseline: Baseline, modules: Container[str]) -> Check:
    """`modules` are the model's paths: a region that has left the model with its module is no loss."""
    now = _baseline_of(check)
    worse = [
        found
        for path, status in check._statuses().items()
        for found in _worse(path, status, baseline.regions.get(path or "@root"))
    ]
    for name, before in baseline.regions.items():
        path = "" if name == "@root" else name
        is_left_out = check.loss is None if path == LOSS else path in modules and not _overlaps(path, check)
        if is_left_out and before.graphs:
            worse.append(Problem(path, "left eager", "It ran compiled, and the plan no longer selects it."))
    if now.graphs > baseline.graphs:
        worse.append(
            Problem(None, "more graphs", f"{now.graphs:,} in all; the baseline has {baseline.graphs:,}.")
        )
    notes = [
        f"The baseline's {name} was {getattr(baseline, name)}; now it is {getattr(now, name)}."
        for name in ("workload", "torch", "transformers")
        if getattr(baseline, name) != getattr(now, name)
    ]
    return replace(check, regressions=tuple(worse), notes=(*check.notes, *notes))


def _worse(path: str, status: RegionStatus, before: _Region | None) -> Iterator[Problem]:
    if before is None:
        yield from problems_of(path, status)
        return
    now = _region_of(status)
    if not before.not_linked:
        yield from link_problems(path, status)
    if _RANKS[now.state] > _RANKS[before.state]:
        yield from (
            found for found in problems_of(path, status) if found.kind not in ("graph break", UNLINKED)
        )
    if _RANKS[now.state] < _RANKS[before.state] and not before.breaks:
        return  # It ran eager before, so its breaks and its graphs could not show.
    new_breaks = list(_new_breaks(status.breaks, before.breaks))
    yield from (break_problem(path, found) for found in new_breaks)
    if now.graphs > before.graphs and _RANKS[now.state] == _RANKS[before.state] and not new_breaks:
        causes = "; ".join(cause for cause in now.recompiles if cause not in before.recompiles)
        detail = f"It runs {wording.count(now.graphs, 'graph')}, and ran {before.graphs:,}"
        yield Problem(path, "more graphs", f"{detail}: {causes}." if causes else f"{detail}.")


def _new_breaks(breaks: tuple[GraphBreak, ...], before: tuple[_Break, ...]) -> Iterator[GraphBreak]:
    """Each earlier break accounts for one: on a line of the same text, or else one that has been reworded."""
    unmatched, unknown = list(before), []
    for found in breaks:
        if same := next((old for old in unmatched if old.source == found.source), None):
            unmatched.remove(same)
        else:
            unknown.append(found)
    for found in unknown:
        new = _break_of(found)
        if same := next((old for old in unmatched if (old.file, old.cause) == (new.file, new.cause)), None):
            unmatched.remove(same)
        else:
            yield found


def _overlaps(path: str, check: Check) -> bool:
    """Whether it is a region, lies in one or holds one."""
    return any(
        not (path and other) or f"{path}.".startswith(f"{other}.") or other.startswith(f"{path}.")
        for other in check.regions
    )


def _baseline_of(check: Check) -> Baseline:
    return Baseline(
        workload=check.workload,
        torch=version("torch").partition("+")[0],
        transformers=version("transformers"),
        graphs=check.graphs,
        regions={path or "@root": _region_of(status) for path, status in check._statuses().items()},
    )


def _region_of(status: RegionStatus) -> _Region:
    state: Any = {"reused": "compiled", "pending": "never_called"}.get(status.state, status.state)
    causes = dict.fromkeys(_ADDRESS.sub("…", found.cause) for found in status.recompiles)
    return _Region(
        state=state,
        graphs=len(status.graphs),
        breaks=tuple(map(_break_of, status.breaks)),
        recompiles=tuple(causes),
        not_linked=bool(link_problems(status.path, status)),
    )


def _break_of(found: GraphBreak) -> _Break:
    name = Path(found.file).name
    cause = _ADDRESS.sub("…", found.cause.partition(": ")[0])
    return _Break(file="a cell" if _CELL.fullmatch(name) else name, source=found.source, cause=cause)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
