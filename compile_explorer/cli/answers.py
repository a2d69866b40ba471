"""How a command ends: its output, its files and its exit code."""

import json
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field, fields, is_dataclass
from enum import IntEnum
from functools import wraps
from pathlib import Path
from typing import Any

import typer

from compile_explorer.errors import CompileError, ExplorerError, ExplorerWarning, FileError, TrialError
from compile_explorer.file_kinds import Kind, require_writable
from compile_explorer.files import as_path
from compile_explorer.plans.file_format import plan_to_data
from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Document
from compile_explorer.present.shown import show


class Exit(IntEnum):
    OK = 0
    TRIAL_FAILED = 1
    BAD_INPUT = 2
    UNFIT = 3
    """It ran, and found something wrong."""
    INTERRUPTED = 130


Writer = Callable[..., object]


@dataclass(frozen=True)
class Answer:
    document: Document | str
    """A string is printed as it is."""
    data: Any
    code: Exit = Exit.OK
    files: Mapping[Writer, Path | None] = field(default_factory=dict)
    """Each writer with its path, if one was given. They come after the output, which a bad path so cannot lose."""


def require_outputs(overwrite: bool, **outputs: tuple[Path | None, Kind]) -> None:
    """Call it before minutes are spent on a trial. Each keyword is an option's name."""
    taken: dict[Path, str] = {}
    for name, (path, kind) in outputs.items():
        if path is None:
            continue
        option = f"--{name.replace('_', '-')}"
        try:
            require_writable(path, kind, overwrite)
        except FileError as error:
            raise FileError(f"{option}: {error}") from None
        if (other := taken.setdefault(as_path(path).resolve(), option)) != option:
            raise FileError(f"{path} is named for both {other} and {option}. Give each a file of its own.")


def replaces(output: Path | None, given: Path | None) -> bool:
    return bool(output and given and as_path(output).resolve() == as_path(given).resolve())


def answering(command: Callable[..., Answer]) -> Callable[..., None]:
    """Standard output holds the answer alone, whatever the user's code prints."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        as_json, answer = arguments["as_json"], None
        try:
            with redirect_stdout(sys.stderr), warnings.catch_warnings():
                warnings.showwarning = _show_warning
                answer = command(**arguments)
            _print(json.dumps(answer.data, indent=1, allow_nan=False) if as_json else answer.document)
            for write, path in answer.files.items():
                if path is not None:
                    write(path, overwrite=arguments["overwrite"])
            code = answer.code
        except ExplorerError as error:
            print("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]), file=sys.stderr)
            if as_json and answer is None:
                print(json.dumps({"error": {"kind": type(error).__name__, "message": str(error)}}))
            code = Exit.TRIAL_FAILED if isinstance(error, TrialError | CompileError) else Exit.BAD_INPUT
        except KeyboardInterrupt:
            code = Exit.INTERRUPTED
        raise typer.Exit(code.value)

    return run


def as_data(value: Any) -> Any:
    """For `--json`: a plan as in its file, and infinity, which JSON lacks, as text."""
    if isinstance(value, Plan):
        return plan_to_data(value)
    if is_dataclass(value):
        return {field.name: as_data(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {name: as_data(held) for name, held in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_data, value))
    return "Infinity" if value == math.inf else value


def _print(answer: Document | str) -> None:
    if isinstance(answer, str):
        print(answer)
    else:
        show(answer)


def _show_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    is_ours = issubclass(category, ExplorerWarning)
    sys.stderr.write(
        f"warning: {message}\n" if is_ours else warnings.formatwarning(message, category, filename, lineno)
    )
