"""`dynamo={"capture_scalar_outputs": True}`: reading it."""

from collections.abc import Mapping

from compile_explorer.errors import did_you_mean
from compile_explorer.plans.literals import literal
from compile_explorer.torch_private.dynamo.region_settings import VALUES, why_refused

DynamoSettings = dict[str, bool | str]
"""By their names in `torch._dynamo.config`."""


def read_dynamo_settings(given: object) -> DynamoSettings | None:
    """Sorted, so that equal settings print alike. Raises `ValueError`."""
    if given is None:
        return None
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ValueError('it takes values by name, as in {"capture_scalar_outputs": True}')
    for name, value in given.items():
        if name not in VALUES and (cause := why_refused(name)):
            raise ValueError(f"a plan cannot set {name}, because {cause}")
        if name not in VALUES:
            nearest = did_you_mean(name.rpartition(".")[2].lower(), VALUES).removesuffix(".")
            raise ValueError(f"Dynamo has no setting {name!r:.80}. {nearest}")
        if not any(type(value) is type(choice) and value == choice for choice in VALUES[name]):
            raise ValueError(f"{name} takes {' or '.join(map(literal, VALUES[name]))}, not {value!r:.40}")
    return dict(sorted(given.items())) or None
