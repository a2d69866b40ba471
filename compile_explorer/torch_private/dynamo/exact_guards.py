"""Closing two gaps in Dynamo's guards, through which a layer would get the graph of one that only looks alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

from torch._dynamo.exc import ObservedException
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import TensorVariable


@contextmanager
def installed() -> Iterator[None]:
    usual_match, usual_getattr = GuardBuilder.EQUALS_MATCH, TensorVariable.dynamic_getattr

    @wraps(usual_match)
    def equals_match(builder: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
        """Dynamo compares with `==`, for which 0.0 is -0.0, and (1, 2) is (True, 2.0)."""
        usual_match(builder, guard, *args, **kwargs)
        if _has_equals_that_differ(expected := builder.get(guard)):
            text = repr(expected)
            builder.get_guard_manager(guard).add_lambda_guard(
                lambda value: value is expected or repr(value) == text,
                [f"repr({guard.name}) == {text!r}"],
                None,
            )

    def dynamic_getattr(tensor: Any, translator: Any, name: str) -> Any:
        """Dynamo has no guard on an attribute that a tensor lacks, if the code catches the error."""
        try:
            return usual_getattr(tensor, translator, name)
        except (ObservedException, NotImplementedError):
            if tensor.source and tensor.source.subguards_allowed() and not hasattr(tensor.class_type, name):
                install_guard(tensor.source.make_guard(partial(GuardBuilder.HASATTR, attr=name)))
            raise

    with (
        patch.object(GuardBuilder, "EQUALS_MATCH", equals_match),
        patch.object(TensorVariable, "dynamic_getattr", dynamic_getattr),
    ):
        yield


def _has_equals_that_differ(value: Any, is_item: bool = False) -> bool:
    """Dynamo checks the type of a value, but not those of its items."""
    if type(value) in (tuple, list):
        return any(_has_equals_that_differ(item, is_item=True) for item in value)
    if isinstance(value, float):
        return is_item or value == 0
    return isinstance(value, complex) or (is_item and isinstance(value, int))
