"""The Module tab: what happened to one row's regions, below their settings."""

from collections import defaultdict

from compile_explorer.present.document import Aside, Code, Details, Document, Labelled, Note, Section
from compile_explorer.present.markup import tag
from compile_explorer.present.wording import count, duration, duration_ms, some
from compile_explorer.ui.model import advice, blamed, marks, plan_edits
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import summary
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.panels.settings_form import SettingsForm
from compile_explorer.ui.widgets.texts import html_of

_MOST_NAMED = 4
_MOST_EXPLAINED = 4
_LONGEST_ARTIFACT = 200_000


class DetailPanel:
    tab = "Module", "One module's settings, and what ran"

    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.title, self.text = kit.html("", "ce-detail"), kit.html("", "ce-detail")
        self.form = SettingsForm(kit)
        self._form_box = kit.stack(self.form.widget)
        self.widget = kit.stack(self.title, self._form_box, self.text)

    def draw(self, state: State) -> None:
        set_visible(self._form_box, state.inspected is not None)
        self.form.draw(state)
        if state.inspected is None:
            self.title.value = html_of(Aside("Click a module's name to see its settings and what ran."))
        elif self.kit.changed("detail", state.inspected, state.regions, state.activity, state.profile):
            self.title.value = _title(self.kit.outline, state.inspected)
            self.text.value = html_of(*_detail(self.kit.outline, state, state.inspected))


def _title(outline: Outline, index: int) -> str:
    row = outline.rows[index]
    selector = plan_edits.describe(outline, set(row.nodes))
    facts = [row.label, f"{row.parameters:,} parameters", *(text for _, text in outline.tags(index))]
    name = selector if isinstance(selector, str) else some(selector, _MOST_NAMED)
    return tag("span", name, "ce-title") + tag("span", " · ".join(facts), "ce-soft")


def _detail(outline: Outline, state: State, index: int) -> Document:
    row = outline.rows[index]
    parts: Document = []
    eager = state.profile.eager if state.profile else {}
    if costs := [eager[node.path].ms for node in row.nodes if node.path in eager]:
        parts.append(f"Profile: {duration_ms(sum(costs))} of an eager step.")
    parts += blamed.findings_at(state, row.nodes)
    regions = plan_edits.regions_at(state.regions, row.nodes, outline)
    if not regions:
        return [*parts, "It is not compiled. Flip its switch, or change a setting."]
    if regions[0].node not in row.nodes and row.nodes[0] in regions[0].node.walk():
        parts.append(f"It is part of the region {regions[0].path or '@root'}, which this describes.")
    ran, is_watched = state.what_ran(), state.activity is not None and state.activity.kind == "monitor"
    paths = [ran[region.node] for region in regions if region.node in ran]
    if waiting := len(regions) - len(paths):
        parts.append(
            f"Not yet run with these settings: {count(waiting, 'region')}.{'' if is_watched else ' Press Run.'}"
        )
    if state.activity and paths:
        parts += _regions(state.activity, paths)
    return parts


def _regions(activity: Activity, paths: list[str]) -> Document:
    """One region of each outcome, the most pressing first."""
    if len(paths) == 1:
        return _region(activity, paths[0])
    alike: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for path in paths:
        status = activity.status(path)
        alike[activity.state(path), status.reason, status.backend].append(path)
    kinds = sorted(alike, key=lambda kind: list(marks.STATE_SIGNS).index(kind[0]))
    # Those that reuse a graph are named with the region that built it.
    kinds = [kind for kind in kinds if kind[:2] != ("reused", "") or ("compiled", "", kind[2]) not in alike]
    parts: Document = [summary.tally(activity, paths)]
    for kind in kinds[:_MOST_EXPLAINED]:
        parts.append(Section(some(alike[kind], _MOST_NAMED), _region(activity, alike[kind][0])))
    return [*parts, *[Aside("The others are explained on their own rows.")] * (len(kinds) > _MOST_EXPLAINED)]


def _region(activity: Activity, path: str) -> Document:
    status, state = activity.status(path), activity.state(path)
    parts: Document = [Labelled(marks.state_text(state), advice.meaning(status, state), state)]
    if status.calls:
        calls = f"{count(status.calls, 'call')}, {status.eager_calls:,} eager"
        built = f"{count(status.graphs_built, 'graph')} built in {duration(status.compile_s)}"
        parts.append(Aside(f"{status.backend} · {calls} · {built}"))
    graphs = set(status.graphs)
    sharers = [p for p, other in activity.statuses.items() if p != path and graphs.intersection(other.graphs)]
    if sharers:
        parts.append(f"Shares its graph with {some(sharers, _MOST_NAMED)}.")
    if status.reason and status.reason != "\n".join(map(str, status.breaks)):  # Those are listed below.
        parts.append(Note(status.reason, "error" if state == "fell_back" else "plain"))
    parts += [Note(text, "warning") for text in status.notes]
    if status.cuda_graphs:
        parts.append(Note(str(status.cuda_graphs), "warning" if status.cuda_graphs.why_not else "plain"))
    step = advice.next_step(status, state)
    if activity.kind == "check" and state in ("compiled", "reused") and not status.recompiles:
        step = "It traces. Press Run to see whether it pays."
    parts += [Labelled("Next:", step)] if step else []
    sections = {
        "Graph breaks": [f"{b.file}:{b.line}\n    {b.source}\n{b.cause}" for b in status.breaks],
        "Recompiles": [f"{recompile.cause}\n    {recompile.guard}" for recompile in status.recompiles[-8:]],
        "Thunder's splits": ["\n".join(status.splits)] if status.splits else [],
        "Executors that ran": [", ".join(status.executors)] if status.executors else [],
    }
    parts += [Section(title, [*map(Code, texts)]) for title, texts in sections.items() if texts]
    artifacts = activity.result.artifacts if activity.result else {}
    found = next((artifacts[owner] for owner in (path, *sharers) if artifacts.get(owner)), {})
    if status.graphs and not activity.result and activity.kind != "monitor":
        parts.append(Aside("A finished Run also shows its graph and generated code here."))
    return [
        *parts,
        *(Details(title, [Code(_clipped(text), is_copyable=True)]) for title, text in found.items()),
    ]


def _clipped(text: str) -> str:
    if len(text) <= _LONGEST_ARTIFACT:
        return text
    return f"{text[:_LONGEST_ARTIFACT]}\n… The whole text is in ex.results[-1].artifacts."
