"""A plan: an ordered list of rules that say which modules compile, and how."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from compile_explorer.errors import PlanError
from compile_explorer.files import FilePath
from compile_explorer.plans.literals import keywords, literal
from compile_explorer.plans.presets import PRESETS
from compile_explorer.plans.settings import Settings
from compile_explorer.structure.pipelines import Model
from compile_explorer.structure.selector_syntax import Selector, parse

_LINE_WIDTH = 88
_SHORTHANDS = {PRESETS[name].selector: name for name in ("regional", "full")}


@dataclass(frozen=True)
class Rule:
    selector: str | tuple[str, ...]
    settings: Settings | None
    """None means eager."""


@dataclass(frozen=True, repr=False)
class Plan:
    """Immutable; empty means eager. For each module, the last rule that reaches it wins."""

    rules: tuple[Rule, ...] = ()
    function_settings: Settings | None = None
    """For plain functions such as the loss; see `compile_functions`."""
    is_linked: bool = False
    """Whether the regions run inside one graph of the whole model; see `linked`."""

    def __post_init__(self) -> None:
        if not isinstance(self.rules, tuple) or not all(isinstance(rule, Rule) for rule in self.rules):
            raise PlanError(
                f"ce.Plan() takes no arguments: {self.rules!r:.80}. Write ce.Plan().compile(selector)."
            )
        first = self.rules[0] if self.rules else None
        if self.is_linked and not (first and first.settings and first.selector == PRESETS["linked"].selector):
            raise PlanError("A linked plan's first rule compiles '@repeated'. Write ce.Plan.linked().")

    @classmethod
    def regional(cls, **settings: Any) -> "Plan":
        """Compile each repeated block."""
        return cls().compile(PRESETS["regional"].selector, **settings)

    @classmethod
    def linked(cls, **settings: Any) -> "Plan":
        """Trace the model into one graph, whose repeated blocks are calls to code that is compiled once."""
        return replace(cls.regional(**settings), is_linked=True)

    @classmethod
    def full(cls, **settings: Any) -> "Plan":
        """Compile the whole model as one region."""
        return cls().compile(PRESETS["full"].selector, **settings)

    def compile(self, selector: Selector, **settings: Any) -> "Plan":
        """This plan, with the selected modules compiled."""
        return self._with_rule(selector, Settings.of(**settings))

    def eager(self, selector: Selector) -> "Plan":
        """This plan, with the selected modules left eager."""
        return self._with_rule(selector, None)

    def compile_functions(self, **settings: Any) -> "Plan":
        """This plan, with settings for `ce.compile_function(fn, plan)` and for a trial's loss."""
        return replace(self, function_settings=Settings.of(**settings))

    # The modules below are built on Plan, so these conveniences import them when called.

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the plan as JSON, atomically. A plan that holds a callable is refused.

        Like every save, it replaces only an earlier file of its own kind, unless `overwrite` is true.
        """
        from compile_explorer.plans.file_format import save_plan

        save_plan(self, path, overwrite)

    @staticmethod
    def load(path: FilePath, model: Model | None = None) -> "Plan":
        """Read a saved plan. With `model`, check at once that it fits."""
        from compile_explorer.plans.file_format import load_plan

        return load_plan(path, model)

    @staticmethod
    def from_model(model: Model) -> "Plan":
        """The plan that is on `model`, with rules for what you have compiled in it yourself."""
        from compile_explorer.runtime.present_plan import present_plan

        return present_plan(model)

    def to_code(self, model: Model) -> str:
        """A snippet that compiles the same regions of `model` without this package."""
        from compile_explorer.plans.snippet import plain_pytorch

        return plain_pytorch(model, self)

    def __repr__(self) -> str:
        return _source(self)

    def _with_rule(self, selector: Selector, settings: Settings | None) -> "Plan":
        parse(selector)
        rule = Rule(selector if isinstance(selector, str) else tuple(selector), settings)
        return replace(self, rules=(*self.rules, rule))


def is_linkable(plan: Plan) -> bool:
    """Whether its rules are those of `Plan.linked`. One graph cannot leave a part eager, or give it other settings."""
    return [rule.settings and rule.selector for rule in plan.rules] == [PRESETS["linked"].selector]


def with_rules(plan: Plan, rules: tuple[Rule, ...]) -> Plan:
    """For editors: `plan` with other rules, linked for as long as these can be."""
    return replace(plan, rules=rules, is_linked=plan.is_linked and is_linkable(Plan(rules)))


def settings_of(plan: Plan) -> list[Settings]:
    """Those of its rules and for functions, each once."""
    held = (*(rule.settings for rule in plan.rules), plan.function_settings)
    return list(dict.fromkeys(filter(None, held)))


def with_each_settings(plan: Plan, change: Callable[[Settings], Settings]) -> Plan:
    """`plan`, with the settings of every rule that compiles, and those for functions, passed through `change`."""
    rules = tuple(replace(rule, settings=rule.settings and change(rule.settings)) for rule in plan.rules)
    return replace(
        plan, rules=rules, function_settings=plan.function_settings and change(plan.function_settings)
    )


def with_dynamo_switches(
    plan: Plan, settings: Settings, names: Iterable[str], for_functions: bool = False
) -> Plan:
    """`plan`, with these settings of Dynamo's switched on in each rule that has `settings`."""
    dynamo = (settings.dynamo or {}) | dict.fromkeys(names, True)
    changed = Settings.of(**settings.changed() | {"dynamo": dynamo})
    if for_functions:
        return replace(plan, function_settings=changed)
    rules = (replace(rule, settings=changed) if rule.settings == settings else rule for rule in plan.rules)
    return replace(plan, rules=tuple(rules))


def named_plan(name: str, settings: Settings) -> Plan:
    """A preset that compiles something, as one rule."""
    return Plan((Rule(PRESETS[name].selector, settings),), is_linked=PRESETS[name].is_linked)


def _source(plan: Plan) -> str:
    """An expression that equals `plan` after `import compile_explorer as ce`."""
    start, rules = "ce.Plan()", plan.rules
    if rules and rules[0].settings and (shorthand := _SHORTHANDS.get(str(rules[0].selector))):
        shorthand = "linked" if plan.is_linked else shorthand
        start = f"ce.Plan.{shorthand}({', '.join(keywords(rules[0].settings.changed()))})"
        rules = rules[1:]
    calls = [start, *map(_rule_call, rules)]
    if plan.function_settings:
        calls.append(f".compile_functions({', '.join(keywords(plan.function_settings.changed()))})")
    if len(calls) == 1 or sum(map(len, calls)) <= _LINE_WIDTH:
        return "".join(calls)
    return "(\n" + "".join(f"    {call}\n" for call in calls) + ")"


def _rule_call(rule: Rule) -> str:
    selector = literal(rule.selector if isinstance(rule.selector, str) else list(rule.selector))
    if rule.settings is None:
        return f".eager({selector})"
    return f".compile({', '.join([selector, *keywords(rule.settings.changed())])})"
