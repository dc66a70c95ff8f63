"""In real training loops a rule is right or refused, never silently dropped."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regrad
from loop_cases import CASES, HalfTheExamples, network
from regrad import EditRule, Mask, PrunedWeights, Sample, Stop, StraightThrough, TopK, Transform
from sweeps import sweep

every_pair = pytest.mark.parametrize(("rule", "method"), CASES.values(), ids=CASES)


def gradients(model, x, run, scale=1):
    model.zero_grad()
    x.grad = None
    torch.manual_seed(1)
    (scale * run(x).float().sin().sum()).backward()
    return so_far(model, x)


def so_far(model, x):
    return [t.grad if t.grad is None else t.grad.clone() for t in (x, *model.parameters())]


def each(fn, *lists):
    return [None if row[0] is None else fn(*row) for row in zip(*lists, strict=True)]


def test_the_cases_cover_every_rule_and_every_method_that_takes_it():
    on_branches = {regrad.SkipBackward}  # its own tests have a residual network
    assert {type(rule) for rule, _ in CASES.values()} >= set(regrad.RULES.values()) - on_branches
    for rule in {rule for rule, _ in CASES.values()}:
        for method in set(regrad.method_names()) - {"auto", "exact", "fused_cuda"}:
            if (rule, method) not in CASES.values():
                with pytest.raises(regrad.Unsupported, match=f"{method} cannot do"):
                    regrad.apply(network()[0], rule, method=method)


@every_pair
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_nothing(rule, method, reentrant):
    model, x = network()
    with regrad.apply(model, rule, method=method):
        found = gradients(model, x, lambda x: checkpoint(model, x, use_reentrant=reentrant))
        torch.testing.assert_close(found, gradients(model, x, model))


@every_pair
def test_autocast_gives_the_half_precision_models_gradients_in_float32(rule, method):
    model, x = network()
    model.bfloat16().float()
    x.data = x.data.bfloat16().float()
    with regrad.apply(model, rule, method=method):
        found = gradients(model, x, torch.autocast("cpu", torch.bfloat16)(model))
        assert {gradient.dtype for gradient in found if gradient is not None} == {torch.float32}
        model.zero_grad()
        wanted = gradients(model.bfloat16(), x, lambda x: model(x.bfloat16()))
    if isinstance(rule, regrad.Int8):  # its dL/dW skips the last rounding
        found = each(lambda gradient: gradient.bfloat16().float(), found)
    torch.testing.assert_close(found, each(torch.Tensor.float, wanted))


@every_pair
def test_a_grad_scaler_changes_no_gradient_and_skips_a_step_that_overflows(rule, method):
    model, x = network()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cpu", 2.0**10)
    before = copy.deepcopy(model.state_dict())
    with regrad.apply(model, rule, method=method):
        scaled = gradients(model, x, model, 2**10)
        torch.testing.assert_close(each(lambda g: g / 2**10, scaled), gradients(model, x, model))
        model.zero_grad()
        weights = torch.ones(3, 10)
        weights[2, 9] = 1e38  # one entry of dL/dy overflows, and only once it is scaled
        scaler.scale((model(x) * weights).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**9
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@every_pair
def test_passes_accumulate_and_autograd_grad_leaves_them_alone(rule, method):
    model, x = network()
    earlier = gradients(model, x, lambda x: model(2 * x))
    with regrad.apply(model, rule, method=method):
        torch.manual_seed(1)
        loss = model(x).sin().sum()
        state = torch.get_rng_state()
        tensors = [x, *model.parameters()]
        once = torch.autograd.grad(loss, tensors, retain_graph=True, allow_unused=True)
        torch.testing.assert_close(so_far(model, x), earlier, rtol=0, atol=0)
        for retain in True, False:
            torch.set_rng_state(state)
            loss.backward(retain_graph=retain)
        wanted = [e if g is None else e + 2 * g for e, g in zip(earlier, once, strict=True)]
        torch.testing.assert_close(so_far(model, x), wanted)
        torch.testing.assert_close(list(once), gradients(model, x, model))


@every_pair
@pytest.mark.parametrize("compiled_first", sweep([True, False], quick=[True]))
def test_torch_compile_keeps_the_rule(rule, method, compiled_first):
    torch.compiler.reset()
    model, x = network()
    model[1].eval()  # the dropout
    compiled = torch.compile(model, backend="eager")
    dense = gradients(model, x, compiled if compiled_first else model)
    with regrad.apply(model, rule, method=method):
        ruled = gradients(model, x, model)
        torch.testing.assert_close(gradients(model, x, compiled), ruled)
    assert not all(
        g is not None and torch.allclose(g, d) for g, d in zip(ruled, dense, strict=True)
    )
    torch.testing.assert_close(gradients(model, x, compiled), dense)


def refuses_create_graph(rule, method):
    if isinstance(rule, regrad.Int8 | HalfTheExamples):
        return True
    if method in ("function", "auto") or isinstance(rule, EditRule | StraightThrough | Stop):
        return False
    if isinstance(rule, regrad.CompressSaved):
        return False
    return (method, type(rule)) != ("hooks", TopK)


@pytest.mark.parametrize(
    ("rule", "method"), [*CASES.values(), (TopK(keep=0.2), "auto")], ids=[*CASES, "auto"]
)
def test_second_derivatives_are_right_or_refused(rule, method):
    layer = nn.Linear(4, 10)
    x, grad = torch.randn(3, 4, requires_grad=True), torch.randn(3, 10, requires_grad=True)

    def first_order(grad, **how):
        found = torch.autograd.grad(output, [x, layer.weight], grad, allow_unused=True, **how)
        return sum((g * torch.arange(g.numel()).view_as(g)).sum() for g in found if g is not None)

    with regrad.apply(layer, rule, method=method):
        output = layer(x)
        if refuses_create_graph(rule, method):
            with pytest.raises(regrad.Unsupported, match="create_graph"):
                first_order(grad, create_graph=True)
            return
        total = first_order(grad, create_graph=True)
        (by_grad,) = torch.autograd.grad(total, grad, retain_graph=True)
        # Every case is homogeneous of degree one in dL/dy, so Euler's theorem gives it back...
        torch.testing.assert_close((by_grad * grad).sum(), total, rtol=1e-4, atol=1e-3)
        if isinstance(rule, TopK | Sample | PrunedWeights):  # ...and dL/dx so in the weight.
            (dx,) = torch.autograd.grad(output, x, grad, create_graph=True)
            dx.sum().backward()
            torch.testing.assert_close((layer.weight.grad * layer.weight).sum(), dx.sum())


@pytest.mark.parametrize("method", ["hooks", "function"])
def test_a_gradient_penalty_under_masks_equals_the_formula(method):
    layer, x = nn.Linear(4, 5).double(), torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    on_output, weight = torch.rand(3, 5) < 0.5, layer.weight.detach().requires_grad_()
    (on_output.double() @ weight).square().sum().backward()
    with (
        regrad.apply(layer, Mask(on_output), method=method),
        regrad.apply(layer, Mask(lambda ctx: ctx.weight > 0, on="weight_grad")),
    ):
        (dx,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
        dx.square().sum().backward()
    torch.testing.assert_close(layer.weight.grad, weight.grad * (weight > 0))


@pytest.mark.parametrize("method", ["hooks", "function"])
def test_a_second_derivative_through_ctx_is_refused(method):
    layer, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    with (
        regrad.apply(layer, Transform(lambda grad, ctx: grad * ctx.input), method=method),
        pytest.raises(regrad.Unsupported, match="ctx cannot be differentiated"),
    ):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


@every_pair
def test_an_all_zero_gradient_stays_zero_and_a_nan_stays_visible(rule, method):
    model, x = network()
    with regrad.apply(model, rule, method=method):
        assert not any(g.any() for g in gradients(model, x, model, 0) if g is not None)
        grad = torch.ones(3, 10)  # all ties
        grad[2, 9] = math.nan
        model(x).backward(grad)
    assert model[4].bias.grad[9].isnan()


@pytest.mark.parametrize("method", ["hooks", "function", "fused_cpu", "fused_select"])
def test_ties_go_to_the_lower_index_also_behind_a_mask(method):
    layer = nn.Linear(2, 6)
    with (
        regrad.apply(layer, TopK(k=2), method=method),
        regrad.apply(layer, Mask(torch.arange(6) != 1)),
    ):
        layer(torch.ones(1, 2)).sum().backward()
    assert layer.bias.grad.tolist() == [1, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("method", ["hooks", "function", "fused_cpu", "fused_select"])
@pytest.mark.parametrize("scope", ["example", "map", "channel"])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_an_overflow_stays_visible_to_a_grad_scaler(method, scope, bad):
    layer, grad = nn.Conv2d(2, 6, 3), torch.randn(3, 6, 3, 3)
    grad[2, 5, 2, 2] = bad
    with regrad.apply(layer, TopK(k=1, scope=scope), method=method):
        layer(torch.randn(3, 2, 5, 5)).backward(grad)
    assert not layer.weight.grad[5].isfinite().any()
