"""Small models, drawn from a seed as source code, with awkward lines inside and between their blocks."""

import itertools
import linecache
import random
import sys
from dataclasses import dataclass, field
from textwrap import indent
from types import ModuleType

DEPTH = 4
_numbers = itertools.count()

# Each acts on `h`, which the block has computed from its input `x`.
INSIDE = {
    "saves its own result": "h = h + self.scale * x.sigmoid()",
    "does not save its input": "h = self.scale * x.clone()",
    "transposes": "h = h.t().contiguous().t()",
    "takes a view": "h = h.view(2, 2, 4).view(4, 4)",
    "takes a slice": "h = torch.cat([h, x], 1)[:, 2:6]",
    "adds in place": "h += x",
    "writes a column": "h[:, 0] = self.scale",
    "writes through a view": "h[:2].mul_(2)",
    "writes to its input": "x.add_(self.scale)\nh = x * self.scale.detach()",
    "writes to a buffer": "self.seen += h.detach().mean(0)\nh = h + self.seen",
    "keeps statistics": "h = h + self.norm(h + torch.eye(4))",
    "detaches": "h = h + self.side(x).detach()",
    "takes only a weight's type": "h = h.type_as(self.side.weight)",
    "hooks its own tensor": "h = h * 1.5\nif h.requires_grad:\n    h.register_hook(halve)",
    "hooks its input": "if x.requires_grad:\n    x.register_hook(halve)",
    "hooks a tensor that it has used": "u = h * 2\nh = u.sin() + u\nif u.requires_grad:\n    u.register_hook(halve)",
    "reads an attribute": "h = h * getattr(x, 'gain', 1.0)",
    "tries an attribute": "try:\n    h = h * self.lin.weight.gain\nexcept AttributeError:\n    pass",
    "reads a weight's attribute": "h = h * getattr(self.lin.weight, 'gain', 1.0)",
    "sets an attribute": "h = h * 1.0\nh.gain = 2.0",
    "asks for an attribute": "h = h + x.other if hasattr(x, 'other') else h",
    "marks its input": "x.gain = getattr(x, 'gain', 1.0) + 1",
    "hooks its weight": "if torch.is_grad_enabled():\n    self.scale.register_hook(halve)",
    "is among some ids": "h = h if id(self) in IDS else h + 1",
    "is among a dict's values": "h = h if self in NAMED.values() else h + 1",
    "is behind a weak reference": "h = h if self is REFERENCE() else h + 1",
    "is by an operator": "h = h if any(map(operator.is_, [self], CHOSEN)) else h + 1",
    "is found by an unbound method": "h = h + list.index(self.stack, self)",
    "is an item of an equal list": "h = h if [self] == CHOSEN else h + 1",
    "has a weight among some ids": "h = h if id(self.lin.weight) in IDS else h + 1",
    "has a weight of another block": "h = h if any(self.scale is w for w in CHOSEN[0].parameters()) else h + 1",
    "has a buffer of another block": "h = h if self.seen is CHOSEN[0].seen else h + 1",
    "has a function of another block": "h = h if self.function is CHOSEN[0].function else h + 1",
    "is the last": "h = h if self is self.stack[-1] else h + 1",
    "is a global": "h = h if self is CHOSEN[0] else h + 1",
    "equals a global": "h = h if self == CHOSEN[0] else h + 1",
    "is in a list": "h = h if self in CHOSEN else h + 1",
    "is in a module list": "h = h if self in LISTED else h + 1",
    "finds its place": "h = h + self.stack.index(self)",
    "counts itself": "h = h + CHOSEN.count(self)",
    "has a child in a tuple": "h = h if self.lin in (CHOSEN[0].lin,) else h + 1",
    "has a weight that is a global": "h = h if self.lin.weight is WEIGHTS[0] else h + 1",
    "has a weight in a set": "h = h if self.lin.weight in WEIGHT_SET else h + 1",
    "has a weight that is a key": "h = h * SCALES.get(self.lin.weight, 1.0)",
    "has tied weights": "h = h if self.lin.weight is self.side.weight else h + 1",
    "has one child twice": "h = h if self.lin is self.side else h + 1",
    "has the first one's settings": "h = h if self.settings is self.stack[0].settings else h + 1",
    "is the state's owner": "h = h if self is state.owner else h + 1",
    "is given the first input": "h = h if x is state.first else h + 1",
    "uses the owner's weight": "h = h + state.owner.scale + self.scale.cos()",
    "uses a global weight": "h = h + x @ WEIGHTS[0]",
    "sums its weights": "h = h + sum(weight.mean() for weight in self.parameters())",
    "takes the sign of a zero": "h = h + torch.copysign(torch.ones(4), torch.full((4,), self.zero))",
    "takes the sign of a zero in a tuple": "h = h + math.copysign(1.0, self.pair[0])",
    "appends to a list": "state.items.append(h.mean())",
    "reads a list": "h = h + sum(state.items)",
    "writes to a dict": "state.table['count'] = state.table['count'] + 1\nh = h + state.table['count']",
    "advances an iterator": "h = h + next(state.numbers)",
    "runs a checkpoint": "h = checkpoint(self.side, h, use_reentrant=False)",
}
_SIDE_EFFECTS = {
    *("writes to its input", "writes to a buffer", "keeps statistics", "hooks its input", "hooks its weight"),
    *("marks its input", "appends to a list", "writes to a dict", "advances an iterator"),
}
# What the block returns, and how the model takes `y` and `extra` from that.
RESULTS = {
    "one tensor": ("h", "y, extra = result, None"),
    "a residual": ("x + h", "y, extra = result, None"),
    "a tuple": ("h, self.side(x)", "y, extra = result"),
    "a dict": ("{'h': h, 'extra': self.side(h)}", "y, extra = result['h'], result['extra']"),
    "a list with its input": ("[h, x]", "y, extra = result"),
    "two views": ("h, h[:, :2]", "y, extra = result"),
    "a view of its input": ("h, x[0]", "y, extra = result"),
    "a weight": ("h, self.scale", "y, extra = result"),
}
CALLS = {
    "plainly": "result = layer(x, state)",
    "by keyword": "result = layer(x=x, state=state)",
    "on a view": "result = layer(x.t(), state)",
    "on the first input": "result = layer(state.first, state)",
    "in a checkpoint": "result = checkpoint(layer, x, state, use_reentrant=False)",
}
JOINS = {
    "takes the result": "x = y",
    "adds": "x = x + y",
    "adds in place": "x += y",
    "adds to the result in place": "y += x\nx = y",
    "writes a row": "x[0] = y[1]",
}
BETWEEN = {
    "scales in place": "x.mul_(0.5)",
    "clamps in place": "x.relu_()",
    "writes through a view": "x[:, 1:].add_(1)",
    "takes a view": "x = x.t()",
    "detaches once": "x = x.detach() if index == 1 else x",
    "hooks": "if x.requires_grad:\n    x.register_hook(halve)",
    "hooks the result": "if y.requires_grad:\n    y.register_hook(halve)",
    "sets an attribute": "if index == 1:\n    x.gain = 3.0",
    "reads an attribute": "x = x * getattr(y, 'gain', 1.0)",
    "asks for the last": "x = x if layer is self.layers[-1] else x + 1",
    "sets a tensor as an attribute": "x.other = y.cos()",
    "records a gradient": "if x.requires_grad:\n    x.register_hook(lambda g: self.noted.add_(g.sum()) * 0 + g)",
    "changes the owner": "state.owner = layer",
    "appends to a list": "state.items.append(x.mean())",
    "uses a block's weight": "x = x + layer.scale",
    "uses the extra": "x = x if extra is None else x + extra.mean()",
    "keeps each state": "outputs.append(x.softmax(-1))",
}
# Each acts on one block, `layer`, before the plan is applied.
CHANGES = {
    "ties two weights": "layer.side.weight = layer.lin.weight",
    "ties a weight to the first block's": "layer.lin.weight = layers[0].lin.weight",
    "has one child twice": "layer.side = layer.lin",
    "shares a child": "layer.lin = layers[0].lin",
    "shares a buffer": "layer.seen = layers[0].seen",
    "shares its settings": "layer.settings = layers[0].settings",
    "freezes a weight": "layer.lin.weight.requires_grad_(False)",
    "marks a weight": "layer.lin.weight.gain = 2.0",
    "negates a zero": "layer.zero, layer.pair = -0.0, (-0.0, 1.0)",
    "hooks its weights": "[w.register_hook(halve) for w in layer.side.parameters() if w.requires_grad]",
    "runs twice": "layers.append(layer)",
}

