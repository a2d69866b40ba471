"""`Plan.from_model`: what is compiled in a model now, as a plan."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import nn

from compile_explorer.errors import ModelError, PlanError
from compile_explorer.plans.plan import Plan, Rule
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime.apply import applied_to, regions_in_force
from compile_explorer.structure.pipelines import Model, as_module
from compile_explorer.structure.repeats import repeated_nodes
from compile_explorer.structure.tree import ModuleTree, Node
from compile_explorer.torch_private import compile_calls


def present_plan(model: Model) -> Plan:
    tree = ModuleTree(model)
    applied = applied_to(model)
    plan = applied.plan if applied else Plan()
    # Plans that were applied to a part of the model, or to something around it.
    compiled = {
        node: settings
        for module, settings in regions_in_force(apart_from=applied)
        if (node := tree.node_of(module))
    }
    planned = [region.node for region in resolve(tree, plan).values()] if applied else []
    taken = {below for node in (*planned, *compiled) for below in node.walk()}
    compiled |= {node: settings for node, settings in _users_own(as_module(model), tree) if node not in taken}
    return replace(plan, rules=(*plan.rules, *_rules(tree, compiled)))


def _users_own(model: nn.Module, tree: ModuleTree) -> Iterator[tuple[Node, Settings]]:
    """Of two compiles of one module, the outer comes last."""
    for module in reversed(list(model.modules())):
        for function in compile_calls.compiled_functions(module):
            node = tree.node_of(module)
            assert node is not None
            try:
                yield node.inner, Settings.of(**compile_calls.keywords_of(function))
            except (LookupError, AttributeError, PlanError) as error:
                raise ModelError(
                    f"Cannot read how {node.path or 'the model'!r} was compiled on torch {torch.__version__} "
                    f"({error!r}). Write the plan yourself, with ce.Plan().compile(selector, **settings)."
                ) from error


def _rules(tree: ModuleTree, compiled: Mapping[Node, Settings]) -> Iterator[Rule]:
    """A compile inside another has no effect: the outer one traces through it."""
    inside = {below for node in compiled for below in node.walk() if below is not node}
    alike: dict[Settings, list[Node]] = defaultdict(list)
    for node in tree.nodes.values():
        if node in compiled and node not in inside:
            alike[compiled[node]].append(node)
    for settings, nodes in alike.items():
        if nodes == [tree.root.inner]:
            yield Rule("@root", settings)
        elif set(nodes) == {node.inner for node in repeated_nodes(tree)}:
            yield Rule("@repeated", settings)
        else:
            yield Rule(tuple(node.path for node in nodes), settings)
