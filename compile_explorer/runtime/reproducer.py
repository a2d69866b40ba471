"""One script and its inputs, which show a backend's fault in a new process and without this package."""

import io
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from compile_explorer.errors import FileError
from compile_explorer.file_kinds import REPRODUCER_HEADER, Kind, require_replaceable
from compile_explorer.files import FilePath, as_path, write_atomically
from compile_explorer.plans.literals import literal
from compile_explorer.plans.settings import Settings
from compile_explorer.present.wording import memory, one_line, printable
from compile_explorer.runtime import backends, onnx_runtime
from compile_explorer.torch_private import graph_source
from compile_explorer.torch_private.graph_source import GraphSource, NotStandalone
from compile_explorer.torch_private.measuring.trials import backend_registered_by_user

SCRIPT, INPUTS, SETTINGS = "repro.py", "inputs.pt", "settings.pkl"
MOST_BYTES = 2**28
"""Of inputs other than weights. A region that falls back holds their copy for as long as its plan lives."""
_USAGE = "`python repro.py` exits 1 while the fault is there, 0 once it is gone, and 2 if it cannot tell."


@dataclass(frozen=True)
class Reproducer:
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    why_not: str = ""
    """Where there is none. It completes "There is no reproducer, since"."""

    def save(self, folder: FilePath, *, overwrite: bool = False) -> Path:
        if self.why_not:
            raise FileError(f"There is no reproducer, since {self.why_not.rstrip('.')}.")
        require_reproducer_folder(folder, overwrite)
        try:
            (home := as_path(folder)).mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise FileError(
                f"Cannot write into {folder}: {error}. Name a folder that is writable."
            ) from error
        # The script is first, so that a later save knows the folder.
        for name, content in self.files.items():
            write_atomically(home / name, content)
        return home / SCRIPT


def require_reproducer_folder(folder: FilePath, overwrite: bool) -> None:
    """Inputs count as ours only beside a script of ours."""
    script = as_path(folder) / SCRIPT
    if script.parent.is_file():
        raise FileError(f"Cannot write into {folder}: it is a file. Name a folder.")
    require_replaceable(script, Kind.REPRODUCER, overwrite)
    is_ours = script.is_file() and script.stat().st_size > 0
    for name in (INPUTS, SETTINGS):
        require_replaceable(script.with_name(name), None, overwrite or is_ours)


class CapturedCall:
    """A graph with one call's inputs and modes. It copies all but the weights, which it only refers to."""

    def __init__(self, source: GraphSource, inputs: Sequence[Any]) -> None:
        values = list(map(graph_source.real_value, inputs))
        self._source = source
        self._weights = {at: value for at, value in enumerate(values) if isinstance(value, nn.Parameter)}
        self.dtypes = {value.dtype for value in values if isinstance(value, Tensor)}
        self._others, self.weight_bytes = b"", 0
        try:
            self._why_not = _why_not_saved(values)
            if not self._why_not:
                self.weight_bytes = _bytes(list(self._weights.values()))
                self._others = _saved(
                    [None if at in self._weights else _as_leaf(v) for at, v in enumerate(values)]
                )
        except Exception as error:  # noqa: BLE001 - it becomes the reason, and must not hide the graph's own error
            self._why_not = f"its inputs could not be copied ({one_line(error):.200})"
        self._set_up = graph_source.changed_settings()
        self._modes = [f"torch.{'enable' if torch.is_grad_enabled() else 'no'}_grad()"]
        self._modes += ["torch.inference_mode()"] * torch.is_inference_mode_enabled()
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps")):
            self.dtypes.add(dtype := torch.get_autocast_dtype(kind))
            self._modes.append(f"torch.autocast({literal(kind)}, {dtype})")

    def reproducer(
        self,
        settings: Settings,
        backend: str,
        fault: str,
        tolerance: float | None = None,
        trains: bool = False,
    ) -> Reproducer:
        """Without a `tolerance`, only an error counts as the fault."""
        try:
            if self._why_not:
                raise NotStandalone(self._why_not)
            imports, classes = (
                list(dict.fromkeys(self._source.imports())),
                list(self._source.classes("Graph")),
            )
            before, keywords, pickled = _backend(settings, backend)
        except NotStandalone as obstacle:
            return Reproducer(why_not=str(obstacle))
        is_users = pickled or any(_needs_users_code(line) for line in imports)
        paths = [f"sys.path += {literal(_users_paths())}  # For your own code."] * bool(is_users)
        case = {
            "graph": "Graph",
            "settings": keywords,
            "inputs": f"Path(__file__).with_name({literal(INPUTS)})",
            "modes": f"lambda: [{', '.join(self._modes)}]",
            "varying": literal(self._source.varying),
            "weights_change": literal(trains),
            "tolerance": literal(tolerance and float(f"{tolerance:.1e}")),
        }
        # Python would take a "coding:" in the second line for the file's encoding.
        about = [f"On torch {torch.__version__}:", *textwrap.wrap(printable(one_line(fault)), 108), _USAGE]
        traced_with = [f"torch._dynamo.config.{k} = {literal(v)}" for k, v in (settings.dynamo or {}).items()]
        blocks = [
            "\n# ".join([REPRODUCER_HEADER, *about]),
            _source_of("repro_script.py"),
            "\n".join([*paths, *imports, *before]),
            *classes,
            "CASE = Case(\n" + "".join(f"    {name}={value},\n" for name, value in case.items()) + ")",
            "\n    ".join(
                ['if __name__ == "__main__":', *self._set_up, *traced_with, "sys.exit(main(CASE))"]
            ),
        ]
        others = torch.load(io.BytesIO(self._others), weights_only=True)
        inputs = [_as_leaf(self._weights.get(at, value)) for at, value in enumerate(others)]
        script = "\n\n\n".join(filter(None, blocks)) + "\n"
        return Reproducer({SCRIPT: script.encode(), INPUTS: _saved(inputs)} | pickled)


