"""Reading the kernels out of the Python module that Inductor generated, which is the code that runs."""

import ast
import re
import textwrap
from collections.abc import Iterator
from functools import lru_cache

from compile_explorer.runtime.kernels.listing import Kernel

_MARK = re.compile(r" *# From the nodes \[([\d, ]*)\] of graph (\w+):(.*)")
"""What `torch_private.provenance` writes."""
_LIBRARY = re.compile(r"(?:extern_kernels|torch\.ops|aten)\.([\w.]+?)(?:\.default)?|\w+\.(copy_)")
_LANGUAGES = {"cpp_pybinding": "C++", "triton": "Triton", "multi_kernel": "Triton", "halide": "Halide"}
_NEVER_CALLED = ("get_args", "benchmark_compiled_module")


@lru_cache(maxsize=64)
def kernels_in(source: str, digest: str) -> tuple[Kernel, ...]:
    """`digest` is that of the graph that the code serves. Positions that were noted for another are left out."""
    module, lines = ast.parse(source), source.split("\n")
    definitions, found, after = dict(_definitions(module, lines)), [], 0
    is_backward = re.match(r"# AOT ID: .*_backward", source)
    for call in _calls(module):
        callee = ast.unparse(call.func).removesuffix(".run")
        if callee in definitions:
            name, (language, code) = callee, definitions[callee]
        elif library := _LIBRARY.fullmatch(callee):
            name, language, code = library[1] or library[2], "", lines[call.lineno - 1].strip()
        else:
            continue
        mark = next(filter(None, map(_MARK.match, reversed(lines[after : call.lineno]))), None)
        after = call.lineno
        found.append(
            Kernel(
                name=name,
                generated=callee in definitions,
                operations=tuple(mark[3].split()) if mark else (),
                code=code,
                direction="backward" if is_backward else "forward",
                language=language,
                nodes=tuple(map(int, re.findall(r"\d+", mark[1]))) if mark and mark[2] == digest else (),
            )
        )
    return tuple(found)


def _definitions(module: ast.Module, lines: list[str]) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each generated kernel's name, with its language and its source."""
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"), how), given)):
                texts = [a.value for a in given if isinstance(a, ast.Constant) and isinstance(a.value, str)]
                code = max(texts, key=len, default="")
                # A choice among several kernels has no source of its own.
                code = textwrap.dedent(code).strip() if "\n" in code else ast.unparse(statement)
                yield name, (_LANGUAGES.get(how, ""), code)
            case ast.FunctionDef(name=name, decorator_list=[first, *_]) if _is_triton(statement):
                yield name, ("Triton", "\n".join(lines[first.lineno - 1 : statement.end_lineno]))


def _is_triton(definition: ast.FunctionDef | ast.ClassDef) -> bool:
    """Torch 2.16 writes a Triton kernel as a function of the module, and not as a string."""
    return any(ast.unparse(decorator).startswith("triton.jit") for decorator in definition.decorator_list)


def _calls(module: ast.Module) -> list[ast.Call]:
    """Those of `call`, and of the partitions and branches that it calls."""
    functions = (node for node in module.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    callers = (top for top in functions if top.name not in _NEVER_CALLED and not _is_triton(top))
    nodes = (node for top in callers for node in ast.walk(top))
    return sorted((node for node in nodes if isinstance(node, ast.Call)), key=lambda call: call.lineno)
