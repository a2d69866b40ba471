"""The Module tab: what happened to one row's regions, below their settings."""

from collections import defaultdict

from compile_explorer.reports.markup import note, tag
from compile_explorer.results import wording
from compile_explorer.ui.model import advice, blamed, marks, plan_edits
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import summary
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.panels.settings_form import SettingsForm
from compile_explorer.ui.widgets.texts import by_cell, folded_code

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
            self.title.value = tag("p", "Click a module's name to see its settings and what ran.", "ce-soft")
        elif self.kit.changed("detail", state.inspected, state.regions, state.activity, state.profile):
            self.title.value = _title(self.kit.outline, state.inspected)
            self.text.value = _detail(self.kit.outline, state, state.inspected)


def diagnosis_rows(rows: list[tuple[str, str]]) -> str:
    cells = "".join(tag("dt", title, "ce-soft") + tag("dd", by_cell(text)) for title, text in rows)
    return f'<dl class="ce-findings">{cells}</dl>'


def _title(outline: Outline, index: int) -> str:
    row = outline.rows[index]
    selector = plan_edits.describe(outline, set(row.nodes))
    facts = [row.label, f"{row.parameters:,} parameters", *(text for _, text in outline.tags(index))]
    name = selector if isinstance(selector, str) else _some(list(selector))
    return tag("span", name, "ce-title") + tag("span", " · ".join(facts), "ce-soft")


def _detail(outline: Outline, state: State, index: int) -> str:
    row = outline.rows[index]
    parts = []
    if state.profile and (
        costs := [state.profile.eager[n.path] for n in row.nodes if n.path in state.profile.eager]
    ):
        parts.append(
            tag("p", f"Profile: {wording.milliseconds(sum(cost.ms for cost in costs))} of an eager step.")
        )
    parts += [diagnosis_rows(rows) for rows in blamed.findings_at(state, row.nodes)]
    regions = plan_edits.regions_at(state.regions, row.nodes, outline)
    if not regions:
        return "".join([*parts, tag("p", "It is not compiled. Flip its switch, or change a setting.")])
    if regions[0].node not in row.nodes and row.nodes[0] in regions[0].node.walk():
        parts.append(
            tag("p", f"It is part of the region {regions[0].path or '@root'}, which this describes.")
        )
    ran, is_watched = state.what_ran(), state.activity is not None and state.activity.kind == "monitor"
    paths = [ran[region.node] for region in regions if region.node in ran]
    if len(paths) < len(regions):
        waiting = wording.count(len(regions) - len(paths), "region")
        parts.append(
            tag("p", f"Not yet run with these settings: {waiting}.{'' if is_watched else ' Press Run.'}")
        )
    if state.activity and paths:
        parts.append(_regions(state.activity, paths))
    return "".join(parts)


def _regions(activity: Activity, paths: list[str]) -> str:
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
    sections = [
        tag("h4", _some(alike[kind]), "ce-region") + _region(activity, alike[kind][0])
        for kind in kinds[:_MOST_EXPLAINED]
    ]
    if len(kinds) > _MOST_EXPLAINED:
        sections.append(tag("p", "The others are explained on their own rows.", "ce-soft ce-region"))
    return tag("p", summary.tally(activity, paths)) + "".join(sections)


def _region(activity: Activity, path: str) -> str:
    status, state = activity.status(path), activity.state(path)
    chip = f'<span class="ce-chip" data-state="{state}">{marks.state_text(state)}</span>'
    parts = [f"<p>{chip} {tag('span', advice.meaning(status, state))}</p>"]
    if status.calls:
        facts = [
            status.backend,
            f"{wording.count(status.calls, 'call')}, {status.eager_calls:,} eager",
            f"{wording.count(status.graphs_built, 'graph')} built in {wording.seconds(status.compile_s)}",
        ]
        parts.append(tag("p", " · ".join(facts), "ce-soft"))
    graphs = set(status.graphs)
    if sharers := [
        p for p, other in activity.statuses.items() if p != path and graphs.intersection(other.graphs)
    ]:
        parts.append(tag("p", f"Shares its graph with {_some(sharers)}."))
    if status.reason and not (status.breaks and status.reason == "\n".join(map(str, status.breaks))):
        parts.append(note(by_cell(status.reason), "error" if state == "fell_back" else "plain"))
    parts += [note(by_cell(text), "warning") for text in status.notes]
    if status.cuda_graphs:
        parts.append(note(str(status.cuda_graphs), "warning" if status.cuda_graphs.why_not else "plain"))
    is_only_traced = activity.kind == "check" and state in ("compiled", "reused") and not status.recompiles
    if (
        step := "It traces. Press Run to see whether it pays."
        if is_only_traced
        else advice.next_step(status, state)
    ):
        parts.append(f"<p><b>Next:</b> {tag('span', by_cell(step))}</p>")
    sections = {
        "Graph breaks": [by_cell(f"{b.file}:{b.line}\n    {b.source}\n{b.cause}") for b in status.breaks],
        "Recompiles": [f"{recompile.cause}\n    {recompile.guard}" for recompile in status.recompiles[-8:]],
        "Thunder's splits": ["\n".join(status.splits)] if status.splits else [],
        "Executors that ran": [", ".join(status.executors)] if status.executors else [],
    }
    parts += [
        tag("h4", title) + "".join(tag("pre", t) for t in texts) for title, texts in sections.items() if texts
    ]
    artifacts = activity.result.artifacts if activity.result else {}
    found = next((artifacts[owner] for owner in (path, *sharers) if artifacts.get(owner)), {})
    if status.graphs and not activity.result and activity.kind != "monitor":
        parts.append(tag("p", "A finished Run also shows its graph and generated code here.", "ce-soft"))
    return "".join([*parts, *(folded_code(title, _clipped(text)) for title, text in found.items())])


def _some(paths: list[str]) -> str:
    named = ", ".join(path or "@root" for path in paths[:_MOST_NAMED])
    return named if len(paths) <= _MOST_NAMED else f"{named} and {len(paths) - _MOST_NAMED} more"


def _clipped(text: str) -> str:
    if len(text) <= _LONGEST_ARTIFACT:
        return text
    return f"{text[:_LONGEST_ARTIFACT]}\n… The whole text is in ex.results[-1].artifacts."
