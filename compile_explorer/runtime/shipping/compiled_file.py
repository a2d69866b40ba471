"""The file: a zip archive of a manifest, torch's cache artifacts, and the libraries that hold C++ kernels."""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import pydantic

from compile_explorer.errors import FileError
from compile_explorer.files import FilePath, header_problem, parse_json, read_bytes

FORMAT = "compile_explorer.compiled"
VERSION = 1
MAX_BYTES = 4 * 2**30
_MANIFEST, _ARTIFACTS, _LIBRARIES = "manifest.json", "cache_artifacts.bin", "kernels/"


class Manifest(pydantic.BaseModel):
    origin: dict[str, str]
    threads: int
    kernels: dict[str, tuple[str, str]]
    """For the digest of each kernel's source: its library, and its module in that."""


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    artifacts: bytes
    libraries: Mapping[str, bytes]


def library_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.so"


def packed(contents: Contents) -> bytes:
    manifest = {"format": FORMAT, "version": VERSION} | contents.manifest.model_dump(mode="json")
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        archive.writestr(_ARTIFACTS, contents.artifacts)
        for name, content in contents.libraries.items():
            archive.writestr(_LIBRARIES + name, content)
    return file.getvalue()


def read(path: FilePath) -> Contents:
    """Nothing in it runs yet. Each member's checksum is tested."""
    content = read_bytes(path, max_bytes=MAX_BYTES)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise FileError(f"It unpacks to more than the limit of {MAX_BYTES:,} bytes.")
            data = parse_json(archive.read(_MANIFEST), "Its manifest")
            if problem := header_problem(data, FORMAT, VERSION, "save_compiled writes one."):
                raise FileError(problem)
            manifest = Manifest.model_validate(data)
            libraries = {name: archive.read(_LIBRARIES + name) for name, _ in set(manifest.kernels.values())}
            return Contents(manifest, archive.read(_ARTIFACTS), libraries)
    # What zipfile raises depends on which byte is wrong.
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise FileError(f"It is damaged, or is not what save_compiled writes ({cause}).") from error
