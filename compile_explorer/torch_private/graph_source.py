"""A graph that Dynamo has captured, as Python that a new process can run."""

import math
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import fx

from compile_explorer.torch_private import compilers
from compile_explorer.torch_private.linking.examples import is_symbolic


class NotStandalone(Exception):
    """Its text completes "There is no reproducer, since"."""


@dataclass(frozen=True)
class GraphSource:
    """Taken before the backend, which may rewrite the graph. That costs next to nothing."""

    code: str
    scope: dict[str, Any]
    parts: dict[str, "GraphSource | None"]
    """What it reads from `self`. None for anything but another graph."""
    varying: dict[int, list[int]] | None
    """By input, its dynamic dimensions. None if no size is dynamic."""

    @classmethod
    def of(cls, graph: fx.GraphModule) -> "GraphSource":
        compilers.materialize(graph)
        nodes = (node for op in ("get_attr", "call_module") for node in graph.graph.nodes if node.op == op)
        held = {str(node.target): getattr(graph, str(node.target), None) for node in nodes}
        parts = {
            name: cls.of(part) if isinstance(part, fx.GraphModule) else None for name, part in held.items()
        }
        examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        return cls(graph.code.strip(), graph.forward.__globals__, parts, _varying(examples))

    def imports(self) -> Iterator[str]:
        for name in sorted(self.scope.keys() & set(re.findall(r"(?<![\w.])\w+", self.code))):
            if name != "torch":
                yield _definition(name, self.scope[name])
        for operator in sorted(set(re.findall(r"\btorch\.ops\.(\w+)\.(\w+)", self.code))):
            if defined := torch._library.custom_ops.OPDEFS.get("::".join(operator)):
                yield f"import {_importable(defined._init_fn.__module__, '::'.join(operator))}"
        for part in filter(None, self.parts.values()):
            yield from part.imports()

    def classes(self, name: str) -> Iterator[str]:
        lines = ["def __init__(self):", "    super().__init__()"]
        for attribute, part in self.parts.items():
            if part is None:
                raise NotStandalone(f"its graph holds an object that has no source ({attribute})")
            yield from part.classes(f"{name}_{attribute}")
            lines.append(f"    self.{attribute} = torch.fx.symbolic_trace({name}_{attribute}())")
        # Annotations, and the deletions that FX adds, only make it harder to read.
        head, _, body = self.code[self.code.index("def forward(") :].partition("\n")
        head = re.sub(r" : [\w.]+(?=[,)])", "", head)
        body = re.sub(r";  [\w =]+ = None$", "", body, flags=re.MULTILINE)
        lines = [*lines, "", head, body] if self.parts else [head, body]
        yield f"class {name}(torch.nn.Module):\n" + textwrap.indent("\n".join(lines), "    ")


def changed_settings() -> list[str]:
    """Lines that make Inductor's settings, and the precision of products, what they are now."""
    lines = [f"torch.set_float32_matmul_precision({torch.get_float32_matmul_precision()!r})"]
    lines = lines if "highest" not in lines[0] else []
    if config := sys.modules.get("torch._inductor.config"):
        defaults = {name: entry.default for name, entry in config._config.items()}
        for name, value in config.get_config_copy().items():
            if isinstance(value, bool | int | float | str | None) and value != defaults[name]:
                is_of_this_process = name.startswith(("_", "trace.", *config._cache_config_ignore_prefix))
                lines += [f"torch._inductor.config.{name} = {value!r}"] * (not is_of_this_process)
    return ["import torch._inductor.config", *lines] if lines else []


def real_value(value: Any) -> Any:
    """A backend gets a symbol for a dynamic size."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def _varying(examples: list[Any]) -> dict[int, list[int]] | None:
    found = {
        at: [dimension for dimension, size in enumerate(example.shape) if is_symbolic(size)]
        for at, example in enumerate(examples)
        if isinstance(example, torch.Tensor) and not example.is_nested
    }
    is_dynamic = any(found.values()) or any(map(is_symbolic, examples))
    return {at: dimensions for at, dimensions in found.items() if dimensions} if is_dynamic else None


def _definition(name: str, value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"{name} = float({str(value)!r})"
    if isinstance(value, ModuleType):
        return f"import {_importable(value.__name__, name)} as {name}"
    home, own = getattr(value, "__module__", None) or "", getattr(value, "__name__", name)
    if getattr(sys.modules.get(home), own, None) is not value:
        raise NotStandalone(f"its graph calls {own}, which a new process cannot import")
    return f"from {_importable(home, own)} import {own} as {name}"


def _importable(module: str, what: str) -> str:
    if module == "__main__" or not getattr(sys.modules.get(module), "__spec__", None):
        raise NotStandalone(
            f"its graph calls {what}, which a new process cannot import. Move that into a module"
        )
    return module
