"""The `kernels` command."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import compile_explorer as ce
from compile_explorer.cli import options as o
from compile_explorer.cli.answers import Answer, Exit
from compile_explorer.cli.models import TrialOptions
from compile_explorer.cli.plan_options import OnePlanOptions
from compile_explorer.errors import SelectorError
from compile_explorer.present.document import Code, Document, Section
from compile_explorer.present.wording import some
from compile_explorer.runtime.kernels.listing import Kernels
from compile_explorer.runtime.region_kernels import kernels_at
from compile_explorer.sessions.executors import run_job
from compile_explorer.worker.jobs.kernels_job import KernelsJob


def kernels(
    chosen: OnePlanOptions,
    trial: TrialOptions,
    select: Annotated[str | None, typer.Option(help="Only these modules: a path, or any selector.")] = None,
    code: Annotated[bool, typer.Option("--code", help="Also print each generated kernel.")] = False,
    as_json: o.Json = False,
) -> Answer:
    """List what a plan runs: generated kernels and library calls, with their operations and source lines."""
    workload, plan = chosen.load(trial)
    paths = None if select is None else ce.select(workload.skeleton, select)
    if paths == []:
        raise SelectorError(f"The selector {select!r} matches nothing. Leave it out to see every region.")
    regions = run_job(KernelsJob(plan), workload, progress=True, **trial.where)
    alike: dict[object, list[Kernels]] = {}
    for found in (kernels_at(path, regions) for path in paths or regions or [""]):
        alike.setdefault((found.graphs, found.note), []).append(found)
    document = [block for group in alike.values() for block in _document(group, code)]
    has_any = any(group[0] for group in alike.values())
    return Answer(document, {"modules": list(map(_data, alike.values()))}, Exit.OK if has_any else Exit.UNFIT)


def _document(alike: list[Kernels], with_code: bool) -> Document:
    sources = {(k.graph, k.direction, k.name): k.code for k in alike[0] if k.generated and with_code}
    return [
        Section(f"Kernels of {some(each.path for each in alike)}", alike[0].blocks()),
        *(
            Section(f"{name}, in the {way} of graph {n}", [Code(text)])
            for (n, way, name), text in sources.items()
        ),
    ]


def _data(alike: list[Kernels]) -> dict[str, Any]:
    graphs = [asdict(graph) | {"nodes": [node.text for node in graph.nodes]} for graph in alike[0].graphs]
    return {"paths": [each.path for each in alike], "reason": alike[0].reason, "graphs": graphs}
