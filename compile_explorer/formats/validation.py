"""The base of the pydantic models that check data from files, and their errors as a sentence."""

import reprlib
from contextlib import suppress
from typing import Annotated, Any

import pydantic
from pydantic_core import ErrorDetails, PydanticKnownError

from compile_explorer.errors import did_you_mean

_BOOLEAN = pydantic.TypeAdapter(bool)


def unquoted_boolean(value: Any) -> Any:
    """For a value of no declared type: `"true"` and `"No"` become booleans, while `"1"` and `"n"` may be text."""
    if isinstance(value, str) and len(word := value.strip()) > 1:
        with suppress(pydantic.ValidationError):
            return _BOOLEAN.validate_python(word)
    return value


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticKnownError("int_type")
    return value


Unquoted = Annotated[Any, pydantic.BeforeValidator(unquoted_boolean)]
Integer = Annotated[int, pydantic.BeforeValidator(_no_boolean)]
Count = Annotated[Integer, pydantic.Field(gt=0)]


class Record(pydantic.BaseModel):
    """Keys and values as people write them. Pydantic's lax mode reads `"true"`, `"No"`, `1` and `"256"`."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"There is no key {key!r:.80}. {did_you_mean(key, cls.model_fields)}")
        return data


def explain(error: pydantic.ValidationError) -> str:
    """The first problem, with its place and its cause."""
    problem = error.errors()[0]
    place = place_of(problem)
    match problem["type"]:
        case "value_error":  # A validator of ours has written the sentence.
            return f"At {place}: {problem['ctx']['error']}" if place else str(problem["ctx"]["error"])
        case "missing":
            return f"It lacks {place!r}."
        case "model_type" | "dataclass_type":  # Pydantic would name our class.
            return f"Invalid {place}={brief(problem['input'])}: it must hold keys and values."
    return f"Invalid {place}={brief(problem['input'])}: {problem['msg']}."


def place_of(problem: ErrorDetails) -> str:
    """Such as `rules[0].compile.nvtx`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.200}" for step in problem["loc"])
    return "".join(steps).removeprefix(".")


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < 256 else f"a number of {x.bit_length():,} bits"


def brief(value: Any) -> str:
    """For a message. `repr` would first write out all of a value, however often its parts repeat."""
    short = _Brief()
    short.maxlevel, short.maxstring, short.maxother = 2, 80, 80
    return short.repr(value)[:120]
