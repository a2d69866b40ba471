"""A user's folder of files that every worker would otherwise build again.

An entry is one file, named by its key and its checksum, which appears by a rename and is never written to. So
writers need no lock, a killed one leaves nothing half done, and damage is seen.
"""

import hashlib
import os
import shutil
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

FOLDER_VARIABLE = "COMPILE_EXPLORER_CACHE_DIR"
MAX_BYTES = 2 * 2**30


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get(FOLDER_VARIABLE) or Path(home, "compile-explorer"), "toolchain").absolute()


class ToolchainCache:
    """A folder that cannot be used costs only time, so `notice` is told and the work goes on."""

    def __init__(self, folder: Path, notice: Callable[[str], None]) -> None:
        self._folder, self._notice = folder, notice

    def fetch(self, key: str, target: Path) -> bool:
        """Whether an undamaged entry was found, and is now at `target`."""
        try:
            return any(_take(entry, target) for entry in self._entries(key))
        except OSError as error:
            self._report(error)
            return False

    def keep(self, key: str, source: Path) -> None:
        draft = self._folder / f"{uuid.uuid4().hex}.draft"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._entries(key):
                shutil.copyfile(source, draft)
                draft.replace(self._folder / f"{_name(key)}.{_checksum(source)}")
                self._drop_oldest()
        except OSError as error:
            self._report(error)

    def _entries(self, key: str) -> list[Path]:
        return sorted(self._folder.glob(f"{_name(key)}.*"))

    def _drop_oldest(self) -> None:
        """Old versions of torch would pile up, and so would the drafts of killed workers."""
        found = []
        for entry in self._folder.iterdir():
            with suppress(FileNotFoundError):  # Another worker has dropped or renamed it.
                found.append((entry.stat(), entry))
        total = 0
        for facts, entry in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
            total += facts.st_size
            if total > MAX_BYTES:
                entry.unlink(missing_ok=True)

    def _report(self, error: OSError) -> None:
        self._notice(
            f"The toolchain's files cannot be kept in {self._folder} ({error.strerror}), so each worker builds "
            f"them again. Set {FOLDER_VARIABLE} to a folder that is writable."
        )


def _take(entry: Path, target: Path) -> bool:
    """The copy is what is checked, so nothing that happens to the entry afterwards matters."""
    draft = target.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        shutil.copyfile(entry, draft)
        if entry.suffix != f".{_checksum(draft)}":
            entry.unlink()
            return False
        os.utime(entry)  # The least recently used go first.
        draft.replace(target)
    except FileNotFoundError:  # Another worker has dropped it.
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def _name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _checksum(file: Path) -> str:
    """It guards against accidents, in a folder that only its owner can write to."""
    checksum = 0
    with file.open("rb") as content:
        while chunk := content.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return f"{file.stat().st_size}-{checksum:08x}"
