"""Following Dynamo through a model: it traces the first block of each kind, and the others get copies.

A copy is only quicker than a trace. Any block for which one cannot be shown right is traced as usual.
The patches can go when Dynamo itself reuses a module's trace, also for blocks that write to a KV cache.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn
from torch._dynamo import variables as kinds
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import nn_module
from torch._dynamo.variables.base import MutationType, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.ctx_manager import ContextWrappingVariable, WithExitFunctionVariable
from torch._dynamo.variables.misc import LoggingLoggerVariable

from compile_explorer.torch_private.dynamo import identities, module_keys
from compile_explorer.torch_private.linking import known, leaves
from compile_explorer.torch_private.linking.accesses import NEW, Accesses, Write, constant_in
from compile_explorer.torch_private.linking.reusable_guards import BlockSources, GuardsOnBlock, ReusableGuards
from compile_explorer.torch_private.linking.signals import Misfit, Unlinkable, Unrepeatable
from compile_explorer.torch_private.linking.templates import Template
from compile_explorer.torch_private.linking.values import Flat, Variable, flatten
from compile_explorer.torch_private.required import require_names

BLOCK_CALL = "linked_block_call"
"""In the `meta` of a node: the number of the block's call that it belongs to."""
_MOST_TEMPLATES = 8
"""Of one class, that no block has used. Each costs the later ones a check."""
_MOST_MISFITS = 2
_SETTINGS = {
    # A float that changes would come into the graph as a tensor, which each piece has to unpack alike.
    "specialize_float": True,
    # They check sizes that depend on data, which are not linked, and cost a pass over the whole graph.
    "do_not_emit_runtime_asserts": True,
}
_HARMLESS_CONTEXTS = ("GradModeVariable", "NullContextVariable", "GenericContextWrappingVariable")
_GETTING_ATTRIBUTES = ("var_getattr", "getattro_impl", "tp_getattro_impl")  # Each torch has one of them.
_HOOKING = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")


@dataclass(frozen=True)
class BlockCall:
    block: "weakref.ref[nn.Module]"
    why_traced: str = ""
    """Why it got no copy of an alike block's trace."""


@dataclass
class SharedTrace:
    """What a graph takes for granted of the blocks that share one trace, beyond Dynamo's own guards."""

    guards: ReusableGuards
    blocks: "list[weakref.ref[nn.Module]]" = field(default_factory=list)


def check() -> None:
    require_names(
        [
            "torch._dynamo.output_graph:OutputGraph.dump_guards_state",
            "torch._dynamo.side_effects:SideEffects.mutation",
            "torch._dynamo.side_effects:SideEffects.store_attr",
            "torch._dynamo.symbolic_convert:InstructionTranslatorBase.push",
            "torch._dynamo.variables:TensorVariable.call_obj_hasattr",
            "torch._dynamo.variables:TensorVariable.call_method",
            "torch._dynamo.variables:UserMethodVariable.call_function",
            "torch._dynamo.variables:UserMethodVariable.self_args",
            "torch._dynamo.variables.nn_module:guard_to_detect_forward_monkeypatching",
            "torch._dynamo.variables.lists:SizeVariable",
            "torch._dynamo:config.use_lamba_guard_for_object_aliasing",
            "torch._C:_functions.DelayedError",
        ]
    )
    if not any(name in vars(kinds.TensorVariable) for name in _GETTING_ATTRIBUTES):
        raise LookupError("Dynamo reads a tensor's attributes in an unknown way")
    if problem := module_keys.why_unshared():
        raise LookupError(problem)


