"""Putting a plan on a model, and taking it off again."""

import itertools
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from compile_explorer.errors import (
    ExplorerWarning,
    FileError,
    ModelError,
    PlanError,
    SelectorError,
    did_you_mean,
)
from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath, as_path
from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import Region, resolve
from compile_explorer.runtime import freezing, in_force
from compile_explorer.runtime.attaching.attachment import Attachment, inner_forward
from compile_explorer.runtime.attaching.changes import BYPASSED, Changes
from compile_explorer.runtime.attaching.directly_called import (
    directly_called,
    with_other_methods,
    with_side_calls,
)
from compile_explorer.runtime.attaching.step_marks import StepHandler, StepMarks
from compile_explorer.runtime.attaching.user_compiles import without_user_compiles
from compile_explorer.runtime.backends import check_settings, uses_cuda_graphs
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.kernels.listing import Kernels
from compile_explorer.runtime.ledger import Noted
from compile_explorer.runtime.linking.linking import Linking
from compile_explorer.runtime.plan_context import PlanContext, Watcher
from compile_explorer.runtime.region_kernels import around_blocks, kernels_at, of_region
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.structure.entry_methods import entered_parts
from compile_explorer.structure.pipelines import Model, as_given, as_module
from compile_explorer.structure.tree import ModuleTree, Node
from compile_explorer.torch_private import support
from compile_explorer.torch_private.autograd import activation_hooks
from compile_explorer.torch_private.modules import without_lasting_marks

if TYPE_CHECKING:
    from compile_explorer.runtime.linking.runner import ModelRunner
    from compile_explorer.runtime.region import RegionRunner

_in_force: "weakref.WeakSet[Applied]" = in_force.plans
originals: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()
"""For each `compiled_copy`, the model that it was made from."""


