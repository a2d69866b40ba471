"""JSON, TOML or YAML into plain data: within limits, and with errors that name the line and the cause."""

import json
import re
import tomllib
from collections import Counter
from typing import Any, Literal

import rapidjson

from compile_explorer.errors import FileError
from compile_explorer.files import MAX_BYTES, MAX_NESTING, FilePath, read_bytes, too_deep

Syntax = Literal["JSON", "TOML", "YAML"]

# Python writes a file name that is not UTF-8 with lone surrogates, which rapidjson refuses. Group 1 is a look-alike.
_LONE_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)
# The time and memory that tomllib takes for a dotted key grow with the square of its length.
_DEEP_TOML_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]++|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING}}}"""
)


def read_json(path: FilePath, max_bytes: int = MAX_BYTES) -> Any:
    return parse(read_text(path, max_bytes), path, "JSON")


def read_text(path: FilePath, max_bytes: int) -> str:
    return decode(read_bytes(path, max_bytes=max_bytes), path)


def decode(content: bytes, name: FilePath) -> str:
    """UTF-8, or what a byte-order mark says, as in `json.loads`."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise FileError(f"{name} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None


def parse(text: str, name: FilePath, syntax: Syntax) -> Any:
    """`name` only stands for the text in errors."""
    if syntax == "YAML":
        from compile_explorer.formats.yaml_text import parse_yaml  # Only recipes pay for importing PyYAML.

        return parse_yaml(text, name)
    try:
        data = _parse_json(text, name) if syntax == "JSON" else _parse_toml(text, name)
    except RecursionError:
        raise too_deep(name) from None
    if _nesting(data) > MAX_NESTING:
        raise too_deep(name)
    return data


class _JsonDecoder(rapidjson.Decoder):
    """Collects each object as pairs, since a dict would keep the last of a repeated key in silence."""

    def start_object(self) -> list[tuple[str, Any]]:
        return []

    def end_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(data := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise ValueError(f"the key {key!r:.80} appears twice in one object. Keep one of them")
        return data


def _parse_json(text: str, name: FilePath) -> Any:
    text = _LONE_SURROGATE.sub(lambda escape: escape[1] or r"\ufffd", text)
    try:
        return _JsonDecoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(text)
    except ValueError as error:
        if not (at := re.fullmatch(r"Parse error at offset (\d+): (.*)\.", str(error))):
            raise FileError(f"Cannot read {name}: {error}.") from None
        before = text.encode()[: int(at[1])].decode(errors="ignore")
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        if after := text[len(before) :].rstrip():
            problem = f"{at[2]}, at {after.splitlines()[0][:30]!r}. Correct it there"
        else:
            problem = "it ends too early. It was probably cut off; save it again"
        raise FileError(f"{name} is not valid JSON (line {line}:{column}): {problem}.") from None


def _parse_toml(text: str, name: FilePath) -> dict[str, Any]:
    if _DEEP_TOML_KEY.search(text):
        raise too_deep(name)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        # Through `repr`, the line shows a no-break space. Only the message holds its number before Python 3.14.
        at = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(at[1]) - 1].rstrip("\r") if at else text.rpartition("\n")[2]
        shown = f" in {line!r:.60}" if isinstance(error, tomllib.TOMLDecodeError) else ""
        raise FileError(
            f"{name} is not valid TOML: {error!s:.200}{shown}. Write true and false in lower case, and text "
            "in straight quotes."
        ) from None


def _nesting(data: Any) -> int:
    depth, level = 0, [data]
    while containers := [value for value in level if isinstance(value, dict | list)]:
        depth += 1
        level = [v for held in containers for v in (held.values() if isinstance(held, dict) else held)]
    return depth
