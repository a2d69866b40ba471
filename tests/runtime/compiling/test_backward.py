"""A compiled backward gives no gradient that eager does not, and survives the writes that eager's survives."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import compile_explorer as ce
from compile_explorer.torch_private.autograd import saved_tensors
from tests.runtime.blocks import Block, Stack, gradients, rows

PRESETS = [ce.Plan.regional, ce.Plan.linked, ce.Plan.full]


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class TwoStreams(Block):
    def __init__(self, index):
        super().__init__(index)
        self.side = nn.Linear(8, 8)

    def forward(self, x, y):
        return self.linear(x).type_as(self.side.weight).tanh(), self.side(y) + x


class Streams(Stack):
    def __init__(self, call=lambda layer, x, y: layer(x, y)):
        torch.manual_seed(0)
        super().__init__(TwoStreams(index) for index in range(3))
        self.first, self.call = nn.Linear(8, 8), call

    def forward(self, x, y):
        y = Doubles.apply(self.first(y))
        for layer in self.layers:
            x, y = self.call(layer, x, y)
        return x, y


def streams_step(model, used):
    x, y = rows(), rows()
    model.zero_grad()
    outputs = model(x, y)
    sum(outputs[position].sum() for position in used).backward()
    return [x.grad, y.grad, *gradients(model)]


def assert_eagers_gradients(model, plan):
    twin, applied = copy.deepcopy(model), ce.apply(model, plan)
    for used in ([0], [0, 1], [1], [0]):
        expected = streams_step(twin, used)
        assert_close(streams_step(model, used), expected)
    assert sum(gradient is None for gradient in expected) == 9
    assert all(status.ran_compiled for status in applied.status().values())


@pytest.mark.parametrize("preset", PRESETS)
def test_what_feeds_only_an_unused_output_gets_no_gradient(preset):
    assert_eagers_gradients(Streams(), preset(backend="aot_eager"))


@pytest.mark.slow
def test_also_with_inductor():
    assert_eagers_gradients(Streams(), ce.Plan.linked(backend="inductor"))


@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.full])
def test_also_in_a_checkpoint(preset):
    model = Streams(lambda layer, x, y: checkpoint(layer, x, y, use_reentrant=False))
    assert_eagers_gradients(model, preset(backend="aot_eager"))


def test_also_under_cuda_graphs(recorder):
    assert_eagers_gradients(Streams(), ce.Plan.regional(backend="cudagraphs"))


def test_hooks_on_what_gets_no_gradient_are_not_called_and_stay_as_they_were():
    def hooked(layer, x, y):
        y.register_hook(count)
        return layer(x, y)

    def count(gradient):
        shapes.append(gradient.shape)

    model, shapes = Streams(hooked), []
    for weight in (model.first.weight, model.layers[1].side.weight):
        weight.register_hook(count)
    ce.apply(model, ce.Plan.regional(backend="aot_eager"))
    streams_step(model, [0])
    assert (shapes, list(model.first.weight._backward_hooks.values())) == ([], [count])
    streams_step(model, [1])
    assert len(shapes) == 5


class WritesThroughAView(Block):
    def forward(self, x):
        y = x.clone()
        y[:2].add_(self.linear.bias)
        return y, x @ self.linear.weight


def test_a_gradient_that_passes_through_a_write_is_kept():
    model = WritesThroughAView()
    ce.apply(model, ce.Plan.full(backend="aot_eager"))
    model(rows())[0].sum().backward()
    assert_close(gradients(model), [None, torch.full((8,), 2.0)])


class Gate(Block):
    """Eager saves the copy, and a graph the input."""

    def forward(self, x):
        return self.linear.bias * x.clone()


def adds_in_place(layer, x):
    x += layer(x)
    return x


def overwrites_a_view(layer, x):
    y = layer(x.t().t())
    x[0] = 1
    return x + y


def adds_in_a_checkpoint(layer, x):
    return checkpoint(lambda x: adds_in_place(layer, x * 1), x, use_reentrant=False)


class Residual(Stack):
    def __init__(self, join):
        torch.manual_seed(0)
        super().__init__(Gate(index) for index in range(3))
        self.join = join

    def forward(self, x):
        x = x * 2
        for layer in self.layers:
            x = self.join(layer, x)
        return x


def residual_step(model):
    x = rows()
    model(x).square().sum().backward()
    return x.grad, gradients(model)


@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.linked])
@pytest.mark.parametrize("join", [adds_in_place, overwrites_a_view, adds_in_a_checkpoint])
def test_the_model_may_overwrite_a_blocks_input(join, preset):
    model, twin = Residual(join), Residual(join)
    applied = ce.apply(model, preset(backend="aot_eager"))
    for _ in range(2):
        assert_close(residual_step(model), residual_step(twin))
    assert all(status.ran_compiled for status in applied.status().values())


@pytest.mark.parametrize(("preset", "expected"), [(ce.Plan.regional, [3, 3]), (ce.Plan.linked, [0, 0])])
def test_a_model_that_overwrites_nothing_pays_for_copies_in_its_first_step_at_most(
    preset, expected, monkeypatch
):
    copies, usual = [], saved_tensors._copy
    monkeypatch.setattr(saved_tensors, "_copy", lambda tensor: copies.append(None) or usual(tensor))
    model = Residual(lambda layer, x: x + layer(x))
    ce.apply(model, preset(backend="aot_eager"))
    assert [residual_step(model) and len(copies) for _ in range(2)] == expected


def test_compiled_autograd_still_runs_where_an_output_is_unused():
    model, twin = Streams(), Streams()
    ce.apply(model, ce.Plan.regional(backend="aot_eager"))
    loss = model(rows(), rows())[0].sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    streams_step(twin, [0])
    assert_close(gradients(model.layers[0].linear), gradients(twin.layers[0].linear))


@pytest.mark.parametrize("preset", PRESETS)
def test_an_optimizer_inside_the_backward_steps_only_the_weights_that_eager_reaches(preset):
    def stepped(model):
        names = []
        for name, weight in model.named_parameters():
            weight.register_post_accumulate_grad_hook(lambda _, name=name: names.append(name))
        for used in (0, 1, 0):
            model(rows(), rows())[used].sum().backward()
        return sorted(names)

    model = Streams()
    ce.apply(model, preset(backend="aot_eager"))
    assert stepped(model) == stepped(Streams())


def test_a_hook_that_comes_after_the_forward_is_not_called_for_an_unused_input():
    block, heard, y = TwoStreams(0), [], rows() * 2
    ce.apply(block, ce.Plan.full(backend="aot_eager"))
    used, _ = block(rows(), y)
    y.register_hook(heard.append)
    used.sum().backward()
    assert heard == []


class Encoded(Streams):
    def __init__(self, encode):
        super().__init__()
        self.encode = encode

    def forward(self, x, y):
        y = self.encode(self.first, y).tanh()
        for layer in self.layers:
            x, y = layer(x, y)
        y.register_hook(lambda gradient: gradient / 2)
        return x, y


def with_a_hook(layer, y):
    y = layer(y)
    y.register_hook(lambda gradient: gradient / 2)
    return y + 1


def in_a_reentrant_checkpoint(layer, y):
    return checkpoint(layer, y, use_reentrant=True)


@pytest.mark.parametrize("encode", [with_a_hook, in_a_reentrant_checkpoint])
def test_eager_code_before_an_unused_output_runs_no_backward(encode):
    usual = torch.Tensor.register_hook
    model = Encoded(encode)
    assert_eagers_gradients(model, ce.Plan.regional(backend="aot_eager"))
    ce.applied_to(model).undo()
    assert torch.Tensor.register_hook is usual


def test_a_skipped_backward_runs_when_a_later_one_of_the_same_forward_reaches_it():
    def both_in_turn(model):
        for output in model(rows(), rows()):
            output.sum().backward(retain_graph=True)
        return gradients(model)

    model = Streams()
    ce.apply(model, ce.Plan.regional(backend="aot_eager"))
    assert_close(both_in_turn(model), both_in_turn(Streams()))


def test_a_hook_still_hears_of_an_unused_part_of_a_split():
    heard = []
    with ce.apply(Streams(), ce.Plan.regional(backend="aot_eager")):
        used, unused = rows().split(4, dim=1)
        unused.register_hook(heard.append)
    used.sum().backward()
    assert heard == [None]


class WithAuxiliaryLoss(Block):
    def forward(self, x):
        hidden = self.linear(x)
        return hidden, hidden.square().mean()


@pytest.mark.parametrize("read", [torch.Tensor.retain_grad, lambda h: h.register_hook(torch.neg)])
def test_reading_a_gradient_that_the_graph_keeps_a_part_of_is_refused(read):
    def step(block, weight_of_auxiliary):
        block.zero_grad()
        hidden, auxiliary = block(rows())
        read(hidden)
        (hidden.sum() + auxiliary if weight_of_auxiliary else hidden.sum()).backward()
        return gradients(block)

    block = WithAuxiliaryLoss(0)
    eager = copy.deepcopy(block)
    applied = ce.apply(block, ce.Plan.full(backend="aot_eager"))
    assert_close(step(block, 0), step(eager, 0))
    with pytest.raises(ce.ExplorerError, match=r"only a part of the gradient .*test_backward.py:\d+"):
        step(block, 1)
    with applied.paused():
        assert_close(step(block, 1), step(eager, 1))
