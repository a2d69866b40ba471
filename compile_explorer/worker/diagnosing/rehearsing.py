"""A check for a card: what it needs, its steps, and torch's decisions on CUDA graphs in plain words."""

import linecache
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any

import torch

from compile_explorer.errors import BackendError, WorkloadError
from compile_explorer.plans.plan import Plan, settings_of
from compile_explorer.plans.settings import Settings
from compile_explorer.protocol.context import Context
from compile_explorer.results.diagnoses.baseline import with_parents
from compile_explorer.results.diagnoses.rehearsal import NoCudaGraph, Rehearsal
from compile_explorer.runtime.apply import Applied, kernels_by_region
from compile_explorer.runtime.kernels.listing import GraphNode
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.torch_private import support
from compile_explorer.worker.diagnosing.fake_steps import FakeSteps, fake_steps, line_of
from compile_explorer.workloads.generation import noting_own_compiles
from compile_explorer.workloads.weightless import Weightless

if TYPE_CHECKING:
    from compile_explorer.torch_private.rehearsing.unlaunched import Cause, Decisions, Refusal, Sizes

REHEARSED_BACKENDS = ("auto", "inductor", "cudagraphs", "aot_eager", "eager", "onnxruntime")
_BUILD_WHILE_COMPILING = ("cpp_wrapper", "fx_wrapper", "use_aoti")
_MOST_SIZES = 8
"""Above this, torch itself warns."""
_MAKES_A_CACHE = (
    "Only the call that makes a static cache is recorded in part, since its lengths start on the host."
)
_ON_A_KNOWN_BATCH = "New ones still come when the same batch is run again."
_CAUSES: dict["Cause", tuple[str, str]] = {
    "host": (
        "a tensor on the host",
        "Make it on the card, or register it as a buffer, so that it moves along.",
    ),
    "written input": (
        "a written input",
        "Write to a copy, or keep the tensor between calls and pass it to torch._dynamo.mark_static_address.",
    ),
    "unsafe": ("an unsafe operation", "Move it out of the region, or compile the modules around it."),
    "changing shape": (
        "a changing shape",
        "Pad to a few sizes. In generate, use a static cache of full length.",
    ),
    "changing int": (
        "a changing shape",
        "Keep the number in a tensor on the card, or to a few values. In generate, use a static cache of full length.",
    ),
    "float": (
        "a changing float",
        "Keep the number in a tensor on the card: pass one in its place, and do not call .item() or float() on it.",
    ),
    "waits": (
        "an operator that waits for the card",
        "Move it out of the region. If it has an _ex form, such as torch.linalg.inv_ex, use that without check_errors.",
    ),
}


def card_to_rehearse(device: torch.device | str, plan: Plan) -> torch.device:
    """Raises unless this torch can rehearse `plan` for it."""
    try:
        card = torch.device(device) if isinstance(device, str | torch.device) else None
    except RuntimeError:
        card = None
    if card is None or card.type != "cuda":
        raise WorkloadError(
            f'A check rehearses for device="cuda", not {device!r:.40}. Leave it out to check where the workload is.'
        )
    if not torch.backends.cuda.is_built() or torch.version.hip or find_spec("triton") is None:
        lack = "no Triton beside it" if torch.version.cuda else "no CUDA in it"
        raise BackendError(
            f"A rehearsal needs the CUDA build of torch, though no card and no driver, and torch {torch.__version__} "
            f"has {lack}. On Linux, `pip install torch` in a new environment gives that build, with Triton."
        )
    if torch.cuda.is_available() and (card.index or 0) >= torch.cuda.device_count():
        raise WorkloadError(f'This machine has no device {str(card)!r}. Use "cuda".')
    for settings in settings_of(plan):
        if built := [name for name in _BUILD_WHILE_COMPILING if (settings.options or {}).get(name)]:
            raise BackendError(f"With {built[0]}, Inductor needs the card to compile. Rehearse without it.")
    return torch.device("cuda", card.index or 0)


def is_rehearsed(settings: Settings) -> bool:
    return isinstance(settings.backend, str) and settings.backend in REHEARSED_BACKENDS


