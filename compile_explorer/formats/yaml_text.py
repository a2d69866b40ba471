"""YAML into plain data: within limits, and without building any object that it names."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from compile_explorer.errors import FileError
from compile_explorer.files import MAX_NESTING, FilePath, too_deep

MAX_VALUES = 200_000
"""Counted as if every alias were written out."""
MAX_CHARACTERS = 8 * 2**20
"""Counted in the same way."""
MAX_DIGITS = 1000

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Tagged:
    """Stands for a value such as `!include base.yaml`, which matters only if the compile section uses it."""

    tag: str


class _Loader(_SafeLoader):
    def construct_tagged(self, tag: str, node: yaml.Node) -> Any:
        if tag.endswith("python/tuple"):
            return tuple(self.construct_sequence(node, deep=True))
        if ":python/object:" in tag:  # What yaml.dump writes for a dataclass.
            return {"_target_": tag.rpartition(":")[2], **self.construct_mapping(node, deep=True)}
        return Tagged(tag)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        # Python cannot print a longer one, and YAML's 1:2:3 takes quadratic time.
        if len(node.value) > MAX_DIGITS:
            problem = f"a number is longer than the limit of {MAX_DIGITS:,} characters"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return _SafeLoader.yaml_constructors[node.tag](self, node)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # An anchor is flattened again for each merge, and then holds overridden keys by right.
        if not vars(node).setdefault("is_checked", False):
            vars(node)["is_checked"] = True
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in seen:
                        problem = f"the key {key.value!r:.80} appears twice"
                        raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                    seen.add(key.value)
        super().flatten_mapping(node)


_Loader.add_multi_constructor("", _Loader.construct_tagged)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
# PyYAML reads 1e-3 as text; OmegaConf and JSON read it as a number.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
)


def parse_yaml(text: str, name: FilePath) -> Any:
    try:
        _check_limits(text, name)
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and so may meet its own limit first.
            raise too_deep(name) from None
        mark = error.problem_mark or error.context_mark
        # Through `repr`, the line shows a tab or a no-break space.
        line = "".join(text.splitlines()[mark.line : mark.line + 1]) if mark else ""
        where = f" (line {mark.line + 1}:{mark.column + 1}, {line!r:.60})" if mark else ""
        # YAML takes it for a letter, and so fails only on a later line.
        spaces = " Replace its no-break spaces with plain ones." if "\xa0" in text else ""
        raise FileError(
            f"{name} is not valid YAML{where}: {', '.join(filter(None, (error.context, error.problem))):.300}. "
            f"Indent with spaces, and quote a value that starts with * or @.{spaces}"
        ) from None
    except (yaml.reader.ReaderError, UnicodeEncodeError) as error:
        raise FileError(f"{name} is not UTF-8 text: {error.reason}. Save it as UTF-8.") from None
    except (ValueError, LookupError, AttributeError, TypeError, ArithmeticError) as error:
        # How PyYAML refuses 2025-13-45, `!!bool maybe`, `!!int ""` or a list as a key.
        raise FileError(f"{name} holds a value that YAML cannot read: {error!s:.200}. Quote it.") from None
    if len(documents) > 1:
        raise FileError(
            f"{name} holds {len(documents)} YAML documents. Keep the one with the compile section."
        )
    return documents[0] if documents else None


def _check_limits(text: str, name: FilePath) -> None:
    """Reads the stream of events, so nothing is built before it is known to be small."""
    values = characters = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}  # The values, characters and levels of each.
    opened: list[tuple[str | None, int, int]] = []  # Each open collection's anchor, and the counts before it.
    levels_below = [0]
    for event in yaml.parse(text, _Loader):
        levels = 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            levels_below.append(0)
            anchors[event.anchor] = (MAX_VALUES, 0, 0)  # An alias inside its own anchor never ends.
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            levels = levels_below.pop() + 1
            anchors[anchor] = (values - values_before, characters - characters_before, levels)
        elif isinstance(event, yaml.AliasEvent):
            size, length, levels = anchors.get(event.anchor, (1, 0, 0))
            values, characters = values + size, characters + length
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (1, len(event.value), 0)
            values, characters = values + 1, characters + len(event.value)
        else:
            values += 1
        levels_below[-1] = max(levels_below[-1], levels)
        if len(opened) + levels > MAX_NESTING:
            raise too_deep(name)
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values" if values > MAX_VALUES else f"{MAX_CHARACTERS:,} characters"
            raise FileError(
                f"{name} is past the limit of {limit}, with its aliases written out. Keep the compile section only."
            )
