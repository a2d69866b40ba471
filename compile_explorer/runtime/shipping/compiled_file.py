"""The file: a zip archive of a manifest, torch's cache artifacts, libraries of C++ kernels, and ONNX models.

The archive's comment, which ends the file, is the SHA-256 of all that stands before it.
"""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from compile_explorer.errors import FileError
from compile_explorer.files import FilePath, read_bytes
from compile_explorer.formats.parsing import decode, parse
from compile_explorer.formats.saved_file import SavedFile

MAX_BYTES = 4 * 2**30
_MANIFEST, _ARTIFACTS, _LIBRARIES = "manifest.json", "cache_artifacts.bin", "kernels/"
_DIGEST_BYTES = 64


class Manifest(SavedFile):
    FORMAT = "compile_explorer.compiled"
    VERSION = 2
    NOUN = "manifest"
    HINT = "save_compiled writes one."

    origin: dict[str, str]
    threads: int
    cards: tuple[str, ...] = ()
    """Such as "cuda:0". Another card of the same kind takes only Triton's kernels and their tuning."""
    kernels: dict[str, tuple[str, str]]
    """For the digest of each kernel's source: its library, and its module in that."""
    onnx_models: tuple[str, ...] = ()
    """The digests of the graphs that they were exported from. They hold no weight."""


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    artifacts: bytes
    libraries: Mapping[str, bytes]
    onnx_models: Mapping[str, bytes] = field(default_factory=dict)


def library_name(content: bytes, suffix: str) -> str:
    return hashlib.sha256(content).hexdigest()[:32] + suffix


def packed(contents: Contents) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_MANIFEST, json.dumps(contents.manifest.model_dump(mode="json"), indent=1))
        archive.writestr(_ARTIFACTS, contents.artifacts)
        for name, content in contents.libraries.items():
            archive.writestr(_LIBRARIES + name, content)
        for digest, model in contents.onnx_models.items():
            archive.writestr(f"onnx/{digest}.onnx", model)
        archive.comment = bytes(_DIGEST_BYTES)
    return with_digest(file.getvalue())


def with_digest(content: bytes) -> bytes:
    """With its last bytes replaced by the digest of the others."""
    body = content[:-_DIGEST_BYTES]
    return body + hashlib.sha256(body).hexdigest().encode()


def read(path: FilePath) -> Contents:
    """Nothing in it runs yet."""
    content = read_bytes(path, max_bytes=MAX_BYTES)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise FileError(f"It unpacks to more than the limit of {MAX_BYTES:,} bytes.")
            text = decode(archive.read(_MANIFEST), "Its manifest")
            manifest = Manifest.from_data(parse(text, "Its manifest", "JSON"), "it")
            # The first version has only each member's checksum, which covers all that is read.
            if manifest.version != 1 and with_digest(content) != content:
                raise ValueError("its SHA-256 digest differs")
            libraries = {name: archive.read(_LIBRARIES + name) for name, _ in set(manifest.kernels.values())}
            models = {digest: archive.read(f"onnx/{digest}.onnx") for digest in manifest.onnx_models}
            return Contents(manifest, archive.read(_ARTIFACTS), libraries, models)
    # What zipfile raises depends on which byte is wrong.
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise FileError(f"It is damaged, or is not what save_compiled writes ({cause}).") from error
