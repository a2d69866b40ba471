"""The loader of every JSON file that this package saves. Each format is a subclass, whose fields are its keys."""

from typing import Any, ClassVar, Self

import pydantic

from compile_explorer.errors import FileError
from compile_explorer.files import MAX_BYTES, FilePath
from compile_explorer.formats.parsing import read_json
from compile_explorer.formats.validation import Count, Record, explain


class _Header(pydantic.BaseModel, defer_build=True):
    version: Count


class SavedFile(Record):
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]
    """The one that is written. Every earlier one is read too."""
    MAX_BYTES: ClassVar[int] = MAX_BYTES
    NOUN: ClassVar[str]
    HINT: ClassVar[str]
    """For someone who has given a file of another format."""

    format: str
    version: Count

    @classmethod
    def header(cls) -> dict[str, Any]:
        return {"format": cls.FORMAT, "version": cls.VERSION}

    @classmethod
    def load(cls, path: FilePath) -> Self:
        return cls.from_data(read_json(path, cls.MAX_BYTES), path)

    @classmethod
    def from_data(cls, data: Any, name: FilePath) -> Self:
        try:
            return cls.model_validate(data)
        except pydantic.ValidationError as error:
            remedy = " Correct it, or save it again." if error.errors()[0]["loc"] else ""
            raise FileError(f"Cannot load a {cls.NOUN} from {name}. {explain(error)}{remedy}") from None

    @classmethod
    def upgraded(cls, data: dict[str, Any], version: int) -> dict[str, Any]:
        """The data of a file of that version, with the keys of this one."""
        return data

    @pydantic.model_validator(mode="before")
    @classmethod
    def _readable_format(cls, data: Any) -> Any:
        """Runs before the keys are checked, since a later version may have others."""
        if format_of(data) != cls.FORMAT:
            raise ValueError(f'It is no {cls.NOUN}: "format": "{cls.FORMAT}" is missing. {cls.HINT}')
        if (version := _Header.model_validate(data).version) > cls.VERSION:
            raise ValueError(
                f"It has format version {version}; this release reads up to {cls.VERSION}. Upgrade compile-explorer."
            )
        return cls.upgraded(data, version)


def format_of(data: Any) -> str:
    return str(data.get("format", "")).strip().lower() if isinstance(data, dict) else ""