class ModelTrace:
    """One attempt of Dynamo's. It starts anew where it restarts."""

    def __init__(self, output: Any, misfits: set[int], is_inference: bool) -> None:
        self.output = output
        self.calls: list[BlockCall] = []
        self.shared: dict[int, SharedTrace] = {}
        self.indices: list[tuple[weakref.ref[nn.Module], Callable[[Any], Any], tuple[Any, ...]]] = []
        self.open: Template | None = None
        self.is_in_block = False
        self.is_copying = False
        self._misfits = misfits
        self._is_inference = is_inference
        self._templates: dict[type, list[Template]] = {}
        self._unused: Counter[type] = Counter()
        self._problems: dict[type, str] = {}
        self._writes: list[Write] = []
        self._written: set[int] = set()
        self._aliases: dict[tuple[Any, Any], None] = {}
        self._block_start: fx.Node | None = None
        self._last: fx.Node | None = None

    def call_block(
        self, translator: Any, block: Variable, args: Any, kwargs: Any, trace: Callable[[], Variable]
    ) -> Variable:
        self._require_plain_call(translator, block)
        self._block_start = self._last = next(iter(reversed(self.output.graph.nodes)), None)
        self.is_in_block = True
        try:
            result, why_traced = self._copy_or_trace(translator, block, args, kwargs, trace)
        finally:
            self.is_in_block = self.is_copying = False
            self.open = None
        self._require_plain_call(translator, block)
        self._last = self._block_start
        for node in self.new_nodes():
            node.meta[BLOCK_CALL] = len(self.calls)
        self.calls.append(BlockCall(weakref.ref(block.value), why_traced))
        self.output.guards.add(block.source.make_guard(_same_block), collect_debug_stack=False)
        return result

    def new_nodes(self) -> list[fx.Node]:
        nodes = []
        for node in reversed(self.output.graph.nodes):
            if node is self._last or node.op == "placeholder":
                break
            nodes.append(node)
        self._last = nodes[0] if nodes else self._last
        return nodes[::-1]

    def saw_write(self, target: Variable, attribute: str | None) -> None:
        accesses = self.open and self.open.accesses
        is_by_cache = self.is_copying or bool(accesses and accesses.is_in_cache)
        if not (accesses and accesses.has_made(target)):
            before = attribute and constant_in(target, attribute, self.output.side_effects)
            self._writes.append(Write(target, is_by_cache, attribute, before))
            if target.source:
                self._written.add(id(target))

    def saw_read(self, source: Any, variable: Variable) -> None:
        found_at = vars(variable).get("source")
        if found_at is not None and found_at.name != source.name:
            self._aliases[source, found_at] = None

    def saw_hook(self, tensor: Variable, method: str) -> None:
        """Dynamo hooks an input for real. For any other tensor the hook is a node, which earlier uses go past."""
        node = tensor.as_proxy().node
        is_blocks_own = self.is_in_block and (self._block_start is None or node > self._block_start)
        if not (tensor.source or is_blocks_own):
            raise Unlinkable(f"it calls {method} on a tensor outside the block that has made it")

    def _require_plain_call(self, translator: Any, block: Variable) -> None:
        output = self.output
        if self.is_in_block:
            raise Unlinkable("one block calls another")
        if block.source is None:
            raise Unlinkable("Dynamo does not know where it found a block")
        if output.current_tracer is not output.root_tracer:
            raise Unlinkable("its blocks run inside a checkpoint or another higher-order operator")
        if not output.global_state_guard.check() or _is_in_context(translator):
            raise Unlinkable("its forward enters a mode, such as autocast or no_grad, around its blocks")

    def _copy_or_trace(
        self, translator: Any, block: Variable, args: Any, kwargs: Any, trace: Callable[[], Variable]
    ) -> tuple[Variable, str]:
        module, kind = block.value, type(block.value)
        try:
            arguments = flatten((tuple(args), kwargs))
        except Unrepeatable as problem:
            return trace(), str(problem)
        why_traced = self._problems.get(kind, "")
        for template in self._templates.get(kind, ()):
            if not (why_traced := self._why_no_copy(template, module, arguments)):
                return self._copy(translator, template, module, arguments), ""
        if self._unused[kind] >= _MOST_TEMPLATES:
            return trace(), why_traced
        self._unused[kind] += 1
        return self._trace(block, arguments, trace), why_traced

    def _why_no_copy(self, template: Template, module: nn.Module, arguments: Flat) -> str:
        has_cache = not all(isinstance(step, fx.Node) for step in template.steps)
        if has_cache and (len(self.calls) in self._misfits or len(self._misfits) > _MOST_MISFITS):
            return "its cache answers otherwise than an earlier block's"
        if not template.takes(arguments):
            is_outdated = template.accesses.is_outdated()
            return (
                "the model writes to Python objects between blocks" if is_outdated else "its arguments differ"
            )
        # Dynamo traces outside inference mode, but a guard on a tensor depends on it.
        with torch.inference_mode() if self._is_inference else nullcontext():
            guards, frame_locals = template.guards.built, self.output.local_scope
            if guards.first_misfit(frame_locals, [module]) is not None:
                failed = guards.failed_guard(frame_locals, module, "self").partition("\n")[0].split("  #")[0]
                return f"it fails an earlier block's guard, {failed}"
        try:
            if not all(type(index) is int for index in template.read_indices(module)):
                return "it gives its cache an index that is no int"
        except (AttributeError, LookupError):
            return "it lacks the index that an earlier block gives its cache"
        # The guards see objects as they were before the call.
        written, tracked = self._written, self.output.side_effects.id_to_variable
        for each in (template.module, module) if written else ():
            if any(id(tracked.get(id(part))) in written for part in template.guards.guarded_objects(each)):
                return "the model writes to an object that it reads"
        return ""

    def _copy(self, translator: Any, template: Template, module: nn.Module, arguments: Flat) -> Variable:
        self.is_copying = True
        try:
            result = template.copy_for(translator, module, arguments)
        except Misfit:
            self._misfits.add(len(self.calls))
            raise
        if id(template) not in self.shared:
            self._unused[type(module)] -= 1
            self.shared[id(template)] = SharedTrace(template.guards.built)
        self.shared[id(template)].blocks.append(weakref.ref(module))
        self._note_indices(template, module)
        return result

    def _note_indices(self, template: Template, module: nn.Module) -> None:
        if template.indices:
            self.indices.append((weakref.ref(module), template.read_indices, template.read_indices(module)))

    def _trace(self, block: Variable, arguments: Flat, trace: Callable[[], Variable]) -> Variable:
        module, output = block.value, self.output
        self.open = template = Template(module, BlockSources(block.source), arguments, Accesses(self._writes))
        records, earlier_guards = known.other_records(output), set(output.guards)
        with _watching(template.accesses):
            result = trace()
        self.open = None
        template.steps += self.new_nodes()
        self._note_indices(template, module)
        try:
            if changed := sorted({name for name, _ in known.other_records(output).items() ^ records.items()}):
                raise Unrepeatable(f"it has an effect that a copy would not repeat (Dynamo's {changed[0]})")
            template.close(result, output, self._aliases)
            # Which of its blocks the model has compared says nothing about the block's own code.
            guards = (
                guard
                for guard in output.guards
                if guard.create_fn is not _same_block
                and not (identities.found_by(guard) and guard in earlier_guards)
            )
            template.guards = GuardsOnBlock(output, module, template.root, guards, self._aliases)
        except Unrepeatable as problem:
            self._problems[type(module)] = str(problem)
        else:
            self._templates.setdefault(type(module), []).append(template)
        return result


