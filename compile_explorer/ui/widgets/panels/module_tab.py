"""The Module tab: what happened to one row's regions, below their settings."""

from collections import defaultdict
from dataclasses import replace

from compile_explorer.present.document import Aside, Code, Details, Document, Labelled, Note, Section
from compile_explorer.present.markup import tag
from compile_explorer.present.wording import count, duration, memory, some
from compile_explorer.results.findings import eager_parts, remedy_in_words
from compile_explorer.runtime.status import GraphBreak
from compile_explorer.ui.editing import editor
from compile_explorer.ui.model import advice, blamed, hot_spots, marks, plan_edits
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import summary
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.panels.settings_form import SettingsForm
from compile_explorer.ui.widgets.texts import html_of

_MOST_NAMED = 4
_MOST_EXPLAINED = 4


class DetailPanel:
    tab = "Module", "One module's settings, and what ran"

    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.title, self.text = kit.html("", "ce-detail"), kit.html("", "ce-detail")
        self.form = SettingsForm(kit)
        self._form_box = kit.stack(self.form.widget)
        self.mend = kit.button("Use the remedy", "Change the plan; Undo brings yours back", self._mend)
        self.offer = kit.html()
        self._offer_box = kit.stack(self.offer, kit.line(self.mend))
        self.widget = kit.stack(self.title, self._form_box, self._offer_box, self.text)

    def _mend(self) -> None:
        editor.set_plan(self.kit.store, advice.mended_plan(self.kit.outline, self.kit.store.state)[0])

    def draw(self, state: State) -> None:
        set_visible(self._form_box, state.inspected is not None)
        self.form.draw(state)
        offer = advice.mended_plan(self.kit.outline, state)[1]
        set_visible(self._offer_box, bool(offer))
        self.offer.value = html_of(Note(offer)) if offer else ""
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
    parts = hot_spots.findings_at(state.profile, row.nodes)
    parts += blamed.findings_at(state, row.nodes)
    regions = plan_edits.regions_at(state.regions, row.nodes, outline)
    if not regions:
        return [*parts, "It is not compiled. Flip its switch, or change a setting."]
    if regions[0].node not in row.nodes and row.nodes[0] in regions[0].node.walk():
        parts.append(f"It is part of the region {regions[0].path or '@root'}, which this describes.")
    ran, is_watched = state.what_ran(), state.activity is not None and state.activity.kind == "monitor"
    paths = [ran[region.node] for region in regions if region.node in ran]
    if waiting := len(regions) - len(paths):
        press = "" if is_watched else " Press Check." if state.why_not_runnable else " Press Run."
        parts.append(f"Not yet run with these settings: {count(waiting, 'region')}.{press}")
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
    if status.weight_copy_bytes:
        parts.append(f"It runs on a copy of its weights, which takes {memory(status.weight_copy_bytes)}.")
    graphs = set(status.graphs)
    sharers = [p for p, other in activity.statuses.items() if p != path and graphs.intersection(other.graphs)]
    if sharers:
        parts.append(f"Shares its graph with {some(sharers, _MOST_NAMED)}.")
    parts += [f"What runs eager: {text}." for _, text in eager_parts([status])]
    if status.reason and (not status.breaks or 0 < status.eager_calls < status.calls or state == "fell_back"):
        parts.append(Note(status.reason, "error" if state == "fell_back" else "plain"))
    parts += [Note(text, "warning") for text in status.notes]
    if status.cuda_graphs:
        parts.append(Note(str(status.cuda_graphs), "warning" if status.cuda_graphs.why_not else "plain"))
    step = advice.next_step(status, state)
    if activity.kind == "check" and state in ("compiled", "reused") and not status.recompiles:
        step = "It traces. Press Run to see whether it pays."
    parts += [Labelled("Next:", step)] if step else []
    if status.breaks:
        parts.append(Section("Graph breaks", [block for found in status.breaks for block in _break(found)]))
    sections = {
        "Recompiles": [f"{recompile.cause}\n    {recompile.guard}" for recompile in status.recompiles[-8:]],
        "Thunder's splits": ["\n".join(status.splits)] if status.splits else [],
        "Executors that ran": [", ".join(status.executors)] if status.executors else [],
    }
    parts += [Section(title, [*map(Code, texts)]) for title, texts in sections.items() if texts]
    if status.graphs and not (activity.result and activity.result.kernels) and activity.kind != "monitor":
        parts.append(Aside("A finished Run also shows its source, graph and kernels below."))
    return parts


def _break(found: GraphBreak) -> Document:
    hints: Document = [Details("Dynamo's hints", [*found.remedy.hints])] if found.remedy.hints else []
    place = Code(f"{found.file}:{found.line}\n    {found.source}\n{found.cause}")
    return [place, Labelled("Remedy:", remedy_in_words(replace(found, source=""))), *hints]