@dataclass(frozen=True)
class Rehearsing:
    steps: FakeSteps
    card: str
    decisions: "Decisions"
    compiled_by_generate: set[str]

    def recordings(self) -> int:
        """How many CUDA graphs the sizes so far take. The count stops for one that has too many."""
        recorded = (calls for region in self.decisions.sizes.values() for calls in region.values())
        return sum(min(len({call.integers for call in calls}), _MOST_SIZES + 1) for calls in recorded)

    def report(self, applied: Applied, statuses: Mapping[str, RegionStatus], loss: str) -> Rehearsal:
        """`loss` is the key among `statuses` for what is no module."""
        found: list[NoCudaGraph] = []
        passing: list[tuple[Cause, NoCudaGraph]] = []
        for path, refusals in self.decisions.refusals.items():
            for refusal, met_in in refusals.items():
                explained = _explained(self._key(path, loss), refusal)
                makes_cache = refusal.cause == "host" and all(call and call.skipped_marks for call in met_in)
                if makes_cache and len(met_in) < statuses.get(path, RegionStatus(path)).calls:
                    passing.append((refusal.cause, replace(explained, detail=_MAKES_A_CACHE)))
                else:
                    found.append(explained)
        for path, recordings in self.decisions.sizes.items():
            for calls in recordings.values():
                if len({call.integers for call in calls}) > 1:
                    kind, changing = _changing(self._key(path, loss), calls)
                    if self._change_on_a_known_batch(calls):
                        found.append(replace(changing, detail=f"{changing.detail} {_ON_A_KNOWN_BATCH}"))
                    elif self._never_settle(calls):
                        found.append(changing)
                    else:
                        passing.append((kind, changing))
        asking = {path: status.cuda_graphs for path, status in statuses.items() if status.cuda_graphs}
        named, whole = {each.path for each in found}, []
        for path, usage in asking.items():
            if not named.isdisjoint(with_parents(path)):
                continue
            if usage.why_not:
                # The runtime stops recording for an int that keeps changing, so only its first values were seen.
                ints = [each for kind, each in passing if kind == "changing int" and each.path == path]
                passing = [(kind, each) for kind, each in passing if each not in ints]
                found += [replace(each, detail=usage.why_not) for each in ints] or [
                    NoCudaGraph(path, "no recording", usage.why_not)
                ]
            elif statuses[path].state in ("compiled", "reused"):
                whole.append(path)
        graphs = {g.number: g for listed in kernels_by_region(applied).values() for g in listed.graphs}
        kinds = Counter(kernel.kind for graph in graphs.values() for kernel in graph.kernels)
        return Rehearsal(
            card=self.card,
            kernels=dict(kinds),
            asking=tuple(asking),
            recorded_whole=tuple(whole),
            no_cuda_graph=_one_for_each_line(found),
            passing=_one_for_each_line([each for _, each in passing]),
            compiled_by_generate=tuple(sorted(self.compiled_by_generate)),
        )

    def _key(self, path: str, loss: str) -> str:
        return path if path in self.steps.tree.nodes else loss

    def _change_on_a_known_batch(self, calls: Sequence["Sizes"]) -> bool:
        """The steps went on for as long as they brought new sizes, or until there were too many."""
        last_round = self.decisions.step - len(self.steps.batches)
        earlier = {call.integers for call in calls if call.step < last_round}
        # In the second round, a dynamic graph may take over a size that a static one served in the first.
        is_late = last_round > len(self.steps.batches) and len(earlier) > _MOST_SIZES
        return is_late and any(call.integers not in earlier for call in calls)

    def _never_settle(self, calls: Sequence["Sizes"]) -> bool:
        """Sizes that grow within a step, as a KV cache's do, go on growing in a longer one."""
        fewest = 1 if self.steps.workload.kind == "generate" else 2
        for _, in_step in groupby(calls, lambda call: call.step):
            if sum(sum(a.integers) < sum(b.integers) for a, b in pairwise(in_step)) >= fewest:
                return True
        return len({call.integers for call in calls}) > _MOST_SIZES


