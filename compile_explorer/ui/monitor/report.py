"""A watched program as one page that needs no other file, and as text."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from html import escape

from matplotlib.figure import Figure

from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath
from compile_explorer.monitoring.digest import Digest
from compile_explorer.monitoring.ranks import Ranks, slowest
from compile_explorer.reports import html_report
from compile_explorer.reports.markup import tag
from compile_explorer.reports.theme import LIGHT, png
from compile_explorer.results import wording
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.ui.monitor import words
from compile_explorer.ui.monitor.step_plot import draw_steps

_MOST_REWRITES = 5


def save_report(
    path: FilePath,
    title: str,
    own: Mapping[Ranks, Digest],
    functions: Sequence[RegionStatus],
    remarks: Sequence[str] = (),
    *,
    overwrite: bool = False,
) -> None:
    """Several ranks may write the same file. Each writes again if another has published since it looked."""
    written = None
    for _ in range(_MOST_REWRITES):
        models = [ranks.gather(digest) for ranks, digest in own.items()]
        if models == written or (written and any(ranks.is_cut_off for ranks in own)):
            return
        save(path, page(title, models, functions, remarks), Kind.RUN_REPORT, overwrite)
        written = models


def page(
    title: str, models: Sequence[Sequence[Digest]], functions: Sequence[RegionStatus], remarks: Sequence[str]
) -> str:
    body = [tag("h1", "What the program did"), tag("p", title), *(tag("p", remark) for remark in remarks)]
    body += [*map(_model, models), tag("p", words.NO_VERDICT)]
    if functions:
        body += [tag("h2", "Functions that the program compiled"), _regions(functions)]
    return html_report.document(title, body)


def text(models: Sequence[Sequence[Digest]], functions: Sequence[RegionStatus]) -> str:
    lines = []
    for digests in models:
        shown, rank = slowest(digests), words.which_rank(digests)
        lines.append(f"{shown.name}{rank and f' ({rank})'}: {words.headline(shown)}")
        lines += [f"  {line}" for line in words.region_lines(shown.regions)]
    if functions:
        lines += ["Functions that the program compiled:", *(f"  {x}" for x in words.region_lines(functions))]
    return "\n".join(map(wording.printable, lines))


def _model(digests: Sequence[Digest]) -> str:
    shown, rank = slowest(digests), words.which_rank(digests)
    parts = [tag("h2", shown.name), tag("p", words.headline(shown) if shown.step_count else words.NO_STEPS)]
    if rank:
        parts += [tag("p", f"The figures are those of {rank}."), _table(words.ranks_table(digests))]
    if shown.points:
        figure = Figure(figsize=(7.2, 2.8), facecolor="white")
        draw_steps(figure.add_axes((0.08, 0.18, 0.89, 0.7)), shown, LIGHT)
        picture, alt = b64encode(png(figure, transparent=False)).decode(), escape(words.headline(shown))
        parts.append(
            f'<img src="data:image/png;base64,{picture}" alt="{alt}" width="720" style="max-width: 100%">'
        )
        parts.append(_table(words.paces_table(shown)))
    if shown.compiles:
        parts.append(_table(words.compiles_table(shown)))
    plans = "\n".join(f"plan {plan.number}, from step {plan.step:,}: {plan.code}" for plan in shown.plans)
    return "".join([*parts, tag("pre", plans), _regions(shown.regions)])


def _regions(statuses: Sequence[RegionStatus]) -> str:
    rows = [
        (s.path or "@root", s.state, s.backend, f"{s.calls:,}", f"{s.eager_calls:,}", s.reason)
        for s in statuses
    ]
    titles = ("Region", "State", "Backend", "Calls", "Eager calls", "Why")
    folded = html_report.folded(wording.count(len(rows), "region"), [titles, *rows]) if rows else ""
    return "".join(tag("p", line) for line in words.region_lines(statuses)) + folded


def _table(table: words.Table) -> str:
    return html_report.table([table[0], *table[1]])