class Tracer:
    """Keeps the newest trace of one frame."""

    def __init__(self, code: CodeType, blocks: Collection[nn.Module]) -> None:
        self.trace: ModelTrace | None = None
        self._code = code
        self._blocks = {*map(id, blocks)}
        self._misfits: set[int] = set()
        self._is_inference = torch.is_inference_mode_enabled()
        self._cache_class = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())

    def run(self, compile_frame: Callable[[], Any]) -> Any:
        while True:
            try:
                with self._installed():
                    return compile_frame()
            except Misfit:
                continue

    @contextmanager
    def _installed(self) -> Iterator[None]:
        getting = [name for name in _GETTING_ATTRIBUTES if name in vars(kinds.TensorVariable)]
        with ExitStack() as patches:
            patches.enter_context(torch._dynamo.config.patch(_SETTINGS))
            for owner, name, wrap in (
                (kinds.UnspecializedNNModuleVariable, "call_function", self._calling_modules),
                (kinds.UserMethodVariable, "call_function", self._calling_methods),
                (nn_module, "guard_to_detect_forward_monkeypatching", self._sparing_our_wrappers),
                (VariableBuilder, "__call__", self._reading),
                *((kinds.TensorVariable, name, self._asking_tensors) for name in getting),
                (kinds.TensorVariable, "call_obj_hasattr", self._asking_tensors),
                (kinds.TensorVariable, "call_method", self._calling_tensors),
                (LoggingLoggerVariable, "call_method", _logging_once),
                (SideEffects, "store_attr", self._writing),
                (SideEffects, "mutation", self._writing),
            ):
                patches.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
            yield

    def _trace_of(self, output: Any) -> ModelTrace | None:
        if self.trace is None or self.trace.output is not output:
            # A backend may start Dynamo again, for other code.
            if getattr(getattr(output, "root_tx", None), "f_code", None) is not self._code:
                return None
            self.trace = ModelTrace(output, self._misfits, self._is_inference)
        return self.trace

    def _calling_modules(self, usual: Callable[..., Variable]) -> Callable[..., Variable]:
        def call(module: Variable, translator: Any, args: Any, kwargs: Any) -> Variable:
            if id(module.value) not in self._blocks or not (trace := self._trace_of(translator.output)):
                return usual(module, translator, args, kwargs)
            return trace.call_block(
                translator, module, args, kwargs, lambda: usual(module, translator, args, kwargs)
            )

        return call

    def _sparing_our_wrappers(self, usual: Callable[..., None]) -> Callable[..., None]:
        """No two blocks would pass a guard on the address of `forward`. What is traced of it is guarded anyway."""

        def guard(source: Any, module: nn.Module) -> None:
            if id(module) not in self._blocks or "forward" not in vars(module):
                usual(source, module)

        return guard

    def _calling_methods(self, usual: Callable[..., Variable]) -> Callable[..., Variable]:
        def call(method: Variable, translator: Any, args: Any, kwargs: Any) -> Variable:
            if _extends_a_slice(method, args):
                modules = translator.output.side_effects.load_attr(_owner(method), "_modules")
                return modules.call_method(translator, "__setitem__", args, {})
            trace, output = self.trace, translator.output
            template = trace.open if trace and trace.output is output else None
            if (
                not (trace and template)
                or template.accesses.is_in_cache
                or not self._is_cache(template, method)
            ):
                return usual(method, translator, args, kwargs)
            if output.current_tracer is not output.root_tracer:
                template.problem = "it uses its cache inside a higher-order operator"
                return usual(method, translator, args, kwargs)
            template.accesses.is_in_cache = True
            try:
                return template.call_cache(translator, method, args, kwargs, trace.new_nodes)
            except Exception:
                template.problem = "its cache raises an error"
                raise
            finally:
                template.accesses.is_in_cache = False

        return call

    def _is_cache(self, template: Template, method: Variable) -> bool:
        owner = _owner(method).unwrap()
        is_given = any(owner is given for given in template.arguments.objects)
        return is_given and issubclass(owner.python_type(), self._cache_class)

    def _reading(self, usual: Callable[..., Variable]) -> Callable[..., Variable]:
        def read(builder: Any, value: Any) -> Variable:
            is_known = value in builder.tx.output.side_effects
            variable = usual(builder, value)
            if is_known and (trace := self._trace_of(builder.tx.output)):
                trace.saw_read(builder.source, variable)
            return variable

        return read

    def _asking_tensors(self, usual: Callable[..., Variable]) -> Callable[..., Variable]:
        def ask(tensor: Variable, translator: Any, name: str) -> Variable:
            if (trace := self._trace_of(translator.output)) and trace.open:
                trace.open.accesses.saw_tensor_attribute(tensor, name)
            return usual(tensor, translator, name)

        return ask

    def _calling_tensors(self, usual: Callable[..., Variable]) -> Callable[..., Variable]:
        def call(tensor: Variable, translator: Any, name: str, *args: Any, **kwargs: Any) -> Variable:
            if name in _HOOKING and (trace := self._trace_of(translator.output)):
                trace.saw_hook(tensor, name)
            trace = self._trace_of(translator.output) if name == "requires_grad_" else None
            if trace and not trace.is_in_block and leaves.take_over(trace.output, tensor, *args, **kwargs):
                return tensor
            return usual(tensor, translator, name, *args, **kwargs)

        return call

    def _writing(self, usual: Callable[..., None]) -> Callable[..., None]:
        def write(side_effects: Any, target: Variable, *args: Any, **kwargs: Any) -> None:
            if trace := self._trace_of(side_effects.output_graph_weakref()):
                trace.saw_write(target.unwrap(), args[0] if args else kwargs.get("name"))
            usual(side_effects, target, *args, **kwargs)

        return write