def _backend(settings: Settings, name: str) -> tuple[list[str], str, dict[str, bytes]]:
    """The lines that it needs first, the keywords of `torch.compile` as source, and any file that these read."""
    if settings.backend == onnx_runtime.NAME:
        raise NotStandalone(
            "the backend for ONNX Runtime is this package's own. applied.artifacts(path) has the graph that it was "
            "given, for a report to this project"
        )
    own = backend_registered_by_user(name) if isinstance(settings.backend, str) else settings.backend
    is_thunder = settings.backend == "thunder"
    keywords = {"backend": name if own is None or is_thunder else own} | backends.taken_keywords(
        settings, name
    )
    text, pickled = literal(keywords), {}
    if not _is_plain(keywords):
        try:
            pickled[SETTINGS] = cloudpickle.dumps(keywords)
        except Exception as error:
            raise NotStandalone(f"its backend or an option cannot be pickled ({error})") from error
        text = f"pickle.loads(Path(__file__).with_name({literal(SETTINGS)}).read_bytes())"
    before = ["import pickle"] * bool(pickled)
    if not is_thunder:
        return before, text, pickled
    before += [_source_of("thunder_bridge.py"), "torch._dynamo.config.use_lazy_graph_module = False"]
    return before, f'{{"backend": ThunderCompiler(**{text}.get("options", {{}}))}}', pickled


def _source_of(name: str) -> str:
    """Without its docstring."""
    return (files("compile_explorer.torch_private") / name).read_text("utf-8").split('"""', 2)[2].strip()


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (bool, int, float, str, type(None))


def _needs_users_code(line: str) -> bool:
    verb, module, *_ = line.split()
    return verb in ("import", "from") and module.partition(".")[0] not in ("torch", *sys.stdlib_module_names)


def _users_paths() -> list[str]:
    paths = (Path(path).resolve() for path in sys.path)
    own = (
        p
        for p in paths
        if not any(p.is_relative_to(Path(top).resolve()) for top in (sys.prefix, sys.base_prefix))
    )
    return list(dict.fromkeys(map(str, own)))


def _why_not_saved(values: list[Any]) -> str:
    for value in values:
        if type(value) not in (Tensor, nn.Parameter, bool, int, float):
            return (
                f"its graph takes a {type(value).__name__}, and only plain tensors and numbers can be saved"
            )
        if isinstance(value, Tensor) and (value.is_meta or value.is_nested or value.layout != torch.strided):
            return "its graph takes a meta, nested or sparse tensor, and only plain ones can be saved"
    if (size := _bytes([value for value in values if type(value) is Tensor])) > MOST_BYTES:
        return (
            f"its inputs take {memory(size)}, and at most {memory(MOST_BYTES)} are kept. Try a smaller batch"
        )
    return ""


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def _as_leaf(value: Any) -> Any:
    """Without its hooks and attributes, which would be pickled too."""
    if isinstance(value, nn.Parameter):
        return nn.Parameter(value.detach(), value.requires_grad)
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


def _saved(values: list[Any]) -> bytes:
    torch.save(values, buffer := io.BytesIO())
    return buffer.getvalue()
