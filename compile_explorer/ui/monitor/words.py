"""A watched program as a document, for the widget, the report and the terminal."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from compile_explorer.monitoring.digest import Digest
from compile_explorer.monitoring.ranks import slowest
from compile_explorer.present.document import Aside, Code, Details, Document, Section, Table, Tile
from compile_explorer.present.wording import count, duration, duration_ms, some
from compile_explorer.results.findings import as_sentences, findings, region_details, regions_in_words
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.ui.monitor.step_plot import steps_figure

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


def _model(digests: Sequence[Digest]) -> Section:
    shown, rank = slowest(digests), _which_rank(digests)
    steps: Document = [_ranks_table(digests)] if rank else []
    steps += [steps_figure(shown), paces_table(shown)] if shown.points else []
    steps += [compiles_table(shown)] if shown.compiles else []
    plans = "\n".join(f"plan {plan.number}, from step {plan.step:,}: {plan.code}" for plan in shown.plans)
    details = Details("Steps and compiles", [*steps, Code(plans), NO_VERDICT], is_open=True)
    blocks: Document = [*region_lines(shown.regions), *[NO_STEPS] * (not shown.step_count), details]
    return Section(f"{shown.name}{rank}: {headline(shown)}", [*blocks, *region_details(shown.regions)])


def compiles_table(digest: Digest) -> Table:
    """Layers that compiled in one step for one cause share a line."""
    lines = []
    for number, (step, compiles) in enumerate(digest.compiles_by_step.items(), 1):
        causes = defaultdict(list)
        for found in compiles:
            causes[found.cause].append(found)
        for cause, alike in causes.items():
            seconds = duration(sum(found.seconds for found in alike))
            lines.append([f"▼{number}", f"{step:,}", some(found.path for found in alike), seconds, cause])
    return Table(["Mark", "Step", "Layer", "Time", "Compiled because of"], lines)


def paces_table(digest: Digest) -> Table:
    lines = [
        [
            str(pace.plan),
            pace.kind,
            f"{pace.steps:,}",
            *map(duration_ms, (pace.ms, pace.p95_ms, pace.call_ms)),
        ]
        for pace in digest.paces
    ]
    return Table(["Plan", "Kind", "Steps", "Median", "p95", "In the model"], lines)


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
        Tile("Compile time", duration(digest.compile_s), f"in {count(len(digest.compiles_by_step), 'step')}"),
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
