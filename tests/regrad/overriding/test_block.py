"""Where an override holds: nesting, threads, rules and real training loops."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import regrad

GRADIENTS = {torch.round: "identity", torch.sign: None, torch.sigmoid: lambda grad, x: grad * x}


def times(factor):
    return lambda grad, x: factor * grad


def slope(op=torch.round):
    x = torch.ones(1, requires_grad=True)
    op(x).backward()
    return x.grad.item()


def written(x):
    return (x.round() * torch.sigmoid(x)).sin() * x.sign().exp() * (3 * x).round_()


def by_hand(x):
    def passed(value, surrogate):
        return value.detach() + (surrogate - surrogate.detach())

    product = passed(x.round(), x) * passed(x.sigmoid(), x * x / 2)
    return product.sin() * x.sign().detach().exp() * passed((3 * x).round(), 3 * x)


def gradient_of(function):
    x = torch.linspace(-2, 2, 8, requires_grad=True)
    function(x).sum().backward()
    return x.grad


def test_blocks_nest_and_the_inner_one_wins():
    with regrad.override({torch.round: times(2), torch.floor: times(3)}):
        with regrad.override({torch.round: times(5)}):
            assert (slope(), slope(torch.floor)) == (5, 3)
        assert slope() == 2
    assert slope() == 0


def test_one_object_can_be_entered_again_and_an_exception_ends_it():
    block = regrad.override({torch.round: "identity"})
    with pytest.raises(KeyboardInterrupt), block:
        with block:
            assert slope() == 1
        assert slope() == 1
        raise KeyboardInterrupt
    assert slope() == 0
    assert not torch.overrides._get_current_function_mode_stack()


def test_each_thread_has_its_own_overrides():
    barrier, shared = threading.Barrier(4, timeout=60), regrad.override({torch.round: times(2)})

    def work(block):
        with block:
            barrier.wait()
            found = slope()
            barrier.wait()
        return found, slope()

    blocks = [shared, shared, regrad.override({torch.round: times(3)}), torch.enable_grad()]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, blocks)) == [(2, 0), (2, 0), (3, 0), (0, 0)]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("where", ["around forward", "around both", "inside", "nested"])
def test_checkpointing_recomputes_with_the_override(reentrant, where):
    block, saving = regrad.override(GRADIENTS), partial(checkpoint, use_reentrant=reentrant)
    run = {
        "around forward": lambda: gradient_of(block(partial(saving, written))),
        "around both": block(lambda: gradient_of(partial(saving, written))),
        "inside": lambda: gradient_of(partial(saving, block(written))),
        "nested": lambda: gradient_of(
            block(partial(saving, partial(checkpoint, written, use_reentrant=not reentrant)))
        ),
    }
    assert_close(run[where](), gradient_of(by_hand))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_block_inside_a_checkpoint_does_not_spread_in_recomputation(reentrant):
    def part(x):
        with regrad.override({torch.round: times(10)}):
            inner = x.round()
        return (inner + x.round()) * torch.ones(1)

    with regrad.override({torch.round: "identity"}):
        assert slope(partial(checkpoint, part, use_reentrant=reentrant)) == 11


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("backward", [torch.Tensor.backward, torch.autograd.backward])
def test_a_block_around_backward_alone_changes_nothing(reentrant, backward):
    x = torch.linspace(-2, 2, 8, requires_grad=True)
    loss = checkpoint(written, x, use_reentrant=reentrant).sum()
    with regrad.override(GRADIENTS):
        backward(loss)
    assert_close(x.grad, gradient_of(written))


def test_a_checkpoint_that_cannot_be_followed_is_refused():
    from torch.distributed._composable import checkpoint as checkpoint_by_hooks

    model = checkpoint_by_hooks(nn.Sequential(nn.Sigmoid()))
    with pytest.raises(regrad.Unsupported, match="recompute"), regrad.override(GRADIENTS):
        gradient_of(model)


@pytest.mark.parametrize("where", ["compiled first", "compiled in the block", "block inside"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_torch_compile_keeps_the_override_and_drops_it_afterwards(where, checkpointed):
    torch.compiler.reset()

    def plain(x):
        return checkpoint(written, x, use_reentrant=False) if checkpointed else written(x)

    def with_block(x):
        with regrad.override(GRADIENTS):
            return plain(x)

    compiled = torch.compile(plain, backend="aot_eager")
    if where == "compiled first":
        gradient_of(compiled)
    run = regrad.override(GRADIENTS)(compiled)
    if where == "block inside":
        run = torch.compile(with_block, backend="aot_eager")
    for _ in range(2):
        assert_close(gradient_of(run), gradient_of(by_hand))
    assert_close(gradient_of(compiled), gradient_of(written))


def test_autocast_holds_in_the_function_and_gradients_have_the_parameters_dtype():
    layer, x = nn.Linear(3, 2, bias=False), torch.randn(4, 3)
    with torch.autocast("cpu", torch.bfloat16):
        wanted = layer(x)
        with regrad.override({F.linear: lambda grad, x, weight: (None, -grad.T @ x)}):
            found = layer(x)
    assert torch.equal(found, wanted)
    stock, changed = (torch.autograd.grad(y.sum(), layer.weight)[0] for y in (wanted, found))
    assert_close(changed, -stock)


@pytest.mark.parametrize(("factor", "step"), [(1.0, 1), (math.inf, 0)])
def test_a_grad_scaler_steps_or_skips(factor, step):
    weight, scaler = nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu")
    with regrad.override(GRADIENTS):
        scaler.scale(weight.round() * factor).backward()
        scaler.step(torch.optim.SGD([weight], lr=1))
    assert weight.item() == -step


def test_accumulation_and_a_retained_graph_add_up():
    x = torch.linspace(-2, 2, 8, requires_grad=True)
    with regrad.override(GRADIENTS):
        first, second = written(x).sum(), written(x).sum()
    first.backward(retain_graph=True)
    first.backward()
    second.backward()
    assert_close(x.grad, 3 * gradient_of(by_hand))


def test_second_derivatives_are_those_of_the_new_gradient():
    def first(function):
        return lambda x: torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

    with regrad.override(GRADIENTS):
        found = gradient_of(first(written))
    assert_close(found, gradient_of(first(by_hand)))


@pytest.mark.parametrize("method", ["hooks", "function"])
def test_a_rules_own_arithmetic_is_not_overridden(method):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    rule = regrad.PrunedWeights(mask=torch.eye(8), passes="both")
    cut = dict.fromkeys([torch.mul, torch.where, torch.masked_fill, torch.reshape])
    with regrad.apply(model, rule, method=method), regrad.override(cut | {F.relu: "identity"}):
        assert_close(gradient_of(model), model[0].weight.diag())


@pytest.mark.parametrize("method", ["hooks", "function"])
@pytest.mark.parametrize(
    ("op", "make"), [(F.linear, lambda: nn.Linear(2, 2)), (F.conv1d, lambda: nn.Conv1d(2, 2, 1))]
)
def test_the_op_of_a_layer_with_a_rule_is_refused(method, op, make):
    layer, x = make(), torch.ones(2, 2)
    with regrad.apply(layer, regrad.TopK(k=1), method=method) as handle:
        with (
            pytest.raises(regrad.Unsupported, match="already decides"),
            regrad.override({op: None}),
        ):
            layer(x)
        handle.pause()
        with regrad.override({op: None}):
            assert not layer(x).requires_grad


@pytest.mark.parametrize(
    ("rule", "op"),
    [
        (regrad.Stop("weight"), F.conv1d),
        (regrad.Mask(torch.ones(())), F.conv1d),
        (regrad.TopK(keep=1), F.pad),
    ],
)
def test_the_layers_own_ops_are_overridden_under_a_rule(rule, op):
    layer, x = nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"), torch.randn(2, 2, 4)
    with regrad.apply(layer, rule), regrad.override({op: None}):
        (layer(x.requires_grad_()).sum() + layer.bias.sum()).backward()
    assert x.grad is None


def test_another_kind_of_convolution_is_left_alone():
    layer = nn.Conv2d(2, 2, 1)
    with regrad.apply(layer, regrad.TopK(k=1)), regrad.override({F.conv1d: None}):
        assert layer(torch.ones(1, 2, 2, 2)).requires_grad
