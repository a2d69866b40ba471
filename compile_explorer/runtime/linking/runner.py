"""Running the model's `forward` as one graph, and entering that in the ledger of each block."""

import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from compile_explorer.runtime.attaching.attachment import inner_forward
from compile_explorer.runtime.calls import AppliedRegion, Failure, RegionCall
from compile_explorer.runtime.compiling.compiled_forward import Args, CompiledForward, Kwargs
from compile_explorer.runtime.compiling.entry import entry_for
from compile_explorer.runtime.ledger import Compiled, Noted, Ran
from compile_explorer.runtime.linking.linked_entry import LinkedCall, LinkedEntry
from compile_explorer.runtime.linking.linked_graph import Link
from compile_explorer.runtime.plan_context import PlanContext
from compile_explorer.runtime.region import RegionRunner
from compile_explorer.runtime.status import Recompile
from compile_explorer.structure.tree import Node
from compile_explorer.torch_private import checkpoints, modes
from compile_explorer.torch_private.linking import new_hooks


class ModelRunner:
    """A call that cannot be linked runs the model's own Python, and so each block through its `RegionRunner`."""

    def __init__(self, model: Node, blocks: Mapping[nn.Module, RegionRunner], context: PlanContext) -> None:
        self._blocks = blocks
        self.first = first = next(iter(blocks.values()))
        """The model has no status of its own, so this block answers for its compiles."""
        settings = first.settings.model_copy(update={"fullgraph": True, "on_error": "fallback"})
        identity = weakref.ref(model.module)
        # It counts as no root, since its pieces already let DDP's communication overlap the backward.
        region = AppliedRegion(
            model.path, settings, context, first.region.device, identity, False, first.announce
        )
        self.ledger = region.ledger
        entry = entry_for(model.module, "linked", region, is_repeated=False, kind=LinkedEntry)
        self.forward = CompiledForward(region, entry, inner_forward(model.module))
        self._model = model.module
        self._block_calls: dict[Link, list[tuple[RegionRunner, Ran]]] = {}
        self._refused: dict[Hashable, str] = {}
        self._failures = 0
        self._broken = ""
        self._hooks_at_failure: list[int] = []

    def traced(self) -> None:
        """Each block's own wrapper reports that."""

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        if self._hooks_at_failure and self._hooks_at_failure != modes.global_hooks():
            self._broken, self._hooks_at_failure = "", []
        if why := self._broken or modes.why_eager() or _why_hooks_forbid():
            self.ledger.count(Ran((), why))
            return self.forward.eager(*args, **kwargs)
        call = LinkedCall(self.forward.region)
        call.blocks = self._blocks
        # Nothing compiles in a call that is cut short, but a graph that fits it still serves.
        call.why_eager = self._why_not_to_compile(args, kwargs)
        first_hook = new_hooks.next_id()
        try:
            result = self.forward.run(call, args, kwargs)
        except BaseException:
            self._enter_events(call)
            if call.failure and call.failure_is_certain:
                self._break(call.failure)
            if call.has_compiled:
                self.first.announce(call, compiling=False)
            raise
        if call.events:
            self._enter_events(call)
        if call.link and call.graphs:
            for runner, ran in self._block_calls.get(call.link) or self._first_use(call.link):
                runner.region.ledger.count(ran)
        else:
            self._explain(call, args, kwargs, first_hook)
        status_changed = self.forward.count(call)
        if (usage := self.ledger.cuda_graphs) and usage.has_news:
            usage.has_news, status_changed = False, True
        if status_changed or call.has_compiled or call.failure:
            for runner in self._blocks.values():
                runner.announce(call, compiling=False)
        if call.watcher_error:
            raise call.watcher_error
        return result

    def _why_not_to_compile(self, args: Args, kwargs: Kwargs) -> str:
        if self._refused and (why := self._refused.get(self._kind_of_call(args, kwargs))):
            return why
        if self._failures >= self.forward.region.settings.recompile_limit:
            return "Too many other calls could not be linked."
        return self.ledger.limit.reason if self.ledger.limit else ""

    def _enter_events(self, call: RegionCall) -> None:
        for event in call.events:
            (self.first.ledger if isinstance(event, Compiled | Recompile) else self.ledger).add(event)

    def _first_use(self, link: Link) -> list[tuple[RegionRunner, Ran]]:
        block_calls = []
        for each in link.block_calls:
            # A graph from under an earlier plan may hold a block that is none now.
            if runner := self._blocks.get(each.block()):  # type: ignore[arg-type]
                block_calls.append((runner, Ran(tuple(each.graphs), how="linked")))
                runner.ledger.add(*map(Noted, (*each.notes, *link.whole.notes)), *self.ledger.all(Noted))
        return self._block_calls.setdefault(link, block_calls)

    def _explain(self, call: LinkedCall, args: Args, kwargs: Kwargs, first_hook: int) -> None:
        """Only now is it known that the model accepts these inputs, and so that they were not at fault."""
        if call.failure and call.link:
            self._break(call.failure)
            # The graph's own Python served this call, so no block's runner saw it.
            for runner, _ in self._first_use(call.link):
                runner.ledger.count(Ran((), call.failure.reason))
        elif call.failure:
            self._failures += 1
            # Hugging Face installs its hooks for `output_hidden_states` in the first call, which breaks the graph.
            if not new_hooks.has_any_since(self._model, first_hook):
                self._refused[self._kind_of_call(args, kwargs)] = call.failure.reason
        elif call.refusal:
            self.ledger.add(call.refusal)
        if problem := call.failure or call.refusal:
            call.why_eager = problem.reason
            consequence = "The model is not linked for calls like this, and runs block by block."
            self.forward.region.context.log_once(problem.reason, consequence)

    def _break(self, failure: Failure) -> None:
        """Global hooks also see torch's own graph modules, so the failure may end with them."""
        self._broken, self._hooks_at_failure = failure.reason, modes.global_hooks()

    def _kind_of_call(self, args: Args, kwargs: Kwargs) -> Hashable:
        """What could not be linked once is not traced again for other sizes."""
        given = (*enumerate(args), *kwargs.items())
        kinds = tuple((name, value if type(value) is bool else type(value)) for name, value in given)
        is_cast = torch.is_autocast_enabled(self.forward.region.device.type)
        return kinds, torch.is_grad_enabled(), is_cast, self._model.training, *modes.global_hooks()


def _why_hooks_forbid() -> str:
    if torch.is_grad_enabled() and checkpoints.saves_tensors_through_hooks():
        return "It was called inside a checkpoint, or under other hooks on saved tensors."
    return ""
