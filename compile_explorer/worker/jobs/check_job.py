"""Tracing a plan: steps run until nothing compiles any more, and none is timed."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from compile_explorer.errors import WorkloadError
from compile_explorer.plans.plan import Plan, settings_of, with_each_settings
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.protocol.context import Context
from compile_explorer.results.diagnoses.baseline import Baseline, Layout
from compile_explorer.results.diagnoses.check_report import LOSS, Check
from compile_explorer.results.diagnoses.regressions import compared
from compile_explorer.runtime.backends import GUARD_FILTER, IN_PLACE_OF
from compile_explorer.runtime.status import GraphBreak
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.torch_private.measuring.fakes import Fakes, needs_values
from compile_explorer.torch_private.measuring.trials import own_shape_history
from compile_explorer.worker.diagnosing.fake_steps import fake_steps, line_of
from compile_explorer.worker.diagnosing.rehearsing import Rehearsing, is_rehearsed, rehearsing
from compile_explorer.worker.stepping.pairing import MOST_RECOMPILES, Pairing, forget_compiled
from compile_explorer.worker.stepping.steps import Steps, prepared_steps, rejections_explained
from compile_explorer.workloads.randomness import own_randomness, seed_step
from compile_explorer.workloads.subject import load_subject
from compile_explorer.workloads.weightless import Weightless, with_weights

_THROUGH_AOT_AUTOGRAD = ("auto", "inductor", "aot_eager", "cudagraphs")


@dataclass(frozen=True)
class CheckJob:
    """See `ce.check`."""

    plan: Plan
    baseline: Baseline | None = None
    card: torch.device | None = None
    """To rehearse for."""

    @property
    def plans(self) -> tuple[Plan, ...]:
        return (with_each_settings(self.plan, _only_tracing),)

    def run(self, context: Context) -> Check:
        workload = context.subject.workload
        if self.card:
            with rehearsing(context, self.card) as on_card:
                found = self._trace(on_card.steps, on_fakes=True, on_card=on_card)
        elif isinstance(workload, Weightless):
            with fake_steps(context, Fakes()) as fake:
                found = self._trace(fake, on_fakes=True)
        else:
            with context.exclusive(), prepared_steps(context) as steps:
                return self._trace(steps, on_fakes=False)
        if not (found.needs_values and workload.layers and isinstance(workload, Weightless)):
            return found
        context.progress("Building random weights, since the step needs values")
        with own_randomness():
            worker = replace(context.worker, subject=load_subject(with_weights(workload)))
        return self.run(replace(context, worker=worker))

    def _trace(self, steps: Steps, on_fakes: bool, on_card: Rehearsing | None = None) -> Check:
        context, stopped_at, rehearsal = steps.context, None, None
        context.progress("Rehearsing" if on_card else "Tracing")
        forget_compiled(context)
        with own_shape_history(), Pairing(steps) as pairing:
            try:
                if on_fakes:
                    steps.prepare()
                pairing.use(self._rehearsed(context) if on_card else self.plans[0])
                _run_until_steady(pairing, on_card)
            except WorkloadError as error:
                if not (on_fakes and (stopped_at := _line_that_needs_values(error))):
                    raise
            statuses = pairing.applied.status() | ({LOSS: s} if (s := pairing.loss_status()) else {})
            if on_card:
                rehearsal = on_card.report(pairing.applied, statuses, LOSS)
        # No generated code has run, so there are no times and no replays to tell of.
        regions = {path: replace(s, eager_share=None, cuda_graphs=None) for path, s in statuses.items()}
        loss = regions.pop(LOSS, None)
        if on_card and any(status.cause in ("graph_error", "compile_error") for status in regions.values()):
            context.notice("A graph that fails in a rehearsal may well compile and run on a card.")
        elif on_fakes and any(status.cause == "graph_error" for status in regions.values()):
            context.notice(
                "A graph that fails on fake tensors may well run on real ones. Check with weights to know."
            )
        found = Check(
            plan=self.plan,
            workload=context.subject.describe(),
            regions=regions,
            loss=loss,
            on_fake_tensors=on_fakes,
            needs_values=stopped_at,
            untraced_quantisation=context.subject.missing_quantisation,
            rehearsal=rehearsal,
            notes=tuple(context.notes),
            _layout=self._layout(steps.tree),
        )
        return found if self.baseline is None else compared(found, self.baseline)

    def _rehearsed(self, context: Context) -> Plan:
        for name in sorted({s.backend_name for s in settings_of(self.plan) if not is_rehearsed(s)}):
            context.notice(f"{name} cannot compile without a card, so its regions were only traced.")
        return with_each_settings(
            self.plan,
            lambda s: s.model_copy(update={"on_error": "fallback"}) if is_rehearsed(s) else _only_tracing(s),
        )

    def _layout(self, tree: ModuleTree) -> Layout:
        settings = {path: region.settings for path, region in resolve(tree, self.plan).items()}
        settings |= {LOSS: self.plan.function_settings} if self.plan.function_settings else {}
        return Layout(
            frozenset(tree.nodes),
            tuple(model.path for model in tree.components if self.plan.is_linked),
            {path: each.backend if isinstance(each.backend, str) else "" for path, each in settings.items()},
        )


def _only_tracing(settings: Settings) -> Settings:
    """They give the same regions and the same graphs, for which no code is generated."""
    # Settings that differed must go on differing, or their regions would merge and share graphs.
    options: dict[str, Any] = {IN_PLACE_OF: settings}
    options |= {name: value for name, value in (settings.options or {}).items() if name == GUARD_FILTER}
    backend = "aot_eager" if settings.backend in _THROUGH_AOT_AUTOGRAD else "eager"
    changes = {"backend": backend, "mode": None, "options": options, "on_error": "fallback"}
    return settings.model_copy(update=changes | {"freeze_weights": False})


def _run_until_steady(pairing: Pairing, on_card: Rehearsing | None) -> None:
    """A guard that fails in every step only shows as a fallback after several, and so does a growing size."""

    def progress() -> object:
        return pairing.compilations(), on_card and on_card.recordings()

    steps = pairing.steps
    for number in range(MOST_RECOMPILES):
        before = progress()
        # Layers may be dropped at random, and a baseline has to be stable.
        seed_step(number, steps.subject.device)
        for index in range(len(steps.batches)):
            steps.context.check_cancelled()
            with rejections_explained(steps, index):
                steps.run(index)
        if progress() == before:
            return
    steps.context.notice(f"It still compiled after {MOST_RECOMPILES} steps, where the check stopped.")


def _line_that_needs_values(error: WorkloadError) -> GraphBreak | None:
    return line_of(error.__cause__) if error.__cause__ and needs_values(error.__cause__) else None
