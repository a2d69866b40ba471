"""Closing gaps in Dynamo's guards, through which a layer would get the graph of one that only looks alike.

This can go when the oldest supported torch compares floats by their bits
(https://github.com/pytorch/pytorch/pull/192604), and the items of a tuple by type.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

from torch._dynamo.guards import GuardBuilder

from compile_explorer.torch_private.dynamo import absences


@contextmanager
def installed() -> Iterator[None]:
    usual_match = GuardBuilder.EQUALS_MATCH

    @wraps(usual_match)
    def equals_match(builder: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
        """Dynamo compares with `==`, for which 0.0 is -0.0, and (1, 2) is (True, 2.0)."""
        usual_match(builder, guard, *args, **kwargs)
        if _has_equals_that_differ(expected := builder.get(guard)):
            text = _spelling(expected)
            builder.get_guard_manager(guard).add_lambda_guard(
                lambda value: value is expected or _spelling(value) == text,
                [f"repr({guard.name}) == {text!r}"],
                None,
            )

    with patch.object(GuardBuilder, "EQUALS_MATCH", equals_match), absences.guarded():
        yield


def _spelling(value: Any) -> str:
    is_negative_nan = isinstance(value, float) and math.isnan(value) and math.copysign(1, value) < 0
    return "-nan" if is_negative_nan else repr(value)


def _has_equals_that_differ(value: Any, is_item: bool = False) -> bool:
    """Dynamo checks the type of a value, but not those of its items."""
    if type(value) in (tuple, list):
        return any(_has_equals_that_differ(item, is_item=True) for item in value)
    if isinstance(value, float):
        return is_item or value == 0 or math.isnan(value)
    return isinstance(value, complex) or (is_item and isinstance(value, int))
