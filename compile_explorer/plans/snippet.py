"""A plan as plain PyTorch. Names reach the code as string literals only, and never reach a comment."""

import ast
import keyword
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

from compile_explorer.errors import PlanError
from compile_explorer.plans.literals import keywords, literal
from compile_explorer.plans.path_loops import path_loops
from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import Region, resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.structure.entry_methods import entered_parts
from compile_explorer.structure.pipelines import Model, Pipeline, as_given
from compile_explorer.structure.tree import ModuleTree, Node, as_tree

_TORCH_RECOMPILE_LIMIT = 8

_NOT_LINKED = "Plain PyTorch cannot link blocks into one graph, so this compiles each of them as a region."

_OWN_FRAME = """\

def compile_forward(module, **settings):
    # Module.compile misses stock layers, sharded ones and a model inside PEFT, so this replaces forward.
    def eager_state():  # Or a copy of the module would run this one's weights.
        state = type(module).__getstate__(module)
        return {name: state[name] for name in state if name not in ("forward", "__getstate__")} | own

    own = {"forward": module.forward} if "forward" in vars(module) else {}
    module.forward, module.__getstate__ = torch.compile(module.forward, **settings), eager_state
"""

_WITH_DYNAMO_SETTINGS = """\

def compiler_with(dynamo, backend="inductor", **settings):
    # Dynamo shares graphs whatever its settings, so these get a backend and a frame of their own.
    own_backend = functools.partial(torch._dynamo.lookup_backend(backend))
    if backend == "inductor":
        options = torch._inductor.list_mode_options(settings.pop("mode", "default")) | settings.pop("options", {})
        settings["options"] = {name: options.pop(name) for name in ["guard_filter_fn"] if name in options}
        own_backend.keywords["config_patches"] = {name.replace("-", "_"): options[name] for name in options}

    def enter(function, args, kwargs):
        return function(*args, **kwargs)

    enter.__code__ = enter.__code__.replace()
    compiled = torch.compile(enter, backend=own_backend, **settings)

    def call(function, /, *args, **kwargs):
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with torch._dynamo.config.patch(dynamo):
            return compiled(function, args, kwargs)

    return lambda function: functools.wraps(function)(functools.partial(call, function))
"""

_FREEZE = """\
# Torch bakes each weight into its graph, in all code that it compiles without gradients. A later write to a weight
# is NOT seen: call torch.compiler.reset() after one. Under ce.apply the copy follows every write.
import torch._inductor.config

torch._inductor.config.freezing = True"""

_ONNX_RUNTIME = """\
def onnxruntime_backend(graph, inputs):
    # The weights stay inputs, so every write to them is seen. ce.apply also packs them, which is faster.
    if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs):
        return graph.forward

    def start_session(model):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def export(functional, given):
        program = torch.onnx.export(functional.eval(), given, dynamo=True, verbose=False)
        program.initialize_inference_session(start_session)
        return program

    def compile_functional(functional, _):
        programs = []

        def run(*given):
            given = tuple(value.detach() for value in given)
            if not programs:  # Exporting fails in a thread that is inside compiled code.
                with ThreadPoolExecutor() as threads:
                    programs.append(threads.submit(export, functional, given).result())
            return list(programs[0](*given))

        return make_boxed_func(run)

    return aot_autograd(fw_compiler=compile_functional)(graph, inputs)
"""

_IMPORT_ONNX_RUNTIME = """\
import os
from concurrent.futures import ThreadPoolExecutor

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It has to come before the import.

import onnxruntime
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd"""

_IMPORT_NVTX_TRANSFORM = """\
from thunder.dev_utils.nvtx_profile_transform import NvtxProfileTransform

# The transform needs a CUDA build of torch.
transforms = [NvtxProfileTransform()] if torch.version.cuda else []"""