@contextmanager
def rehearsing(context: Context, card: torch.device) -> Iterator[Rehearsing]:
    """The model and its inputs are fake tensors on `card`, and compiling ends at the generated source."""
    for module in ("absent_card", "fakes_with_values", "unlaunched"):
        if problem := support.why_unusable(f"rehearsing.{module}"):
            raise BackendError(
                f"A rehearsal does not fit torch {torch.__version__} ({problem}). Use torch {support.TESTED_TORCH}."
            )
    from compile_explorer.torch_private.rehearsing.absent_card import some_card
    from compile_explorer.torch_private.rehearsing.fakes_with_values import (
        FakesWithValues,
        readable_as_arrays,
    )
    from compile_explorer.torch_private.rehearsing.unlaunched import Decisions

    # Libraries remember that they have seen a card.
    context.worker.is_unfit |= not context.worker.in_process
    workload = context.subject.workload
    fakes, decisions = FakesWithValues(not isinstance(workload, Weightless)), Decisions()
    has_rnn = any(isinstance(module, torch.nn.RNNBase) for module in context.subject.model.modules())
    with (
        some_card(card.index) as name,
        torch.backends.cudnn.flags(enabled=False) if has_rnn else nullcontext(),  # cuDNN's needs the driver.
        _failures_explained(),
        noting_own_compiles() as compiled_by_generate,
        decisions.following(),
        readable_as_arrays(),
        fake_steps(context, fakes, card) as steps,
    ):
        steps.after_batch = lambda index: decisions.end_step()
        yield Rehearsing(steps, name, decisions, compiled_by_generate)


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except WorkloadError as error:
        if not (cause := error.__cause__):
            raise
        if re.search("(NVIDIA|CUDA) driver", str(cause)):
            line = line_of(cause)
            raise BackendError(
                f"This step cannot be rehearsed, since {line.file}:{line.line} needs a real card: `{line.source}`. "
                "Take that line out of the step, or check without device=."
            ) from cause
        if re.search("same device|different devices", str(cause)) and "cpu" in str(cause):
            line = line_of(cause)
            raise WorkloadError(
                f"On a card this step fails with nothing compiled, since {line.file}:{line.line} mixes a tensor on the "
                f"host with one on the card: `{line.source}`. model.to() leaves behind plain attributes, globals "
                f"and closures. {_CAUSES['host'][1]}"
            ) from cause
        raise


def _explained(path: str, refusal: "Refusal") -> NoCudaGraph:
    side = "backward" if refusal.is_backward else "forward"
    what = f"Part of its {side}" if refusal.is_partial else f"Its {side}"
    detail = f"{what} would run without one (torch: {refusal.reason})."
    if refusal.cause == "waits":
        detail = f"Torch would try to record {refusal.reason} in its {side}, which fails on a card."
    elif refusal.cause == "float":
        detail = f"Torch passes it as a tensor on the host. {detail}"
    return _at(path, refusal.cause, detail, refusal.stack_trace)


def _changing(path: str, calls: Sequence["Sizes"]) -> tuple["Cause", NoCudaGraph]:
    first = calls[0]
    other = next(call for call in calls if call.integers != first.integers)
    changed: Any = next(((a, b) for a, b in zip(first.shapes, other.shapes, strict=True) if a != b), None)
    if changed:
        what = f"An input goes from {list(changed[0][0])} to {list(changed[1][0])}"
    else:
        what = f"The Python ints that it reads go from {list(first.integers)} to {list(other.integers)}"
    detail = f"{what}. Each new size runs without one, and is then recorded by itself."
    kind: Cause = "changing shape" if changed else "changing int"
    return kind, _at(path, kind, detail, changed[0][1] if changed else first.integer_use)


def _at(path: str, kind: "Cause", detail: str, stack_trace: str) -> NoCudaGraph:
    cause, remedy = _CAUSES[kind]
    for line in GraphNode("", "", stack_trace).stack[-1:]:
        source = linecache.getline(line.file, line.line).strip()
        return NoCudaGraph(path, cause, detail, line.file, line.line, source, remedy)
    return NoCudaGraph(path, cause, detail, remedy=remedy)


def _one_for_each_line(found: Sequence[NoCudaGraph]) -> tuple[NoCudaGraph, ...]:
    first: dict[object, NoCudaGraph] = {}
    for each in found:
        first.setdefault((each.path, each.cause, each.file, each.line), each)
    placed = {each.path for each in found if each.line}
    return tuple(each for each in first.values() if each.line or each.path not in placed)
