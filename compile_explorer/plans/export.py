"""The Python that builds a plan."""

from compile_explorer.plans.literals import keywords, literal
from compile_explorer.plans.plan import Plan, Rule

_LINE_WIDTH = 88
_SHORTHANDS = {"@repeated": "regional", "@root": "full"}


def plan_source(plan: Plan) -> str:
    """An expression that equals `plan` after `import compile_explorer as ce`."""
    start, rules = "ce.Plan()", plan.rules
    if rules and rules[0].settings and (shorthand := _SHORTHANDS.get(str(rules[0].selector))):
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
