"""A watched program as one page that needs no other file, or as a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from compile_explorer.file_kinds import RUN_COLUMNS, Kind, run_report_kind, save, table_text
from compile_explorer.files import FilePath
from compile_explorer.monitoring.digest import Digest
from compile_explorer.monitoring.ranks import Ranks
from compile_explorer.monitoring.totals import EARLIER_PLANS
from compile_explorer.present.markup import page
from compile_explorer.results.result import Result
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.ui.monitor import words

_MOST_REWRITES = 5


def save_report(
    path: FilePath,
    title: str,
    own: Mapping[Ranks, Digest],
    functions: Sequence[RegionStatus],
    remarks: Sequence[str] = (),
    trials: Sequence[Result] = (),
    *,
    overwrite: bool = False,
) -> None:
    """Several ranks may write the same file. Each writes again if another has published since it looked."""
    written, kind = None, run_report_kind(path, overwrite)
    for _ in range(_MOST_REWRITES):
        models = [ranks.gather(digest) for ranks, digest in own.items()]
        if models == written or (written and any(ranks.is_cut_off for ranks in own)):
            return
        if kind is Kind.RUN_TABLE:
            content = table_text(RUN_COLUMNS, [row for digests in models for row in _rows(digests)])
        else:
            document = [*remarks, *words.run_document(models, functions), *words.trials_report(trials)]
            content = page(title, "What the program did", document)
        save(path, content, kind, overwrite)
        written = models


def _rows(digests: Sequence[Digest]) -> Iterator[dict[str, Any]]:
    for digest in digests:
        plans = {plan.number: {"first_step": plan.step, "code": plan.code} for plan in digest.plans}
        for pace in digest.paces:
            cells = vars(pace) | {"plan": "earlier" if pace.plan == EARLIER_PLANS else pace.plan}
            yield {"model": digest.name, "rank": digest.rank, **cells, **plans.get(pace.plan, {})}
