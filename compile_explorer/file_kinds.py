"""Saving without loss: a file replaces an earlier one of its own kind, whichever release wrote it, and no other."""

import csv
import io
import mimetypes
import mmap
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from compile_explorer.errors import FileError
from compile_explorer.files import FilePath, as_path, require_folder_of, write_atomically
from compile_explorer.formats.parsing import read_json
from compile_explorer.formats.saved_file import format_of


class Kind(StrEnum):
    PLAN = "a plan"
    RESULT = "a result"
    COMPARISON = "a comparison"
    BASELINE = "a check's baseline"
    RUN_BASELINE = "a run's baseline"
    TABLE = "a comparison's table"
    COMPARISON_REPORT = "a comparison's report"
    RUN_REPORT = "a monitor's report"
    RUN_TABLE = "a monitor's table"
    TRACE = "a profile's trace"
    COMPILED = "a compiled file"
    REPLAY = "an nsys job"
    REPRODUCER = "a reproducer"


REPRODUCER_HEADER = "# A reproducer, written by compile-explorer."
_FORMATS = {
    "compile_explorer.plan": Kind.PLAN,
    "compile_explorer.result": Kind.RESULT,
    "compile_explorer.comparison": Kind.COMPARISON,
    "compile_explorer.check": Kind.BASELINE,
}
_HEADINGS = {
    b"<body>\n<h1>Is it worth compiling?</h1>": Kind.COMPARISON_REPORT,
    b"<body>\n<h1>What the program did</h1>": Kind.RUN_REPORT,
}
_FIRST_COLUMNS = ["name", "verdict", "speedup", "speedup_low", "speedup_high"]
RUN_COLUMNS = (
    "model",
    "rank",
    "plan",
    "first_step",
    "kind",
    "steps",
    "ms",
    "p95_ms",
    "call_ms",
    "host_ms",
    "code",
)
# A spreadsheet that splits at semicolons or tabs starts cells there too.
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_HEAD_BYTES, _MOST_JSON_BYTES = 4 * 2**20, 64 * 2**20
_FIRST_ZIP_MEMBER = len(b"manifest.json") + 30


def save(path: FilePath, content: str | bytes, kind: Kind, overwrite: bool) -> None:
    require_replaceable(path, kind, overwrite)
    write_atomically(path, content)


def table_text(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """As CSV, in which a spreadsheet takes no text for a formula."""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: _FORMULA_START.sub("'", v) if isinstance(v, str) else v for k, v in row.items()})
    return f"\ufeff{text.getvalue()}"  # Without a byte-order mark, Excel does not read UTF-8.


def run_report_kind(path: FilePath, overwrite: bool) -> Kind:
    """What a monitor's report is saved as, by its name. Refuses a name that promises another format."""
    file = as_path(path)
    kind = Kind.RUN_TABLE if file.suffix.lower() == ".csv" else Kind.RUN_REPORT
    require_replaceable(path, kind, overwrite)
    if kind is Kind.RUN_REPORT and mimetypes.guess_type(file.absolute())[0] not in (None, "text/html"):
        raise FileError(f"A monitor's report cannot be a {file.suffix} file. End its name in .html or .csv.")
    return kind


def require_writable(path: FilePath, kind: Kind, overwrite: bool) -> None:
    """Refuse, ahead of long work, a path that `save` would refuse."""
    require_folder_of(path)
    require_replaceable(path, kind, overwrite)


def require_replaceable(path: FilePath, kind: Kind | None, overwrite: bool) -> None:
    """An empty file, as `tempfile` makes, holds nothing to lose. With no `kind`, any other does."""
    if not os.path.exists(file := as_path(path)):  # noqa: PTH110  Path.exists raises in a closed folder.
        return
    if not file.is_file():
        raise FileError(f"Cannot write {path}: it is a folder, a device or a pipe. Name a file.")
    if overwrite or not file.stat().st_size:
        return
    try:
        found = kind_of(file)
    except OSError as error:
        what = f"cannot be read ({error.strerror})"
    else:
        if kind and found is kind:
            return
        what = f"is {found}" if found else "is not one that compile_explorer saved"
    raise FileError(
        f"Cannot save {kind or 'a file'} as {path}: that file exists, and {what}. "
        "Choose another name, or replace it with overwrite=True or --overwrite."
    )


def kind_of(file: Path) -> Kind | None:
    """By its content, which is not empty."""
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        head = content[:_HEAD_BYTES]
        if head.startswith(b'{"') and content.find(b'"cat": "compile_explorer.module"') >= 0:
            return Kind.TRACE
    if head.startswith(b"compile_explorer.replay "):
        return Kind.REPLAY
    if head.startswith(REPRODUCER_HEADER.encode()):
        return Kind.REPRODUCER
    if head.startswith(b"PK"):
        return Kind.COMPILED if b'"format": "compile_explorer.compiled"' in _first_member(head) else None
    if head.startswith(b"<!doctype html>") and b"<title>compile-explorer: " in head:
        return next((kind for heading, kind in _HEADINGS.items() if heading in head), None)
    if _first_row(head)[: len(_FIRST_COLUMNS)] == _FIRST_COLUMNS:
        return Kind.TABLE
    if tuple(_first_row(head)[:5]) == RUN_COLUMNS[:5]:
        return Kind.RUN_TABLE
    with suppress(FileError):  # It is no JSON.
        data = read_json(file, max_bytes=_MOST_JSON_BYTES)
        kind = _FORMATS.get(format_of(data))
        return Kind.RUN_BASELINE if kind is Kind.BASELINE and data.get("of") == "run" else kind
    return None


def _first_member(archive: bytes) -> bytes:
    """Its start. Unlike `zipfile`, this also knows a compiled file that was cut off, which needs replacing."""
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(archive[_FIRST_ZIP_MEMBER:], 64)
    except zlib.error:
        return b""


def _first_row(head: bytes) -> list[str]:
    return next(csv.reader(head[:100].decode("utf-8-sig", "replace").splitlines()[:1]), [])
