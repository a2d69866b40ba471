"""How one region is compiled."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import pydantic

from compile_explorer.errors import PlanError, did_you_mean
from compile_explorer.plans.dimensions import Dimensions, read_dimensions
from compile_explorer.plans.dynamo_settings import DynamoSettings, read_dynamo_settings
from compile_explorer.plans.literals import literal
from compile_explorer.torch_private.dynamo.region_settings import SET_BY_DYNAMIC, VALUES

# Read in any letter case. Other names are kept as given, since Dynamo's registry tells cases apart.
_STOCK_NAMES = {
    *("auto", "thunder", "onnxruntime", "inductor", "eager", "aot_eager", "cudagraphs"),
    *("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    *("fallback", "raise"),
}


class Settings(pydantic.BaseModel):
    """The keywords of `Plan.compile`. Whether a backend exists is checked when the plan is applied."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", strict=True)

    backend: str | Callable[..., Any] = "auto"
    """`"auto"`, `"thunder"`, `"onnxruntime"`, a name registered with Dynamo, or a callable."""
    mode: str | None = None
    """As in `torch.compile`."""
    options: dict[str, Any] | None = None
    """As in `torch.compile`."""
    freeze_weights: bool = False
    """For inference with Inductor: run on a packed copy of the weights, which follows every write to them."""
    fullgraph: bool = False
    """Treat a graph break as a failure."""
    dynamic: bool | Dimensions | None = None
    """None makes a size dynamic once it has changed. So does a mapping, whose dimensions are from the start."""
    dynamo: DynamoSettings | None = None
    """Settings of `torch._dynamo.config`, which hold while this region is traced and nowhere else."""
    nvtx: bool = False
    """Put an NVTX range around the region."""
    recompile_limit: pydantic.PositiveInt = 8
    """How many calls of one region may compile before it falls back."""
    on_error: Literal["fallback", "raise"] = "fallback"

    @classmethod
    def of(cls, /, **keywords: Any) -> Self:
        """Settings from a user's keywords, or a `PlanError`."""
        for name, value in keywords.items():
            if name in VALUES:
                raise PlanError(
                    f"{name} is a setting of Dynamo's. Write dynamo={literal({name: value}):.120}."
                )
            if name not in cls.model_fields:
                raise PlanError(f"There is no setting {name!r}. {did_you_mean(name, cls.model_fields)}")
        try:
            return cls(**keywords)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            given = f" {problem['loc'][0]}={problem['input']!r:.80}" if problem["loc"] else "s"
            raise PlanError(
                f"Invalid setting{given}: {problem['msg'].removeprefix('Value error, ')}."
            ) from None

    @property
    def backend_name(self) -> str:
        backend = self.backend
        return backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)

    @property
    def dimensions(self) -> Dimensions:
        return self.dynamic if isinstance(self.dynamic, dict) else {}

    @property
    def torch_dynamic(self) -> bool | None:
        """What `torch.compile` would be given."""
        return None if isinstance(self.dynamic, dict) else self.dynamic

    def changed(self) -> dict[str, Any]:
        """The keywords that rebuild these settings: those that differ from the defaults."""
        fields = type(self).model_fields
        return {name: value for name, value in self if value != fields[name].default}

    def __hash__(self) -> int:
        # Options and callable backends need not be hashable; equality still tells them apart.
        return hash((self.mode, self.fullgraph, self.torch_dynamic, self.nvtx, self.recompile_limit))

    @pydantic.model_validator(mode="before")
    @classmethod
    def _freezing_as_a_setting(cls, given: Any) -> Any:
        """As an option it does nothing, since Dynamo has made the weights inputs by then."""
        options = given.get("options") if isinstance(given, dict) else None
        if not (isinstance(options, Mapping) and options.get("freezing") is True):
            return given
        others = {name: value for name, value in options.items() if name != "freezing"}
        return {"freeze_weights": True} | given | {"options": others}

    @pydantic.field_validator("backend", "mode", "on_error", mode="before")
    @classmethod
    def _stock_spelling(cls, name: object) -> object:
        folded = name.strip().lower() if isinstance(name, str) else None
        return folded if folded in _STOCK_NAMES else name

    @pydantic.field_validator("dynamic", mode="before")
    @classmethod
    def _switch_or_dimensions(cls, dynamic: object) -> object:
        if isinstance(dynamic, Mapping):
            return read_dimensions(dynamic)
        if not isinstance(dynamic, bool | None):
            raise ValueError('it takes a valid boolean, None, or dimensions by argument, as in {"x": [0, 1]}')
        return dynamic

    @pydantic.field_validator("options", mode="before")
    @classmethod
    def _own_copy(cls, options: object) -> object:
        if not isinstance(options, Mapping):
            return options
        return {k: copy.deepcopy(v) if isinstance(v, list | dict) else v for k, v in options.items()} or None

    @pydantic.field_validator("dynamo", mode="before")
    @classmethod
    def _settings_for_one_region(cls, dynamo: object) -> object:
        return read_dynamo_settings(dynamo)

    @pydantic.model_validator(mode="after")
    def _dynamic_or_its_settings(self) -> Self:
        for name in SET_BY_DYNAMIC if self.torch_dynamic is not None else ():
            if name in (self.dynamo or {}):
                raise ValueError(f"dynamic={self.dynamic} already decides what {name} does, so give only one")
        return self

    @pydantic.model_validator(mode="after")
    def _mode_or_options(self) -> Self:
        if self.options and self.mode not in (None, "default"):
            raise ValueError(f"mode={self.mode!r} is itself a set of options, so give either mode or options")
        return self