@contextmanager
def _watching(accesses: Accesses) -> Iterator[None]:
    """Whatever traced code touches goes over Dynamo's stack."""
    usual_push, usual_init = InstructionTranslatorBase.push, MutationType.__init__
    usual_variable_init = VariableTracker.__init__

    def push(translator: Any, variable: Variable) -> None:
        accesses.saw(variable)
        usual_push(translator, variable)

    def init(mutation_type: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(mutation_type, NEW):
            accesses.saw_made(mutation_type)
        usual_init(mutation_type, *args, **kwargs)

    def variable_init(variable: Variable, *args: Any, **kwargs: Any) -> None:
        if known.is_iterator(variable) and not kwargs.get("source"):
            accesses.saw_made(variable)
        usual_variable_init(variable, *args, **kwargs)

    with (
        patch.object(InstructionTranslatorBase, "push", push),
        patch.object(MutationType, "__init__", init),
        patch.object(VariableTracker, "__init__", variable_init),
    ):
        yield


def _logging_once(usual: Callable[..., Variable]) -> Callable[..., Variable]:
    """Transformers' `warning_once` is a cached call, so making it while tracing logs just what eager would."""

    def call(logger: Variable, translator: Any, name: str, args: Any, kwargs: Any) -> Variable:
        method = getattr(logger.value, name, None)
        is_once = name.endswith("_once") and hasattr(method, "cache_info")
        if not (method and is_once and not kwargs and all(each.is_python_constant() for each in args)):
            return usual(logger, translator, name, args, kwargs)
        method(*(each.as_python_constant() for each in args))
        return kinds.ConstantVariable.create(None)

    return call


def _same_block(builder: GuardBuilder, guard: Any) -> None:
    """The graph finds a block's weights, and reports its calls, by its identity."""
    builder.ID_MATCH(guard)


def _owner(method: Variable) -> Variable:
    return method.self_args()[0]


def _extends_a_slice(method: Variable, args: Any) -> bool:
    """`self.layers[:n]` builds a `ModuleList`, and checking each name takes longer than copying a block's trace.

    The first module goes the usual way, and so brings the guard on registration hooks.
    """
    if (
        method.fn is not nn.Module.add_module
        or len(args) != 2
        or nn.modules.module._global_module_registration_hooks
    ):
        return False
    is_new_list = _owner(method).source is None and _owner(method).python_type() is nn.ModuleList
    name = args[0].as_python_constant() if args[0].is_python_constant() else None
    is_later = type(name) is str and name.isdigit() and name != "0"
    return is_new_list and is_later and isinstance(args[1], kinds.UnspecializedNNModuleVariable)


def _is_in_context(translator: Any) -> bool:
    while translator is not None:
        contexts = (item.ctx for item in translator.stack if type(item) is WithExitFunctionVariable)
        modes = {type(each).__name__ for each in contexts if isinstance(each, ContextWrappingVariable)}
        if modes.difference(_HARMLESS_CONTEXTS):
            return True
        translator = translator.parent
    return False
