"""A watched program as a document, for the widget, the report and the terminal."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from compile_explorer.monitoring.digest import Digest
from compile_explorer.monitoring.ranks import slowest
from compile_explorer.monitoring.totals import EARLIER_PLANS
from compile_explorer.present.document import Aside, Code, Details, Document, Section, Table, Tile
from compile_explorer.present.wording import count, duration, duration_ms, some
from compile_explorer.results import comparison_report
from compile_explorer.results.findings import as_sentences, findings, region_details, regions_in_words
from compile_explorer.results.result import Result
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.ui.monitor.step_plot import memory_figure, steps_figure
from compile_explorer.ui.plots.summary import short_plan

_LINES_IN_PICTURE = 30
NO_VERDICT = Aside("These steps are not paired with eager ones, so they give no verdict. A trial does.")
NO_STEPS = (
    "No step yet. One starts with each model(...) or model.generate(...). Calls of model.forward(...) are not "
    "seen, nor are those inside your own compiled function: put applied.step() around them."
)


def run_document(models: Sequence[Sequence[Digest]], functions: Sequence[RegionStatus]) -> Document:
    """Each model has a digest from each rank."""
    document: Document = [*map(_model, models)]
    if functions:
        blocks: Document = [*region_lines(functions), *region_details(functions)]
        document.append(Section("Functions that the program compiled", blocks))
    return document


def for_picture(digest: Digest, rules: Mapping[int, str], trials: Sequence[Result]) -> Document:
    """What a saved notebook shows below the tree."""
    document: Document = [headline(digest)]
    if digest.paces:
        document += [steps_figure(digest, rules), memory_figure(digest, rules)]
    for title, table in (
        ("Plans", paces_table(digest, rules)),
        ("Compiles", compiles_table(digest)),
        ("Trials against eager", _trials_table(trials)),
    ):
        rows = table.rows[-_LINES_IN_PICTURE:]
        part = f", the last {len(rows)} of {len(table.rows):,} lines" * (len(rows) < len(table.rows))
        document += [f"{title}{part}:", Table(table.titles, rows)] if rows else []
    return document


def trials_report(trials: Sequence[Result]) -> Document:
    """Trials of the same calls are compared with each other."""
    by_workload: dict[str, dict[str, Result]] = defaultdict(dict)
    for index, result in enumerate(trials):
        by_workload[result.workload][f"{index}: {short_plan(result.plan)}"] = result
    return [
        Section("Trials against eager", [workload, *comparison_report.report(results, {})])
        for workload, results in by_workload.items()
    ]


def _trials_table(trials: Sequence[Result]) -> Table:
    titles = ("Verdict", "Speed-up", "Step", "Eager", "Compile", "Outputs")
    rows = [
        [str(index), *map(comparison_report.cells(result).__getitem__, titles), short_plan(result.plan)]
        for index, result in enumerate(trials)
    ]
    return Table(["Trial", *titles, "Rules"], rows)


def _model(digests: Sequence[Digest]) -> Section:
    shown, rank = slowest(digests), _which_rank(digests)
    steps: Document = [_ranks_table(digests)] if rank else []
    steps += [steps_figure(shown), memory_figure(shown), paces_table(shown)] if shown.paces else []
    steps += [compiles_table(shown)] if shown.compiles else []
    plans = "\n".join(f"plan {plan.number}, from step {plan.step:,}: {plan.code}" for plan in shown.plans)
    details = Details("Steps and compiles", [*steps, Code(plans), NO_VERDICT], is_open=True)
    blocks: Document = [*region_lines(shown.regions), *[NO_STEPS] * (not shown.step_count), details]
    return Section(f"{shown.name}{rank}: {headline(shown)}", [*blocks, *region_details(shown.regions)])


def compiles_table(digest: Digest) -> Table:
    """Layers that compiled in one step for one cause share a line."""
    lines = []
    for number, compiles in digest.marks.items():
        step, causes = compiles[0].step, defaultdict(list)
        for found in compiles:
            causes[found.cause].append(found)
        for cause, alike in causes.items():
            seconds = duration(sum(found.seconds for found in alike))
            lines.append([f"▼{number}", f"{step:,}", some(found.path for found in alike), seconds, cause])
    return Table(["Mark", "Step", "Layer", "Time", "Compiled because of"], lines)


def paces_table(digest: Digest, rules: Mapping[int, str] | None = None) -> Table:
    """`rules` has each plan in words, by its number."""
    has_host = any(pace.host_ms is not None for pace in digest.paces)
    lines = [
        [
            "earlier" if pace.plan == EARLIER_PLANS else str(pace.plan),
            pace.kind,
            f"{pace.steps:,}",
            *map(duration_ms, (pace.ms, pace.p95_ms, pace.call_ms, *[pace.host_ms] * has_host)),
            *([rules.get(pace.plan, "")] if rules else []),
        ]
        for pace in digest.paces
    ]
    titles = ["Plan", "Kind", "Steps", "Median", "p95", "In the model"]
    return Table([*titles, *["Host"] * has_host, *["Rules"] * bool(rules)], lines)


def _ranks_table(digests: Sequence[Digest]) -> Table:
    last, lines = slowest(digests), []
    for each in digests:
        pace = each.main_pace
        times = [duration_ms(pace.ms), duration_ms(pace.call_ms)] if pace else ["–", "–"]
        name = f"{each.rank}{' (slowest)' * (each is last)}"
        states = regions_in_words(each.regions) if each.regions else "–"
        lines.append([name, f"{each.step_count:,}", *times, duration(each.compile_s), states])
    return Table(["Rank", "Steps", "Median", "In the model", "Compiling", "Regions"], lines)


def _which_rank(digests: Sequence[Digest]) -> str:
    """Empty for a single process."""
    shown = slowest(digests)
    if shown.ranks == 1:
        return ""
    if len(digests) == shown.ranks:
        return f" (rank {shown.rank}, the slowest of {shown.ranks})"
    return f" (rank {shown.rank}, the slowest of the {len(digests)} of {shown.ranks} that have reported)"


def headline(digest: Digest) -> str:
    parts = [count(digest.step_count, "step")]
    if pace := digest.main_pace:
        parts.append(f"{duration_ms(pace.ms)} a step ({pace.kind}, median)")
    if digest.compiles:
        parts.append(f"{duration(digest.compile_s)} compiling")
    if digest.pauses:
        parts.append(count(digest.pauses, "pause"))
    return ", ".join(parts)


def tiles(digest: Digest) -> list[Tile]:
    step = Tile("Step", "–", "none has ended without a compile")
    if pace := digest.main_pace:
        step = Tile(
            f"Step, plan {pace.plan}", duration_ms(pace.ms), f"{pace.kind}, p95 {duration_ms(pace.p95_ms)}"
        )
    return [
        step,
        Tile("Steps", f"{digest.step_count:,}", count(digest.pauses, "pause")),
        Tile("Compile time", duration(digest.compile_s), f"in {count(digest.steps_with_compiles, 'step')}"),
    ]


def region_lines(statuses: Sequence[RegionStatus]) -> list[str]:
    if not statuses:
        return ["Nothing is compiled."]
    lines = [regions_in_words(statuses), *as_sentences(findings(statuses))]
    lines += dict.fromkeys(status.not_linked for status in statuses if status.not_linked)
    eager = Counter({s.path or "@root": s.eager_calls for s in statuses if s.state in ("compiled", "reused")})
    if eager := +eager:
        lines.append(f"ran eager: {count(eager.total(), 'call')} of {', '.join(eager):.200}")
    return lines
