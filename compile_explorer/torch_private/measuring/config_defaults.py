"""Which settings of torch's compilers differ from their defaults.

Most config modules compute a default from an environment variable, and then no longer know that they did. So
each one's code is run again, in a namespace of its own in which no variable is set.
"""

import builtins
import os
from functools import cache
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from torch.utils import _config_module

from compile_explorer.torch_private.measuring.trials import CONFIGS, unknown_torch


def non_default_compiler_configs() -> dict[str, Any]:
    """The values in this thread, by full name."""
    # Before torch 2.13 the settings of another thread's compile would show here.
    from torch._dynamo.convert_frame import compile_lock

    try:
        with compile_lock:
            values = {module: import_module(module)._get_dict() for module in CONFIGS}
        return {
            f"{module}.{name}": value
            for module in CONFIGS
            for name, value in values[module].items()
            if value != _defaults(module)[name]
        }
    except (AttributeError, TypeError, KeyError) as error:
        raise unknown_torch(f"the defaults of its compiler settings cannot be read: {error!r}") from error


@cache
def _defaults(name: str) -> dict[str, Any]:
    module: Any = import_module(name)
    namespace = {
        "__name__": name,
        "__file__": module.__file__,
        "__builtins__": vars(builtins) | {"__import__": _import_without_variables},
    }
    exec(module.__spec__.loader.get_code(name), namespace)
    declared = SimpleNamespace(**namespace)
    values = {key: attrgetter(key)(declared) for key in module._config}
    return {key: v.default if isinstance(v, _config_module._Config) else v for key, v in values.items()}


def _import_without_variables(name: str, *arguments: Any) -> Any:
    # Torch's own default for one check is stricter wherever CI is set.
    variables = {"CI": os.environ["CI"]} if "CI" in os.environ else {}
    if name == "os":
        return SimpleNamespace(**vars(os) | {"environ": variables, "getenv": variables.get})
    if name == _config_module.__name__:
        module = SimpleNamespace(**vars(_config_module))
        module.install_config_module = lambda _: None
        module.get_tristate_env = lambda _, default=None: default
        return module
    return builtins.__import__(name, *arguments)
