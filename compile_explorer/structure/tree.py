"""A snapshot of a model's modules, behind selectors, plans and the widget."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor, nn

from compile_explorer.errors import ModelError
from compile_explorer.structure.pipelines import Model, Pipeline, as_module
from compile_explorer.structure.wrappers import declared_class, wrapped_model
from compile_explorer.torch_private import modules as private

MOST_LEVELS = 500
"""Torch's own methods recurse, and Python's stack is soon full beyond this."""

_Level = tuple[nn.Module, str, Iterator[tuple[str, nn.Module]], dict[str, int]]
"""A module that is being read: its path, its unread children, and the others' ids by name."""


@dataclass(frozen=True, eq=False)
class Node:
    """One module. A module held under several paths is one node with several parents."""

    path: str
    """Its first path in `named_modules()` order, without `_orig_mod`."""
    module: nn.Module = field(repr=False)
    class_name: str
    parameters: int
    """Parameter elements in it and below it, a tied weight counted once."""
    variant: str
    """Equal for modules of the same structure and parameter shapes."""
    children: Mapping[str, "Node"] = field(repr=False)
    """By name. A child whose `path` is not `join(path, name)` is an alias."""
    compiled_by_user: bool
    """Whether it was found inside a `torch.compile` wrapper or after `Module.compile()`."""
    holds_compiled: bool
    """Whether that is true of any module below it."""
    wraps: "Node | None" = field(repr=False)
    """The model inside, if this is a PEFT, DDP, checkpoint or trainer wrapper."""

    @property
    def inner(self) -> "Node":
        """This node with every wrapper taken off."""
        return self.wraps.inner if self.wraps else self

    @property
    def has_forward(self) -> bool:
        """False for a container, which its parent indexes but never calls."""
        # A scripted module's `forward` cannot be read from its class.
        if getattr(type(self.module), "forward", None) is not nn.Module.forward:
            return True
        # Offloading hooks put a `forward` on every module, containers included.
        return "forward" in vars(self.module) and not isinstance(self.module, nn.ModuleList | nn.ModuleDict)

    def walk(self) -> Iterator["Node"]:
        """This node and each node below it, once, parents first."""
        seen: set[Node] = set()
        stack = [self]
        while stack:
            node = stack.pop()
            if node not in seen:
                seen.add(node)
                yield node
                stack.extend(reversed(list(node.children.values())))


class ModuleTree:
    """The modules of a model at one moment. Building it reads no weight and runs nothing."""

    def __init__(self, model: Model) -> None:
        self._by_id: dict[int, Node] = {}
        self._sizes: dict[Node, dict[int, int]] = {}
        self._variants: dict[tuple[object, ...], str] = {}
        self.root = self._read(as_module(model))
        self._sizes.clear()
        self.nodes: Mapping[str, Node] = {node.path: node for node in self.root.walk()}
        """Every node by path, in `named_modules()` order."""

    @property
    def is_pipeline(self) -> bool:
        return isinstance(self.root.module, Pipeline)

    @cached_property
    def components(self) -> list[Node]:
        """The models that a pipeline holds, or else the model alone; each without its wrappers."""

        def held(node: Node) -> list[Node]:
            if not isinstance(node.module, Pipeline):
                return [node.inner]
            return [model for child in node.children.values() for model in held(child)]

        return list(dict.fromkeys(held(self.root)))

    def parents_first(self) -> list[Node]:
        """Every node, after all of its parents. `nodes` puts a shared module after its first one only."""
        return list(reversed(self._by_id.values()))

    def place_of(self, node: Node) -> int:
        """In `parents_first()`."""
        return self._places[node]

    @cached_property
    def _places(self) -> dict[Node, int]:
        return {node: place for place, node in enumerate(self.parents_first())}

    def node_of(self, module: nn.Module) -> Node | None:
        return self._by_id.get(id(private.without_compile_wrapper(module)))

    @cached_property
    def tied_weights(self) -> Mapping[str, tuple[str, ...]]:
        """For each module that shares a parameter with others, the paths of those others."""
        owners: dict[int, list[str]] = defaultdict(list)
        for path, node in self.nodes.items():
            for _, tensor in private.own_tensors(node.module):
                if isinstance(tensor, nn.Parameter):
                    owners[id(tensor)].append(path)
        tied: dict[str, dict[str, None]] = defaultdict(dict)
        for paths in owners.values():
            for path in paths if len(paths) > 1 else ():
                tied[path].update((other, None) for other in paths if other != path)
        return {path: tuple(others) for path, others in tied.items() if others}

    def _read(self, model: nn.Module) -> Node:
        """Depth first, with a stack of its own: Python's would overflow sooner than torch's does."""
        root = private.without_compile_wrapper(model)
        stack: list[_Level] = [(model, "", iter(private.children(root)), {})]
        ancestors = {id(root)}
        while stack:
            held, path, unread, children = stack[-1]
            for name, child in unread:
                module = private.without_compile_wrapper(child)
                if id(module) in ancestors:
                    continue
                children[name] = id(module)
                if id(module) not in self._by_id:
                    if len(stack) > MOST_LEVELS:
                        raise ModelError(
                            f"The model's modules are nested more than {MOST_LEVELS} levels deep, "
                            f"below {path:.60}…. Flatten it, or pass a part of it."
                        )
                    ancestors.add(id(module))
                    stack.append((child, join(path, name), iter(private.children(module)), {}))
                    break
            else:
                node = self._add(held, path, {name: self._by_id[key] for name, key in children.items()})
                ancestors.remove(id(node.module))
                stack.pop()
        return node

    def _add(self, held: nn.Module, path: str, children: dict[str, Node]) -> Node:
        module = private.without_compile_wrapper(held)
        sizes: dict[int, int] = {}
        shapes = []
        for name, tensor in private.own_tensors(module):
            shape = _shape(tensor)
            shapes.append((name, shape))
            if isinstance(tensor, nn.Parameter) and shape is not None:
                sizes[id(tensor)] = tensor.numel()
        for child in children.values():
            sizes.update(self._sizes[child])

        cls = declared_class(module)
        layout = [(name, child.inner.variant) for name, child in children.items()]
        description = (cls.__module__, cls.__qualname__, *shapes, *layout)
        if description not in self._variants:
            self._variants[description] = hashlib.blake2s(
                repr(description).encode(), digest_size=8
            ).hexdigest()
        inside = wrapped_model(module)
        node = Node(
            path=path,
            module=module,
            class_name=cls.__name__,
            parameters=sum(sizes.values()),
            variant=self._variants[description],
            children=children,
            compiled_by_user=private.is_compiled(held),
            holds_compiled=any(child.compiled_by_user or child.holds_compiled for child in children.values()),
            wraps=None if inside is None else self.node_of(inside),
        )
        self._by_id[id(module)] = node
        self._sizes[node] = sizes
        return node


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def as_tree(model: Model | ModuleTree) -> ModuleTree:
    return model if isinstance(model, ModuleTree) else ModuleTree(model)


def _shape(tensor: Tensor) -> tuple[int, ...] | None:
    return None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