_SOURCE = """\
import math
import operator
import weakref

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def halve(gradient):
    return gradient * 0.5


class Settings:
    pass


class State:
    def __init__(self, first, owner):
        self.first, self.owner, self.items, self.table = first, owner, [], {{"count": 0}}
        self.numbers = (number / 8 for number in range(16))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin, self.side, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.scale = nn.Parameter(torch.randn(4))
        self.register_buffer("seen", torch.zeros(4))
        self.zero, self.pair, self.settings = 0.0, (0.0, 1.0), Settings()
        self.function = lambda x: x

    def forward(self, x, state):
        h = self.lin(x.sigmoid()) * 2
{inside}
        return {result}


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embed, self.layers, self.head = nn.Linear(4, 4), nn.ModuleList(layers), nn.Linear(4, 2)
        self.register_buffer("noted", torch.zeros(()))

    def forward(self, x):
        x = self.embed(x)
        state, outputs = State({first}, {owner}), []
        for index, layer in enumerate(self.layers):
{between}
            if extra is not None:
                outputs.append(extra)
        return [x, self.head(x), *outputs]


torch.manual_seed(0)
layers = [Block() for _ in range({depth})]
for layer in layers:
    layer.stack = layers
{changes}
CHOSEN = [layers[{chosen}]]
LISTED = nn.ModuleList(CHOSEN)
WEIGHTS = [layers[{chosen}].lin.weight]
WEIGHT_SET, SCALES = set(WEIGHTS), {{WEIGHTS[0]: 2.0}}
IDS, NAMED, REFERENCE = {{id(CHOSEN[0]), id(WEIGHTS[0])}}, {{"one": CHOSEN[0]}}, weakref.ref(CHOSEN[0])
model = Model(layers)
"""