def plain_pytorch(model: Model | ModuleTree, plan: Plan) -> str:
    """Code that compiles the plan's regions of a variable `model`, in place."""
    tree = as_tree(model)
    regions = list(resolve(tree, plan).values())
    used = [region.settings for region in regions] + [s for s in [plan.function_settings] if s]
    if not used:
        return "# This plan compiles nothing, so the model runs eager as it is.\n"
    blocks = [*_imports(used), "\n".join(map(_comment, _differences(regions, used)))]
    if plan.is_linked:
        blocks.append(_comment(_NOT_LINKED))
    blocks.append(_recompile_limit(regions))
    blocks += [_FREEZE] * any(s.freeze_weights and s.backend in ("auto", "inductor") for s in used)
    blocks += [_ONNX_RUNTIME] * any(settings.backend == "onnxruntime" for settings in used)
    # get_submodule cannot reach a child whose own name holds a dot.
    has_dots = any("." in name for node in tree.nodes.values() for name in node.children)
    lookup = "dict(model.named_modules())[{}]" if has_dots else "model.get_submodule({})"
    root = "parts" if tree.is_pipeline else "model"
    if tree.is_pipeline:
        blocks.append(_parts(tree.root))
        lookup = lookup.replace("model", root)
    groups: dict[tuple[Settings, bool], list[str]] = defaultdict(list)
    for region in regions:
        for node in (region.node, *entered_parts(tree, region.node)):
            own_frame = bool(region.settings.dynamo) or _needs_own_frame(node, tree)
            groups[region.settings, own_frame].append(node.path)
    blocks += _helpers(used, needs_own_frame=any(own_frame for _, own_frame in groups))
    for (settings, own_frame), paths in groups.items():
        if settings.dynamo:
            loop = _compile_block(paths, lookup, ["compiler"], own_frame)
            blocks.append(f"compiler = {_compiler_with(settings)}\n{loop}")
        else:
            blocks.append(_compile_block(paths, lookup, _arguments(settings), own_frame))
    if plan.function_settings and plan.function_settings.dynamo:
        blocks.append(
            f"# For the loss or the step.\ncompile_function = {_compiler_with(plan.function_settings)}"
        )
    elif plan.function_settings:
        call = f"torch.compile({', '.join(['function', *_arguments(plan.function_settings)])})"
        blocks.append(f"\ndef compile_function(function):  # For the loss or the step.\n    return {call}")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _helpers(used: list[Settings], needs_own_frame: bool) -> list[str]:
    if not any(settings.dynamo for settings in used):
        return [_OWN_FRAME] * needs_own_frame
    with_compiler = _OWN_FRAME.replace("= torch.compile(", "= compiler(").replace(
        "(module, **", "(module, compiler=torch.compile, **"
    )
    return [_WITH_DYNAMO_SETTINGS + f"\n{with_compiler}" * needs_own_frame]


def _compiler_with(settings: Settings) -> str:
    return f"compiler_with({', '.join([literal(settings.dynamo), *_arguments(settings)])})"


def _parts(root: Node) -> str:
    """The pipeline `model` as a module, so that paths lead through it."""

    def container(node: Node, source: str) -> str:
        holder, items = as_given(node.module), []
        keys = {str(key): key for key in holder} if isinstance(holder, Mapping) else {}
        for place, (name, child) in enumerate(node.children.items()):
            if keys or isinstance(holder, list | tuple):
                member = f"{source}[{literal(keys.get(name, place))}]"
            else:
                is_name = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
                member = f"{source}.{name}" if is_name else f"getattr({source}, {literal(name)})"
            items.append(
                f"{literal(name)}: {container(child, member) if isinstance(child.module, Pipeline) else member}"
            )
        return f"torch.nn.ModuleDict({{{', '.join(items)}}})"

    return f"parts = {container(root, 'model')}"


def _imports(used: list[Settings]) -> list[str]:
    with_thunder = [settings for settings in used if settings.backend == "thunder"]
    first = ["import functools"] * any(settings.dynamo for settings in used)
    first += [_IMPORT_ONNX_RUNTIME] * any(settings.backend == "onnxruntime" for settings in used)
    if not with_thunder:
        return [*first, "import torch"]
    # It is read, not imported: exporting a plan must work without Thunder.
    bridge = (files("compile_explorer.torch_private") / "thunder_bridge.py").read_text("utf-8")
    blocks = [bridge.split('"""', 2)[2].lstrip() + "torch._dynamo.config.use_lazy_graph_module = False"]
    return first + blocks + [_IMPORT_NVTX_TRANSFORM] * any(settings.nvtx for settings in with_thunder)


def _differences(regions: list[Region], used: list[Settings]) -> Iterator[str]:
    if any(settings.on_error == "fallback" for settings in used):
        yield "A compiler error is raised here; ce.apply would run that region eager."
    if any(settings.backend == "auto" for settings in used):
        yield 'The default backend, Inductor, needs a C++ compiler or Triton; without, add backend="aot_eager".'
    if sum(any(hasattr(n.module, "layer_idx") for n in region.node.walk()) for region in regions) > 1:
        yield "With a KV cache, each layer builds a graph of its own here; under ce.apply they share one."
    if any(settings.dimensions for settings in used):
        yield "torch.compile takes no dimensions by argument, so every size is dynamic here."
    if any(settings.nvtx and settings.backend != "thunder" for settings in used):
        yield "Regions get no NVTX range here; torch.autograd.profiler.emit_nvtx() marks each operation."
    if len(regions) > 1 and any(map(_uses_cuda_graphs, used)):
        yield "With CUDA graphs, call torch.compiler.cudagraph_mark_step_begin() before each step."
    if any(region.node.compiled_by_user or region.node.holds_compiled for region in regions):
        yield "Some of these modules are compiled already: remove that call, or it may win over these."
    if any(callable(value) for s in used for value in (s.backend, *(s.options or {}).values())):
        yield "Define or import the functions that the settings name before this runs."


