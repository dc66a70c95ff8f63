"""Whatever repeats a forward pass in backward repeats it under that pass's overrides."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import regrad

GRADIENTS = {torch.round: "identity", torch.sign: None, torch.sigmoid: lambda grad, x: grad * x}


def written(x):
    return (x.round() * torch.sigmoid(x)).sin() * x.sign().exp()


def by_hand(x):
    def passed(value, surrogate):
        return value.detach() + (surrogate - surrogate.detach())

    return (passed(x.round(), x) * passed(x.sigmoid(), x * x / 2)).sin() * x.sign().detach().exp()


def gradient_of(function):
    x = torch.linspace(-2, 2, 8, requires_grad=True)
    function(x).sum().backward()
    return x.grad


def recompute(state, grad):
    with torch.enable_grad():
        x = state.x.detach().requires_grad_()
        state.function(x).backward(grad)
    return None, x.grad


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(state, function, x):
        state.function, state.x = function, x
        return function(x)

    backward = staticmethod(recompute)


class Decorated(torch.autograd.Function):
    forward = staticmethod(torch.amp.custom_fwd(Plain.forward, device_type="cpu"))
    backward = staticmethod(torch.amp.custom_bwd(recompute, device_type="cpu"))


class WithVjp(torch.autograd.Function):
    forward, vjp = staticmethod(Plain.forward), staticmethod(recompute)


class WithSetup(torch.autograd.Function):
    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.x = inputs

    backward = staticmethod(recompute)


@pytest.mark.parametrize("kind", [Plain, Decorated, WithVjp, WithSetup])
@pytest.mark.parametrize("where", ["around forward", "around both", "inside", "nested", "twice"])
def test_a_hand_written_checkpoint_recomputes_with_the_override(kind, where):
    block, saved = regrad.override(GRADIENTS), partial(kind.apply, written)
    run = {
        "around forward": lambda: gradient_of(block(saved)),
        "around both": block(lambda: gradient_of(saved)),
        "inside": lambda: gradient_of(partial(kind.apply, block(written))),
        "nested": lambda: gradient_of(block(partial(kind.apply, saved))),
        "twice": lambda: gradient_of(block(lambda x: saved(x) + saved(x))) / 2,
    }
    assert_close(run[where](), gradient_of(by_hand))
    assert_close(gradient_of(saved), gradient_of(written))


@pytest.mark.parametrize("kind", [Plain, WithSetup])
def test_each_call_keeps_the_overrides_of_its_own_forward_pass(kind):
    def run(x):
        outside = kind.apply(torch.round, x)
        with regrad.override({torch.round: "identity"}):
            first = kind.apply(torch.round, x)
            with regrad.override({torch.round: lambda grad, x: 10 * grad}):
                second = kind.apply(torch.round, x)
        return outside + first + second

    assert_close(gradient_of(run), torch.full((8,), 11.0))


def test_a_reversible_block_rebuilds_its_input_and_keeps_the_override():
    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.outputs = b.clone(), a + written(b)
            return tuple(y.clone() for y in ctx.outputs)

        @staticmethod
        def backward(ctx, grad_b, grad_sum):
            with torch.enable_grad():
                b = ctx.outputs[0].requires_grad_()
                return grad_sum, grad_b + torch.autograd.grad(written(b), b, grad_sum)[0]

    found = gradient_of(
        regrad.override(GRADIENTS)(lambda x: torch.mul(*Reversible.apply(2 * x, x)))
    )
    assert_close(found, gradient_of(lambda x: x * (2 * x + by_hand(x))))


def test_a_function_with_its_own_formula_keeps_it():
    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: grad * 3)

    block = regrad.override({torch.round: None, torch.mul: None})
    assert_close(gradient_of(block(Tripled.apply)), torch.full((8,), 3.0))


POLICIES = {
    "the overridden ops": [torch.ops.aten.round.default, torch.ops.aten.sigmoid.default],
    "products": [torch.ops.aten.mul.Tensor],
    "all": lambda *_, **__: CheckpointPolicy.PREFER_SAVE,
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("around_backward", [False, True])
def test_selective_checkpointing(policy, around_backward):
    contexts = partial(create_selective_checkpoint_contexts, POLICIES[policy])
    block = regrad.override(GRADIENTS)
    saved = partial(checkpoint, written, use_reentrant=False, context_fn=contexts)
    found = block(gradient_of)(saved) if around_backward else gradient_of(block(saved))
    assert_close(found, gradient_of(by_hand))


@pytest.mark.parametrize("saved", ["round_", "clone", "copy_", "alias", "view", "detach", "mul"])
@pytest.mark.parametrize("gradient", ["identity", lambda grad, x: grad])
def test_selective_checkpointing_of_views_and_in_place_ops(saved, gradient):
    def part(x):
        return x.add(1).round_().sin() * x.add(2).view(2, 4).round_().flatten().cos()

    def policy(_, op, *args, **kwargs):
        return op.overloadpacket.__name__ == saved

    contexts = partial(create_selective_checkpoint_contexts, policy)
    block = regrad.override({torch.round: gradient, torch.flatten: lambda g, x: g.view_as(x)})
    run = partial(checkpoint, part, use_reentrant=False, context_fn=contexts)
    try:
        gradient_of(run)
    except RuntimeError:  # torch itself takes no write to a tensor that the policy keeps
        with pytest.raises(RuntimeError, match="has been mutated"):
            gradient_of(block(run))
    else:
        assert_close(gradient_of(block(run)), gradient_of(block(part)))


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("save", [Plain.apply, partial(checkpoint, use_reentrant=False)])
def test_an_op_inside_attention_is_followed(save, need_weights):
    attention = nn.MultiheadAttention(2, 1)

    def part(x):
        return attention(x.view(4, 2), *[torch.eye(2)] * 2, need_weights=need_weights)[0] + x[0]

    found = gradient_of(regrad.override({torch.softmax: None})(partial(save, part)))
    assert found.tolist() == [8, 0, 0, 0, 0, 0, 0, 0]