@dataclass(frozen=True)
class Program:
    """Its parts are keys of the tables above."""

    inside: tuple[str, ...] = ()
    result: str = "a residual"
    call: str = "plainly"
    join: str = "takes the result"
    between: tuple[str, ...] = ()
    changes: dict[str, int] = field(default_factory=dict)
    """Each with the index of its block."""
    chosen: int = 2
    """The block that the globals and the state refer to."""
    losses: tuple[tuple[int, ...] | None, ...] = ((0,), (1, 2))
    """For each step, the outputs that the loss takes, modulo their number. None for a step without gradients."""

    @property
    def source(self):
        returned, unpacking = RESULTS[self.result]
        between = [CALLS[self.call], unpacking, JOINS[self.join], *(BETWEEN[name] for name in self.between)]
        inside = [INSIDE[name] for name in self.inside]
        lines = " ".join([*inside, *between])
        return _SOURCE.format(
            inside=indent("\n".join(inside), " " * 8),
            result=returned,
            between=indent("\n".join(between), " " * 12),
            changes="\n".join(f"layer = layers[{at}]\n{CHANGES[name]}" for name, at in self.changes.items()),
            # A block that can reach its input or itself through the state gets no copy, so most states hold neither.
            first="x" if "state.first" in lines else None,
            owner=f"self.layers[{self.chosen}]" if "state.owner" in lines else None,
            chosen=self.chosen,
            depth=DEPTH,
        )

    def build(self):
        """A new model, with classes and globals of its own."""
        source, name = self.source, f"drawn_program_{next(_numbers)}"
        file, module = f"<{name}>", ModuleType(name)
        sys.modules[name] = module  # Dynamo's guards find globals there.
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec"), vars(module))
        return module.model


def draw(seed):
    rng = random.Random(seed)

    def some(table, *counts):
        return tuple(rng.sample(list(table), rng.choice(counts)))

    def mostly_first(table):
        return rng.choice(list(table)) if rng.random() < 0.5 else next(iter(table))

    losses = [tuple(rng.sample(range(6), rng.choice((1, 1, 2, 6)))) for _ in range(2)]
    inside, call = some(INSIDE, 1, 2, 2, 3), mostly_first(CALLS)
    # Whether a recomputation repeats a side effect depends, in eager too, on where it stops.
    if call == "in a checkpoint" and not _SIDE_EFFECTS.isdisjoint(inside):
        call = "plainly"
    return Program(
        inside=inside,
        result=rng.choice(list(RESULTS)),
        call=call,
        join=rng.choice(list(JOINS)),
        between=some(BETWEEN, 0, 1, 1, 2),
        changes={name: rng.randrange(DEPTH) for name in some(CHANGES, 0, 1, 2, 3)},
        chosen=rng.randrange(DEPTH),
        losses=(None, None) if rng.random() < 0.2 else tuple(losses),
    )
