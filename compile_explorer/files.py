"""Reading and writing users' files: within limits, atomically, and with errors that name the cause."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from compile_explorer.errors import FileError

FilePath = str | os.PathLike[str]

MAX_BYTES = 16 * 2**20
MAX_NESTING = 64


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
    require_within(max_bytes, content, path)
    if not content.strip():
        raise FileError(f"{path} is empty. Save it again, or check the path.")
    return content


def require_within(max_bytes: int, content: bytes | str, name: FilePath) -> None:
    if len(content) > max_bytes:
        raise FileError(f"{name} is larger than the limit of {max_bytes:,} bytes. Is it the right file?")


def too_deep(path: FilePath) -> FileError:
    return FileError(f"{path} is nested past the limit of {MAX_NESTING} levels. Is it the right file?")


def as_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"Expected the path of a file, but got {path!r:.80}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111  Path.expanduser raises on a name such as "~plan".


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