class Applied:
    """A plan that is on a model. As a context manager, it undoes itself, unless it was on before."""

    def __init__(self, model: nn.Module, plan: Plan, tree: ModuleTree, regions: Mapping[str, Region]) -> None:
        self.model: Model = as_given(model)
        self._module = model
        self._root = tree.root.inner.module
        self._paths = {path: node.module for path, node in tree.nodes.items()}
        self._regions = _modules_and_settings(regions)
        self._context = PlanContext(plan)
        self._runners: dict[str, RegionRunner] = {}
        self._sides: dict[str, list[RegionRunner]] = {}
        self._modules: dict[RegionRunner, nn.Module] = {}
        variants = Counter(node.variant for node in tree.nodes.values())
        devices = _devices(model, regions)
        owners = _owners(tree)
        self._entered = list(dict.fromkeys(owners.get(r.node, self._root) for r in regions.values()))
        """The models that have a region: a call of one is a step."""
        for path, region in regions.items():
            nodes = (region.node, *(directly_called(region.node) or entered_parts(tree, region.node)))
            owner = owners.get(region.node, self._root)
            self._runners[path], *self._sides[path] = (
                self._new_runner(node, region, owner, devices[path], variants[node.variant] > 1)
                for node in nodes
            )
            for side in self._sides[path]:
                side.is_side = True
        used = {(region.settings, devices[path]) for path, region in regions.items()}
        self._marks = StepMarks(
            nvtx=any(settings.nvtx for settings, _ in used),
            has_cuda_graphs=any(uses_cuda_graphs(s, self._context.choose_backend(s, d)[0]) for s, d in used),
        )
        self._linking = Linking(plan, tree, regions, self._runners, self._context)
        self._attachments: list[Attachment] = []
        self._cleanup = ExitStack()
        self._was_on_already = self._is_undone = False
        self._keep_on_exit: list[bool] = []

    @property
    def plan(self) -> Plan:
        return self._context.plan

    @property
    def original(self) -> Model:
        """The model that a `compiled_copy` was made from; else the model itself."""
        return originals.get(self._module, self.model)

    @property
    def compilations(self) -> int:
        """Grows with each call of a region that compiles."""
        return self._context.compilations

    @property
    def weight_copy_bytes(self) -> int:
        """The size of the copies of weights that `freeze_weights` and ONNX Runtime hold. `undo` frees them."""
        return self._context.weight_copies.bytes_of()

    def status(self) -> dict[str, RegionStatus]:
        """What each region has done so far, if it still can. It stays readable after `undo`.

        The first reading after a break that a setting might mend traces that setting, unless it is inside a step.
        """
        self._context.try_remedies()
        return self._statuses()

    def artifacts(self, path: str) -> dict[str, str]:
        """The FX graphs that a region ran, and Inductor's code or Thunder's trace for them, by title."""
        parts: dict[str, list[str]] = {}
        for runner in self._runners_at(path):
            for graph in runner.ledger.graphs:
                for title, text in graph.artifacts().items():
                    parts.setdefault(title, []).append(f"# Graph {graph.number}\n{text}")
        return {title: "\n\n".join(texts) for title, texts in parts.items()} | self._linking.artifacts(path)

    def kernels(self, path: str) -> Kernels:
        """The generated kernels and library calls of a region, or of a module in one, forward and backward."""
        if path not in self._paths:
            raise SelectorError(f"The model has no module {path!r}. {did_you_mean(path, self._paths)}")
        return kernels_at(path, kernels_by_region(self))

    def watch(self, watcher: Watcher) -> None:
        """Calls `watcher(status, compiling)` when a region starts to compile, and when its state may change."""
        self._context.watchers.append(watcher)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Makes its body one step, for NVTX, CUDA graphs and a monitor: several calls or models, or a backward."""
        with ExitStack() as stack:
            for follower in list(in_force.step_followers):
                stack.enter_context(follower.explicit_step(self._module))
            stack.enter_context(self._marks.step())
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Runs the model eager in its body."""
        attached = [attachment for attachment in self._attachments if attachment.is_on]
        for attachment in reversed(attached):
            attachment.detach()
        try:
            yield
        finally:
            for attachment in attached if self in _in_force else ():
                attachment.attach()

    def frozen(self) -> AbstractContextManager[None]:
        """In its body, in any thread, a region that would compile or run eager raises an error instead."""
        if self not in _in_force:
            raise PlanError("This plan has been undone, so there is nothing to freeze. Apply it again.")
        return freezing.frozen(self._context, self._statuses)

    def save_compiled(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Writes the plan and what Inductor has built for it so far, for `ce.apply(..., compiled=path)`."""
        content = packed(self, lambda text: warnings.warn(text, ExplorerWarning, stacklevel=5))
        save(path, content, Kind.COMPILED, overwrite)

    def save_reproducer(self, path: str, folder: FilePath, *, overwrite: bool = False) -> Path:
        """For a region that fell back: writes `repro.py` and its inputs, and gives the script's path."""
        runners = self._runners_at(path)
        runner = next((each for each in runners if each.ledger.fallback), runners[0])
        return runner.reproducer().save(folder, overwrite=overwrite)

    def undo(self) -> None:
        """Makes the model eager again. Its graphs are kept for the next `apply`."""
        self._is_undone = True
        _in_force.discard(self)
        self._cleanup.close()
        self._context.weight_copies.clear()

    def __enter__(self) -> Self:
        self._keep_on_exit.append(self._was_on_already)
        self._was_on_already = False
        return self

    def __exit__(self, *exception: object) -> None:
        if not (self._keep_on_exit and self._keep_on_exit.pop()):
            self.undo()

    def __repr__(self) -> str:
        counts = Counter(status.state for status in self._statuses().values())
        return f"<Applied: {', '.join(f'{count} {state}' for state, count in counts.items()) or 'eager'}>"

    def _statuses(self) -> dict[str, RegionStatus]:
        changes, statuses = Changes(self._module), {}
        for path, runner in self._runners.items():
            status = with_side_calls(runner.status(), [side.status() for side in self._sides[path]])
            status = with_other_methods(status, self._modules[runner], bool(self._sides[path]))
            status = self._linking.applied_to(status)
            statuses[path] = changes.applied_to(status, runner.attachment)
        return statuses

    def _runners_at(self, path: str) -> "list[RegionRunner]":
        if path not in self._runners:
            raise SelectorError(f"{path!r} is no region of this plan. {did_you_mean(path, self._runners)}")
        return [self._runners[path], *self._sides[path]]

    def _new_runner(
        self, node: Node, region: Region, owner: nn.Module, device: torch.device, is_repeated: bool
    ) -> "RegionRunner":
        from compile_explorer.runtime.region import (
            RegionRunner,
        )  # It needs the frame hook, which is checked first.

        runner = RegionRunner(
            node.path,
            node.module,
            region.settings,
            self._context,
            owner=owner,
            variant=node.variant,
            device=device,
            is_repeated=is_repeated,
        )
        self._modules[runner] = node.module
        return runner

    def _use_file(self, path: FilePath) -> None:
        from compile_explorer.runtime.shipping.opening_files import load

        devices = self._present_devices()
        backends = {self._context.choose_backend(self._regions[p][1], d)[0] for p, d in devices.items()}
        try:
            self._context.loaded_file = load(path, self.plan, set(devices.values()), backends)
        except FileError as error:
            message = f"{path} is not used, so the plan compiles as usual. {error}"
            for runner in self._runners.values():
                runner.ledger.add(Noted(message))
            warnings.warn(message, ExplorerWarning, stacklevel=3)

    def _present_devices(self) -> dict[str, torch.device]:
        otherwise = _device(self._module) or torch.device("cpu")
        return {path: _device(module) or otherwise for path, (module, _) in self._regions.items()}

    def _already_runs(self, plan: Plan, regions: Mapping[str, Region]) -> bool:
        is_intact = all(each.is_on and each.reach != "bypassed" for each in self._attachments)
        is_alike = self._context.switched_off == support.switched_off()
        if plan.is_linked or self.plan.is_linked:
            is_alike &= (plan.is_linked, plan.rules) == (self.plan.is_linked, self.plan.rules)
        return is_intact and is_alike and self._regions == _modules_and_settings(regions)

    def _reaches(self, modules: set[nn.Module]) -> bool:
        held = (part for module, _ in self._regions.values() for part in module.modules())
        return self._root in modules or not modules.isdisjoint(held)

    def _start(self) -> None:
        modules = [module for module, _ in self._regions.values()]
        modules += self._linking.runners.values()
        if self._cleanup.enter_context(without_user_compiles(self._module, around=modules)):
            message = (
                "The plan reaches modules that torch.compile already holds; it replaces that until undo()."
            )
            warnings.warn(message, ExplorerWarning, stacklevel=4)
        self._cleanup.enter_context(without_lasting_marks(modules))
        if modules:
            self._cleanup.enter_context(activation_hooks.wrapped())
        for runner, module in self._modules.items():
            runner.attachment = self._attach_runner(runner, module)
        for linked, module in self._linking.runners.items():
            self._attach_runner(linked, module)
        for root in self._entered if self._marks.is_needed else ():
            if root not in modules:
                handler = StepHandler(self._marks, inner_forward(root), None)
                self._attach(Attachment(root, handler, self, handler.follow))
        _in_force.add(self)

    def _attach_runner(self, runner: "RegionRunner | ModelRunner", module: nn.Module) -> Attachment:
        is_step = self._marks.is_needed and module in self._entered
        handler = StepHandler(self._marks, inner_forward(module), runner) if is_step else runner
        consequence = (
            f"{runner.forward.region.name} is no longer under the plan, like any region changed alike."
        )
        on_lost = partial(self._context.log_once, BYPASSED, consequence)
        return self._attach(Attachment(module, handler, self, runner.forward.follow, on_lost))

    def _attach(self, attachment: Attachment) -> Attachment:
        attachment.attach()
        self._attachments.append(attachment)
        self._cleanup.callback(attachment.detach)
        return attachment


def apply(model: Model, plan: Plan, *, compiled: FilePath | None = None) -> Applied:
    """Compiles the plan's regions in place, each at its first call. It replaces any earlier plan on them.

    Args:
        compiled: A file that `save_compiled` wrote. It holds code that runs, so name only one that you trust.
    """
    file = None if compiled is None else as_path(compiled)
    applied = apply_with_tree(as_module(model), ModuleTree(model), plan)
    if file is not None:
        applied._use_file(file)
    return applied


def kernels_by_region(applied: Applied) -> dict[str, Kernels]:
    """A linked model is listed too, with what runs around its blocks."""
    found = {path: around_blocks(path, graphs) for path, graphs in applied._linking.outer_graphs().items()}
    listed = cache(Graph.kernels)
    for path, status in applied._statuses().items():
        runners = applied._runners_at(path)
        found[path] = of_region(
            status, [graph for runner in runners for graph in runner.ledger.graphs], listed
        )
    return found


def packed(applied: Applied, warn: Callable[[str], object]) -> bytes:
    """The content of the file that `save_compiled` writes."""
    from compile_explorer.runtime.shipping.saving import pack

    ledgers = [runner.ledger for runner in applied._modules] + [
        each.ledger for each in applied._linking.runners
    ]
    graphs = list(dict.fromkeys(graph for ledger in ledgers for graph in ledger.graphs))
    return pack(applied.plan, graphs, set(applied._present_devices().values()), warn)


def apply_with_tree(model: nn.Module, tree: ModuleTree, plan: Plan) -> Applied:
    """For a caller that tries many plans on a model whose modules stay as they are."""
    regions = resolve(tree, plan)
    _check(model, regions)
    modules = set(model.modules())
    for earlier in list(_in_force):
        if earlier.model is as_given(model) and earlier._already_runs(plan, regions):
            earlier._context.plan, earlier._was_on_already = plan, True
            return earlier
        if earlier._reaches(modules):
            earlier.undo()
    applied = Applied(model, plan, tree, regions)
    applied._start()
    return applied


def keep_fallbacks(earlier: Applied, applied: Applied) -> None:
    """Regions that fell back under the earlier plan, and have the same settings now, do not try again."""
    for path in earlier._runners.keys() & applied._runners.keys():
        applied._runners[path].keep_fallback_of(earlier._runners[path])


def applied_to(model: Model) -> Applied | None:
    """The plan that is on this model, pipeline or `compiled_copy`, if there is one."""
    for applied in _in_force:
        if as_given(model) is applied.model or model is applied._root:
            return applied
    return apply(model, Plan()) if isinstance(model, nn.Module) and model in originals else None


def regions_in_force(apart_from: Applied | None) -> list[tuple[nn.Module, Any]]:
    """The modules that this process's plans compile, each with its settings."""
    plans = [applied for applied in _in_force if applied is not apart_from]
    return [region for applied in plans for region in applied._regions.values()]


@contextmanager
def plans_set_aside(model: nn.Module) -> Iterator[None]:
    """In its body the model is eager and may take other plans. Afterwards its own plans are back on."""
    modules = set(model.modules())
    with ExitStack() as stack:
        for applied in [applied for applied in _in_force if applied._reaches(modules)]:
            stack.enter_context(applied.paused())
            _in_force.discard(applied)
            stack.callback(_put_back, applied)
        yield


def _put_back(applied: Applied) -> None:
    if not applied._is_undone:
        _in_force.add(applied)


def forget_graphs(model: nn.Module) -> None:
    """Makes the next `apply` compile anew. Nothing else that Dynamo has compiled is touched."""
    support.require_frame_hook()
    from compile_explorer.runtime.compiling.entry import forget_entries

    for component in ModuleTree(model).components:
        forget_entries(component.module)


def _owners(tree: ModuleTree) -> dict[Node, nn.Module]:
    """In a pipeline, each module's component. Its graphs live as long as that, whichever pipeline holds it."""
    components = reversed(tree.components) if tree.is_pipeline else ()
    return {node: component.module for component in components for node in component.walk()}


def _check(model: nn.Module, regions: Mapping[str, Region]) -> None:
    check_wrappers(model, regions)
    support.switched_off()  # A misspelt name is refused before an earlier plan is undone.
    if regions:
        support.require_frame_hook()
    devices = _devices(model, regions)
    for settings, device in {(region.settings, devices[path]) for path, region in regions.items()}:
        check_settings(settings, device)


def check_wrappers(model: nn.Module, regions: Mapping[str, Region]) -> None:
    """Refuses what cannot work under DataParallel or FSDP2."""
    if regions and any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise ModelError(
            "DataParallel's replicas would run the first device's weights under a plan. "
            "Use torch.nn.parallel.DistributedDataParallel, or apply the plan to the model without the wrapper."
        )
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    for path, region in regions.items():
        below = itertools.islice(region.node.walk(), 1, None) if region.settings.fullgraph else ()
        if child := next((node for node in below if isinstance(node.module, sharded)), None):
            raise PlanError(
                f"{path or 'The model'!r} cannot have fullgraph=True: it holds {child.path!r}, whose FSDP2 hooks "
                "break the graph. Compile the sharded modules themselves, or drop fullgraph."
            )


def _modules_and_settings(regions: Mapping[str, Region]) -> dict[str, tuple[nn.Module, Any]]:
    return {path: (region.node.module, region.settings) for path, region in regions.items()}


def _devices(model: nn.Module, regions: Mapping[str, Region]) -> dict[str, torch.device]:
    """For each region, that of its first tensor, or else of the model's."""
    otherwise = _device(model) or torch.device("cpu")
    return {path: _device(region.node.module) or otherwise for path, region in regions.items()}


def _device(module: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in itertools.chain(module.parameters(), module.buffers())), None)
