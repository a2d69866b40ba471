"""Running the model's `forward` as one graph, and telling each block's status of it."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from compile_explorer.runtime.calls import CallRecord, Failure
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.linking.entry import LinkedCall, LinkedEntry
from compile_explorer.runtime.linking.linked_graph import Link
from compile_explorer.runtime.observers import Observers
from compile_explorer.runtime.region import Args, Kwargs, RegionRunner
from compile_explorer.runtime.status import CudaGraphs, RegionStatus
from compile_explorer.structure.tree import Node
from compile_explorer.torch_private import checkpoints, modes
from compile_explorer.torch_private.linking import new_hooks

_MOST_REASONS = 3


@dataclass
class _Use:
    """Of one graph of the model, under this plan."""

    block_calls: list[tuple[RegionRunner, list[Graph]]]
    per_block: Counter[str]
    runs: int = 0


class ModelRunner(RegionRunner):
    """Where a region would run eager, this runs the model's own Python, and so each block through its runner."""

    _entry_kind = LinkedEntry

    def __init__(self, model: Node, blocks: Mapping[nn.Module, RegionRunner], observers: Observers) -> None:
        self._blocks = blocks
        self._first = first = next(iter(blocks.values()))
        settings = first.settings.model_copy(update={"fullgraph": True, "on_error": "fallback"})
        device = first._history.device
        super().__init__(
            model.path, model.module, settings, observers, owner=model.module, variant="linked", device=device
        )
        self._history.is_root = False  # Its pieces already let DDP's communication overlap the backward.
        self.reasons: dict[str, None] = {}
        """Why its latest calls that were not linked were not."""
        self._model = model.module
        self._uses: dict[Link, _Use] = {}
        self._refused: dict[Hashable, str] = {}
        self._failures = 0
        self._broken = ""
        self._has_news = False

    def linked_calls(self, path: str) -> int:
        return sum(use.runs * use.per_block[path] for use in list(self._uses.values()))

    def cuda_graphs(self, block: RegionStatus) -> CudaGraphs | None:
        """A block's own, with the model's. The first block alone counts what was recorded for all."""
        if not (self._history.cuda_graphs and self.linked_calls(block.path)):
            return block.cuda_graphs
        whole, own = self._history.cuda_graphs.status(), block.cuda_graphs or CudaGraphs(0, 0, 0, "")
        return CudaGraphs(
            own.recorded + (whole.recorded if block.path == self._first.path else 0),
            own.replays + whole.replays,
            own.backward_replays,
            whole.why_not or own.why_not,
        )

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        if self._hooks_at_failure and self._hooks_at_failure != modes.global_hooks():
            self._broken, self._hooks_at_failure = "", []
        if why := self._broken or modes.why_eager() or _why_hooks_forbid():
            self._step_aside(why)
            return self._eager(*args, **kwargs)
        call = LinkedCall(self._history)
        call.blocks = self._blocks
        if self._refused:
            # Nothing compiles in a call that is cut short, but a graph that fits it still serves.
            call.why_eager = self._refused.get(self._kind_of_call(args, kwargs), "")
        if self._failures >= self.settings.recompile_limit:
            call.why_eager = call.why_eager or "Too many other calls could not be linked."
        call.why_eager = call.why_eager or self._history.limit_reason
        first_hook = new_hooks.next_id()
        try:
            result = self._run_compiled(call, args, kwargs)
        except BaseException:
            self._hand_over_compiles()
            if call.failure and call.failure_is_certain:
                self._break(call.failure)
            raise
        if call.link and call.graphs:
            self._count(call.link)
        else:
            self._explain(call, args, kwargs, first_hook)
        if self._has_news:
            self._report(call)
        return result

    def _count(self, link: Link) -> None:
        use = self._uses.get(link) or self._first_use(link)
        use.runs += 1
        for runner, graphs in use.block_calls:
            runner._history.calls += 1
            runner._tally.last_graphs = graphs

    def _first_use(self, link: Link) -> _Use:
        block_calls = []
        for each in link.block_calls:
            # A graph from under an earlier plan may hold a block that is none now.
            if runner := self._blocks.get(each.block()):  # type: ignore[arg-type]
                block_calls.append((runner, each.graphs))
                runner._history.graphs.update(dict.fromkeys(each.graphs))
                runner._history.notes.update(
                    dict.fromkeys((*each.notes, *link.whole.notes, *self._history.notes))
                )
        per_block = Counter(runner.path for runner, _ in block_calls)
        return self._uses.setdefault(link, _Use(block_calls, per_block))

    def _explain(self, call: LinkedCall, args: Args, kwargs: Kwargs, first_hook: int) -> None:
        """Only now is it known that the model accepts these inputs, and so that they were not at fault."""
        if call.failure and call.link:
            self._break(call.failure)
            # The graph's own Python served this call, so no block has heard of it.
            for runner, _ in (self._uses.get(call.link) or self._first_use(call.link)).block_calls:
                eager = CallRecord(runner._history)
                eager.why_eager = call.failure.reason
                runner._history.calls += 1
                runner._tally.add(eager)
        elif call.failure:
            self._failures += 1
            # Hugging Face installs its hooks for `output_hidden_states` in the first call, which breaks the graph.
            if not new_hooks.has_any_since(self._model, first_hook):
                self._refused[self._kind_of_call(args, kwargs)] = call.failure.reason
        why = call.failure.reason if call.failure else call.refusal or call.why_eager
        self._step_aside(why or "Dynamo made no graph of the model's forward.")
        if call.failure or call.refusal:
            self._observers.log_once(
                why, "The model is not linked for calls like this, and runs block by block."
            )

    def _break(self, failure: Failure) -> None:
        """Global hooks also see torch's own graph modules, so the failure may end with them."""
        self._broken, self._hooks_at_failure = failure.reason, modes.global_hooks()

    def _step_aside(self, why: str) -> None:
        if why not in self.reasons:
            self.reasons = dict.fromkeys([*self.reasons, why][-_MOST_REASONS:])

    def _kind_of_call(self, args: Args, kwargs: Kwargs) -> Hashable:
        """What could not be linked once is not traced again for other sizes."""
        given = (*enumerate(args), *kwargs.items())
        kinds = tuple((name, value if type(value) is bool else type(value)) for name, value in given)
        is_cast = torch.is_autocast_enabled(self._history.device.type)
        return kinds, torch.is_grad_enabled(), is_cast, self._model.training, *modes.global_hooks()

    def _hand_over_compiles(self) -> None:
        """The model has no status of its own, so its first block answers for the time and the recompiles."""
        own, first = self._history, self._first._history
        first.compile_s, own.compile_s = first.compile_s + own.compile_s, 0.0
        first.recompiles += own.recompiles
        own.recompiles.clear()

    def _report(self, call: CallRecord) -> None:
        self._has_news = False
        self._hand_over_compiles()
        for runner in self._blocks.values():
            runner._tell_watchers(call, compiling=False)
        if call.watcher_error:
            raise call.watcher_error

    def _tell_watchers(self, call: CallRecord, compiling: bool) -> None:
        self._has_news = True
        if compiling:
            self._first._tell_watchers(call, compiling=True)

    def _fall_back(self, failure: Failure) -> None:
        """Other kinds of call may still be linked."""

    def _log(self, reason: str, consequence: str) -> None:
        """`_explain` does that."""

    def _raise_as_frozen(self, what: str) -> None:
        """Its blocks have served the call, and raise if they could not."""

    def traced(self) -> None:
        """The blocks hear of it themselves."""


def _why_hooks_forbid() -> str:
    if torch.is_grad_enabled() and checkpoints.saves_tensors_through_hooks():
        return "It was called inside a checkpoint, or under other hooks on saved tensors."
    return ""
