"""In real training loops a rule is right or refused, never silently dropped."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regrad
from regrad import PrunedWeights, Sample, TopK

PAIRS = [(TopK(keep=0.2), method) for method in ("hooks", "function", "fused_cpu")] + [
    (PrunedWeights(0.7, p=0.5), method) for method in ("hooks", "function", "saved_tensors")
]
every_pair = pytest.mark.parametrize(("rule", "method"), PAIRS, ids=str)
SAMPLED = [(Sample(0.2, 0.5), method) for method in ("hooks", "function", "fused_cpu")]
also_sampled = pytest.mark.parametrize(("rule", "method"), PAIRS + SAMPLED, ids=str)


def network():
    layers = nn.Conv2d(2, 6, 3), nn.Dropout(), nn.Tanh(), nn.Flatten(), nn.Linear(54, 10)
    return nn.Sequential(*layers), torch.randn(3, 2, 5, 5, requires_grad=True)


def gradients(model, x, run):
    model.zero_grad()
    x.grad = None
    torch.manual_seed(1)
    run(x).float().sin().sum().backward()
    return [x.grad, *(parameter.grad for parameter in model.parameters())]


@also_sampled
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_nothing(rule, method, reentrant):
    model, x = network()
    with regrad.apply(model, rule, method=method):
        found = gradients(model, x, lambda x: checkpoint(model, x, use_reentrant=reentrant))
        torch.testing.assert_close(found, gradients(model, x, model))


@also_sampled
def test_autocast_gives_the_half_precision_models_gradients_in_float32(rule, method):
    model, x = network()
    model.bfloat16().float()
    with regrad.apply(model, rule, method=method):
        found = gradients(model, x, torch.autocast("cpu", torch.bfloat16)(model))
        assert {gradient.dtype for gradient in found} == {torch.float32}
        model.zero_grad()
        wanted = gradients(model.bfloat16(), x, lambda x: model(x.bfloat16()))
    torch.testing.assert_close(found, [gradient.float() for gradient in wanted])


@every_pair
def test_a_retained_graph_accumulates(rule, method):
    model, x = network()
    with regrad.apply(model, rule, method=method):
        loss = model(x).sin().sum()
        loss.backward(retain_graph=True)
        once = x.grad.clone()
        loss.backward()
    torch.testing.assert_close(x.grad, 2 * once)


@pytest.mark.parametrize("compiled_first", [True, False])
def test_torch_compile_keeps_the_rule(compiled_first):
    torch.compiler.reset()
    model, x = network()
    compiled = torch.compile(model.eval(), backend="eager")
    dense = gradients(model, x, compiled if compiled_first else model)
    with regrad.apply(model, TopK(keep=0.2)):
        torch.testing.assert_close(gradients(model, x, compiled), gradients(model, x, model))
    torch.testing.assert_close(gradients(model, x, compiled), dense)


@pytest.mark.parametrize(("rule", "method"), [*PAIRS, (TopK(keep=0.2), "auto")], ids=str)
def test_second_derivatives_are_right_or_refused(rule, method):
    layer, x, grad = nn.Linear(4, 10), torch.randn(3, 4, requires_grad=True), torch.randn(3, 10)
    with regrad.apply(layer, rule, method=method):
        if method not in ("function", "auto") and (method, type(rule)) != ("hooks", TopK):
            with pytest.raises(regrad.Unsupported, match="create_graph"):
                torch.autograd.grad(layer(x), x, grad, create_graph=True)
            return
        (dx,) = torch.autograd.grad(layer(x), x, grad, create_graph=True)
        dx.sum().backward()
    # dL/dx is linear in the weight, so its sum is the weight's product with this derivative.
    torch.testing.assert_close((layer.weight.grad * layer.weight).sum(), dx.sum())


@pytest.mark.parametrize("method", ["hooks", "function", "fused_cpu", "fused_select"])
@pytest.mark.parametrize("scope", ["example", "map", "channel"])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_an_overflow_stays_visible_to_a_grad_scaler(method, scope, bad):
    layer, grad = nn.Conv2d(2, 6, 3), torch.randn(3, 6, 3, 3)
    grad[2, 5, 2, 2] = bad
    with regrad.apply(layer, TopK(k=1, scope=scope), method=method):
        layer(torch.randn(3, 2, 5, 5)).backward(grad)
    assert not layer.weight.grad[5].isfinite().any()