def _uses_cuda_graphs(settings: Settings) -> bool:
    by_name = settings.backend == "cudagraphs" or settings.mode in ("reduce-overhead", "max-autotune")
    return by_name or bool((settings.options or {}).get("triton.cudagraphs"))


def _recompile_limit(regions: list[Region]) -> str:
    limit = sum(region.settings.recompile_limit for region in regions)
    if limit <= _TORCH_RECOMPILE_LIMIT:
        return ""
    return (
        "# Modules share torch's recompile limit and run eager past it; ce.apply counts for each region.\n"
        "# This raises it for all compiled code. Run it in the thread that calls the model.\n"
        "limits = torch.compiler.config\n"
        f"limits.recompile_limit = max(limits.recompile_limit, {limit})\n"
        f"limits.accumulated_recompile_limit = max(limits.accumulated_recompile_limit, {limit})"
    )


def _needs_own_frame(node: Node, tree: ModuleTree) -> bool:
    """`Module.compile` builds no graph for torch's own layers before 2.14, and breaks on FSDP2's hooks.

    PEFT calls the `forward` of the model inside it directly, which also misses `Module.compile`.
    """
    home = getattr(getattr(type(node.module), "forward", None), "__module__", "")
    return (
        home.startswith("torch.")
        or hasattr(node.module, "reshard")
        or (node is tree.root.inner is not tree.root)
        or (
            tree.is_pipeline
            and any(child.wraps and child.inner is node for child in tree.root.children.values())
        )
    )


def _compile_block(paths: list[str], lookup: str, arguments: list[str], own_frame: bool) -> str:
    loops = path_loops(paths)
    if len(loops) == 1:
        lines, headers, path = [], loops[0].loops, loops[0].path
    else:
        items = [f"*({' '.join([loop.path, *loop.loops])})" if loop.loops else loop.path for loop in loops]
        lines, headers, path = (
            ["paths = [", *(f"    {i}," for i in items), "]"],
            ("for path in paths",),
            "path",
        )
    module = "model" if paths == [""] else lookup.format(path)
    if own_frame:
        call = f"compile_forward({', '.join([module, *arguments])})"
    else:
        call = f"{module}.compile({', '.join(arguments)})"
    lines += [f"{'    ' * depth}{header}:" for depth, header in enumerate(headers)]
    return "\n".join([*lines, "    " * len(headers) + call])


def _arguments(settings: Settings) -> list[str]:
    changed = settings.changed()
    given: dict[str, Any] = {
        key: changed[key] for key in ("backend", "mode", "options", "fullgraph", "dynamic") if key in changed
    }
    if settings.dimensions:
        given["dynamic"] = True
    for name, value in (("backend", settings.backend), *(settings.options or {}).items()):
        _require_source(name, value)
    if settings.mode == "default" or settings.backend in ("thunder", "eager", "aot_eager", "cudagraphs"):
        given.pop("mode", None)
    if settings.backend == "onnxruntime":  # It is exported for one shape at a time.
        return ["backend=onnxruntime_backend", "dynamic=False", *["fullgraph=True"] * settings.fullgraph]
    if settings.backend != "thunder":
        return keywords(given)
    del given["backend"]
    for_thunder = [f"**{literal(given.pop('options'))}"] if settings.options else []
    for_thunder = ["transforms=transforms"] * settings.nvtx + for_thunder
    return [f"backend=ThunderCompiler({', '.join(for_thunder)})", *keywords(given)]


def _require_source(name: str, value: Any) -> None:
    source = literal(value)
    if source.isidentifier() or (source.startswith("torch.") and source[6:].isidentifier()):
        return
    try:
        ast.literal_eval(source)
    except (ValueError, SyntaxError):
        raise PlanError(
            f"The value of {name!r}, {source:.80}, cannot be written as code. Use a function with a name, "
            'or register the backend with torch._dynamo.register_backend(fn, name="mine").'
        ) from None


def _comment(text: str) -> str:
    return textwrap.fill(text, 105, initial_indent="# ", subsequent_indent="# ")
