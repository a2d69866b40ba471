"""Reading and writing users' files: within limits, atomically, and with errors that name the cause."""

import json
import os
import re
import shutil
import tomllib
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from compile_explorer.errors import FileError

FilePath = str | os.PathLike[str]

MAX_BYTES = 16 * 2**20
MAX_NESTING = 64

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_VERSION = re.compile(r"\s*([1-9]\d{0,17})(?:\.0+)?\s*")

# Strings are matched too, so that a `//` inside one is not taken for a comment.
_STRING_OR_COMMENT = re.compile(r'(?P<string>"(?:[^"\\\n]++|\\.)*+"?)|//[^\r\n]*|/\*(?s:.*?)(?:\*/|\Z)')
# The time and memory that tomllib takes for a dotted key grow with the square of its length.
_DEEP_TOML_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]++|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING}}}"""
)


def write_atomically(path: FilePath, content: str | bytes) -> None:
    """Write bytes, or text as UTF-8. If that fails, whatever was at `path` stays as it was."""
    try:
        target = as_path(path).resolve()
        draft = target.parent / f".{uuid.uuid4().hex}.tmp"
        try:
            with draft.open("xb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise FileError(
            f"Cannot write {path}: {_cause(error)}. Name a file in a folder that exists and is writable."
        ) from error


def require_folder_of(path: FilePath) -> None:
    """Refuse, ahead of long work, a path that its result could not be written to."""
    target = as_path(path).absolute()
    if not (os.access(target.parent, os.W_OK) and target.parent.is_dir()) or target.is_dir():
        raise FileError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")


def read_bytes(path: FilePath, *, max_bytes: int = MAX_BYTES) -> bytes:
    try:
        with as_path(path).open("rb") as file:
            content = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot read {path}: {_cause(error)}. Check the path.") from error
    if len(content) > max_bytes:
        raise FileError(f"{path} is larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    if not content.strip():
        raise FileError(f"{path} is empty. Save it again, or check the path.")
    return content


def read_json(path: FilePath, *, max_bytes: int = MAX_BYTES) -> Any:
    """The data of a JSON file, which may have comments and a byte-order mark."""
    return parse_json(read_bytes(path, max_bytes=max_bytes), path)


def parse_json(content: bytes, path: FilePath) -> Any:
    """Like `read_json`. `path` only names the content in errors."""
    try:
        text = _STRING_OR_COMMENT.sub(_blank_comment, _text(content, path))
        data = json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise FileError(
            f"{path} is not valid JSON (line {error.lineno}:{error.colno}): {_syntax_problem(error)}."
        ) from None
    except ValueError as error:
        raise FileError(f"Cannot read {path}: {error}.") from None
    except RecursionError:
        raise too_deep(path) from None
    if _nesting(data) > MAX_NESTING:
        raise too_deep(path)
    return data


def parse_toml(content: bytes, path: FilePath) -> dict[str, Any]:
    """`path` only names the content in errors."""
    text = _text(content, path)
    if _DEEP_TOML_KEY.search(text):
        raise too_deep(path)
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        # Through `repr`, the line shows a no-break space. Only the message holds its number before Python 3.14.
        at = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(at[1]) - 1].rstrip("\r") if at else text.rpartition("\n")[2]
        shown = f" in {line!r:.60}" if isinstance(error, tomllib.TOMLDecodeError) else ""
        raise FileError(
            f"{path} is not valid TOML: {error!s:.200}{shown}. Write true and false in lower case, and text "
            "in straight quotes."
        ) from None
    except RecursionError:
        raise too_deep(path) from None
    if _nesting(data) > MAX_NESTING:
        raise too_deep(path)
    return data


def header_problem(data: Any, file_format: str, newest: int, hint: str) -> str | None:
    """Why this release cannot read `data` as that format. Ask first: a later version may have other fields."""
    if not isinstance(data, dict) or str(data.get("format")).strip().lower() != file_format:
        return f'It is no {file_format.rpartition(".")[2]}: "format": "{file_format}" is missing. {hint}'
    version = data.get("version")
    if not (whole := _VERSION.fullmatch(str(version))):
        return f'Its "version" is {version!r:.40}; it must be a whole number such as {newest}.'
    if (number := int(whole[1])) > newest:
        return f"It has format version {number}; this release reads up to {newest}. Upgrade compile-explorer."
    return None


def unquoted_boolean(value: Any) -> Any:
    """`True` or `False` for text that spells one; any other value as it is."""
    return _TRUTH.get(value.strip().lower(), value) if isinstance(value, str) else value


def too_deep(path: FilePath) -> FileError:
    return FileError(f"{path} is nested past the limit of {MAX_NESTING} levels. Is it the right file?")


def as_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"Expected the path of a file, but got {path!r:.80}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111  Path.expanduser raises on a name such as "~plan".


def _text(content: bytes, path: FilePath) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _blank_comment(match: re.Match[str]) -> str:
    """Spaces in place of a comment keep the line and column of a later error right."""
    return match["string"] or re.sub(r"[^\n]", " ", match[0])


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object. Keep one of them")
    return data


def _syntax_problem(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if not after:
        return "it ends too early. It was probably cut off; save it again"
    if before.endswith(",") and after[0] in "]}":
        return "a comma stands before a closing bracket. Remove it"
    return f"{error.msg.removesuffix(' at')} at {after.splitlines()[0][:30]!r}. Correct it there"


def _nesting(data: Any) -> int:
    depth, level = 0, [data]
    while containers := [value for value in level if isinstance(value, dict | list)]:
        depth += 1
        level = [v for held in containers for v in (held.values() if isinstance(held, dict) else held)]
    return depth
