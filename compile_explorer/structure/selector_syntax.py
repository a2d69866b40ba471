"""The grammar of selectors, apart from any model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from compile_explorer.errors import SelectorError, did_you_mean

Selector = str | Sequence[str]
"""Selector text, or a list of literal paths."""

KEYWORDS = ("@root", "@repeated", "@layers", "@rest")
ANY_LEVELS = "**"
MAX_TERM = 2000
"""Characters of one path, or between two commas."""
MAX_PATTERNS = 2000
"""Each may walk the whole model, which a plain path does not."""

_TERM = re.compile(r"(?P<path>(?:[^:\[\]]|\[[^\[\]]*\])*)(?::(?P<class_name>[^:.\[\]]+))?")
_PART = re.compile(r"(?P<name>[^\[\]]*)(?P<positions>(?:\[[^\[\]]*\])*)")
_NUMBER = r"\s*+([+-]?[0-9]{1,18})?\s*+"
_POSITION = re.compile(f"{_NUMBER}(?::{_NUMBER}(?::{_NUMBER})?)?")


@dataclass(frozen=True)
class Term:
    """One comma-separated part of a selector."""

    text: str
    excludes: bool = False
    keyword: str | None = None
    steps: tuple[str | slice, ...] = ()
    """Names, name patterns, positions and further keywords to follow from the root or the keyword's modules."""
    class_name: str | None = None
    is_plain_path: bool = False

    @property
    def has_inner_keyword(self) -> bool:
        """As in `unet.@repeated`."""
        return not self.is_plain_path and any(step in KEYWORDS for step in self.steps)


def parse(selector: Selector) -> list[Term]:
    if not isinstance(selector, str):
        if not isinstance(selector, Sequence) or not all(isinstance(path, str) for path in selector):
            raise SelectorError(f"A selector is a string or a list of module paths, not {selector!r:.80}.")
        _check_lengths(selector)
        return [_plain_path(path) for path in dict.fromkeys(selector)]
    texts = [text.strip() for text in selector.split(",")]
    if len(texts) > 1 and "" in texts:
        raise SelectorError(f"{selector!r:.200} has an empty term. Remove the spare comma, or write '@root'.")
    _check_lengths(texts)
    if (patterns := sum(not is_plain(text) for text in set(texts))) > MAX_PATTERNS:
        raise SelectorError(
            f"This selector has {patterns:,} patterns; the limit is {MAX_PATTERNS:,}. Use wider ones, or list paths."
        )
    return [_term(text) for text in dict.fromkeys(texts)]


def is_plain(path: str) -> bool:
    """Whether `path`, written as selector text, stands for itself."""
    if ".@" in path and any(name in KEYWORDS for name in path.split(".")):
        return False
    return path == path.strip() and not path.startswith(("!", "@")) and not set(path) & set("*?[]:,")


def _check_lengths(texts: Sequence[str]) -> None:
    if len(longest := max(texts, key=len, default="")) > MAX_TERM:
        raise SelectorError(
            f"The selector that starts {longest[:40]!r} has {len(longest):,} characters in one term; the limit is "
            f"{MAX_TERM:,}. Is it the right text?"
        )


def _plain_path(path: str, excludes: bool = False) -> Term:
    names = tuple(name for name in path.split(".") if name != "_orig_mod") if path else ()
    return Term(path, excludes, steps=names, is_plain_path=True)


def _term(text: str) -> Term:
    excludes = text.startswith("!")
    text = text.removeprefix("!").strip()
    if excludes and not text:
        raise SelectorError("'!' needs something to exclude, as in '@repeated, !model.layers.0'.")
    if is_plain(text):
        return _plain_path(text, excludes)
    term = _TERM.fullmatch(text)
    if term is None:
        raise _malformed(text, "its brackets do not pair up, or ':' is not followed by one class name")
    steps = [step for part in (term["path"] or ANY_LEVELS).split(".") for step in _steps(part, text)]
    keyword = None
    if text.startswith("@"):
        keyword = str(steps.pop(0))
        if keyword not in KEYWORDS:
            raise SelectorError(f"There is no selector {keyword!r}. {did_you_mean(keyword, KEYWORDS)}")
    class_name = term["class_name"] and term["class_name"].strip()
    return Term(text, excludes, keyword, tuple(step for step in steps if step != "_orig_mod"), class_name)


def _steps(text: str, term: str) -> list[str | slice]:
    part = _PART.fullmatch(text)
    if part is None or not text:
        raise _malformed(term, f"{text!r} is neither a name nor a position")
    name = part["name"]
    if ANY_LEVELS in name and name != ANY_LEVELS:
        raise _malformed(term, "'**' must stand alone between dots")
    positions = [_position(inside, term) for inside in re.findall(r"\[(.*?)\]", part["positions"], re.DOTALL)]
    return [name, *positions] if name else [*positions]


def _position(text: str, term: str) -> slice:
    position = _POSITION.fullmatch(text)
    if position is None or not text.strip():
        raise _malformed(term, f"[{text}] is no index or slice")
    start, stop, step = (None if number is None else int(number) for number in position.groups())
    if step == 0:
        raise _malformed(term, "a slice cannot have a step of 0")
    if ":" not in text and start is not None:
        return slice(start, start + 1 or None)
    return slice(start, stop, step)


def _malformed(term: str, problem: str) -> SelectorError:
    return SelectorError(
        f"Cannot read the selector {term!r:.200}: {problem:.200}. Examples: 'model.layers[:4]', '**.mlp', ':LlamaMLP'. "
        "For names that hold such signs, pass a list of paths."
    )
