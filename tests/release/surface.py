"""What a user's code can depend on, as data, and whether one release keeps what another offered.

To record a release: PYTHONPATH=<its checkout> python -P tests/release/surface.py > surface.json
"""

import inspect
import json
from dataclasses import fields, is_dataclass

import torch
import typer

import compile_explorer as ce
from compile_explorer import errors
from compile_explorer.cli.answers import Exit
from compile_explorer.cli.main import app
from compile_explorer.cli.options import StepKind
from tests.release.programs import CHECKED, checked_workload

PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
PROTOCOLS |= {"_ipython_display_", "_repr_html_"}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
REQUIRED = "<required>"


def surface():
    public = {f"ce.{name}": getattr(ce, name) for name in ce.__all__ if name != "recipes"}
    public |= {f"ce.recipes.{name}": getattr(ce.recipes, name) for name in ("load", "loads")}
    found = {}
    for name, value in public.items():
        found[name] = parameters(value) if inspect.isfunction(value) else None
    for name in ("Plan", "Workload", "Comparison", "Result"):
        found[f"ce.{name}()"] = parameters(getattr(ce, name))
    for name, value in returned_objects().items():
        found |= members(name, value)
    for name, kind in vars(errors).items():
        if inspect.isclass(kind) and issubclass(kind, BaseException):
            found |= {f"ce.errors.{name} is a {base.__name__}": None for base in kind.__mro__}
    found |= {f"ce.recipes.SYSTEMS has {system}": None for system in ce.recipes.SYSTEMS}
    found |= {f"exit code {code.name} is {code.value}": None for code in Exit}
    return found | commands()


def returned_objects():
    """Really made, since their classes have no public home."""
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), torch.ones(2)
    plan, workload = ce.Plan.regional(backend="eager"), ce.Workload(model, x)
    quietly = {"in_process": True, "progress": False}
    comparison = ce.compare(workload, {"plan": plan}, sampling_s=0, warm_compile=False, **quietly)
    result, profile = comparison["plan"], ce.profile(workload, plan, repeats=1, **quietly)
    with ce.explore(workload, in_process=True) as explorer, ce.apply(model, plan) as applied:
        pass
    with ce.monitor(model) as monitor:
        model(x)
    check = ce.check(checked_workload(), CHECKED, **quietly)
    return {
        "check": check,
        "break": check.regions["1"].breaks[0],
        "recompile": check.regions["1"].recompiles[0],
        "blame": ce.blame(workload, plan, **quietly),
        "monitor": monitor,
        "step": monitor.steps[0],
        "batch": result.batches[0],
        "plan": plan,
        "rule": plan.rules[0],
        "workload": workload,
        "explorer": explorer,
        "applied": applied,
        "status": result.regions["0"],
        "function": ce.compile_function(abs, backend="eager"),
        "repeats": ce.find_repeats(model)[0],
        "backend": ce.backends()["eager"],
        "result": result,
        "sample": result.samples[0],
        "environment": result.environment,
        "comparison": comparison,
        "profile": profile,
        "cost": profile.eager["0"],
        "tuning": ce.tune(workload, 1, candidates=[{"backend": "eager"}], **quietly),
        "settings": dict(plan.rules[0].settings),
    }


def members(owner, value):
    if isinstance(value, dict):
        return {f"{owner}.{name}": None for name in value}
    names = {*dir(value), *(field.name for field in (fields(value) if is_dataclass(value) else ()))}
    found = {}
    for name in sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS):
        static = inspect.getattr_static(type(value), name, None)
        is_method = inspect.isfunction(static) or isinstance(static, classmethod | staticmethod)
        has_own_signature = is_method and name not in PROTOCOLS
        found[f"{owner}.{name}"] = parameters(getattr(value, name)) if has_own_signature else None
        if isinstance(static, property) and static.fset:
            found[f"{owner}.{name} can be assigned"] = None
    return found


def parameters(function):
    """Each one's name, kind and default."""
    return [
        [p.name, p.kind.name, REQUIRED if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def commands():
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        flags = found[f"compile-explorer {name}"] = []
        for option in command.params:
            kind = POSITIONAL[0] if option.param_type_name == "argument" else "KEYWORD_ONLY"
            default = REQUIRED if option.required else repr(option.default)
            flags += [[flag, kind, default] for flag in (*option.opts, *option.secondary_opts)]
            traits = {"is a switch": getattr(option, "is_flag", False), "can be repeated": option.multiple}
            found |= {f"compile-explorer {name} {option.opts[0]} {t}": None for t in traits if traits[t]}
    return found | {f"--kind takes {kind.value}": None for kind in StepKind}


def broken_promises(released, present):
    """What code written for `released` could trip over. New names and new optional parameters are fine."""
    broken = [f"{name} is gone" for name in released if name not in present]
    for name, old in released.items():
        if old is not None and name in present:
            broken += [f"{name}: {problem}" for problem in _changed_parameters(old, present[name] or [])]
    return broken


def _changed_parameters(old, new):
    places = {name: place for place, (name, _, _) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [new_kind for _, new_kind, _ in new]:
                yield f"*{name} is gone"
        elif name not in places:
            yield f"{name} is gone"
        else:
            _, new_kind, new_default = new[places[name]]
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (
                kind in POSITIONAL and places[name] != place
            ):
                yield f"{name} has moved"
            if default not in (REQUIRED, new_default):
                yield f"the default of {name} was {default}, and is {new_default}"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default == REQUIRED and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


if __name__ == "__main__":
    print("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in surface().items()) + "\n}")
