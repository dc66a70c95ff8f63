"""What `ctx` holds, and what it costs."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import regrad
from loop_cases import CASES
from regrad import Mask, TopK, Transform

both_methods = pytest.mark.parametrize("method", ["hooks", "function"])


def reading(field, seen, on="grad_output"):
    return Transform(lambda grad, ctx: seen.append(getattr(ctx, field)) or grad, on)


@both_methods
def test_calls_are_numbered_anew_in_each_step(method):
    layer, x, seen = nn.Linear(2, 2), torch.ones(2, requires_grad=True), []
    with regrad.apply(layer, reading("call", seen), method=method):
        layer(x)  # dropped at once
        with torch.no_grad():
            layer(x)
        for inner in layer, layer, lambda x: checkpoint(layer, x, use_reentrant=False):
            loss = layer(inner(layer(x))).sum()
            loss.backward()
        assert seen == [2, 1, 0] * 3
        with pytest.raises(regrad.Unsupported, match="use_reentrant=False"):
            checkpoint(layer, x, use_reentrant=True).sum().backward()


@both_methods
def test_each_call_has_its_own_context_which_can_be_read_later(method):
    model, kept = nn.Sequential(nn.Linear(2, 2)), []
    rule = Transform(lambda grad, ctx: kept.append(ctx) or grad, "weight_grad")
    with regrad.apply(model, rule, method=method):
        (2 * model(torch.ones(2)) + 3 * model(torch.zeros(2))).sum().backward()
    found = [(ctx.name, ctx.call, ctx.input[0].item(), ctx.grad_output[0].item()) for ctx in kept]
    assert found == [("0", 1, 0, 3), ("0", 0, 1, 2)]
    torch.testing.assert_close(kept[1].grad_input, 2 * model[0].weight.sum(0))


@both_methods
def test_grad_input_is_computed_only_if_read_and_not_again_for_a_weight_mask(method):
    layer = nn.Linear(4, 4)

    def products(rule, x):
        with regrad.apply(layer, rule, method=method):
            output = layer(x)
        with FlopCounterMode(display=False) as counter:
            output.sum().backward()
        return counter.get_total_flops() / (2 * 3 * 4 * 4)

    first, hidden = torch.randn(3, 4), torch.randn(3, 4, requires_grad=True)
    assert products(reading("input", [], "weight_grad"), first) == 1
    assert products(reading("grad_input", [], "weight_grad"), first) > 1
    assert products(reading("grad_input", [], "weight_grad"), hidden) == 2
    assert products(reading("input", []), hidden) == 2


@both_methods
def test_grad_input_is_the_stock_one_whatever_other_rules_do(method):
    layer, x, grad = nn.Linear(4, 6), torch.randn(3, 4, requires_grad=True), torch.randn(3, 6)
    for other in TopK(k=1), Mask(torch.tensor(0.5)), Mask(torch.tensor(0.5), "grad_input"):
        seen = []
        with (
            regrad.apply(layer, other, method=method),
            regrad.apply(layer, reading("grad_input", seen, "weight_grad")),
        ):
            layer(x).backward(grad)
        torch.testing.assert_close(seen, [grad @ layer.weight])


@both_methods
def test_what_cannot_be_known_is_refused_when_it_is_read(method):
    def run(layer, rule, x):
        with regrad.apply(layer, rule, "", method):
            layer(x).sum().backward()

    x = torch.randn(3, 4, requires_grad=True)
    with pytest.raises(regrad.Unsupported, match=r"ctx\.grad_input is not known"):
        run(nn.LayerNorm(4), reading("grad_input", [], "weight_grad"), x.detach())
    for on in "grad_output", "grad_input":
        with pytest.raises(regrad.Unsupported, match=r"ctx\.input .* modified in place"):
            run(nn.ReLU(inplace=True), reading("input", [], on), x * 1)

    def residual(x):
        hidden = x * 1
        return hidden.add_(tanh(hidden)).sin()

    tanh = nn.Tanh()
    with regrad.apply(tanh, reading("input", []), "", method):
        for output in residual(x), checkpoint(residual, x, use_reentrant=False):
            with pytest.raises(regrad.Unsupported, match="modified in place"):
                output.sum().backward()


@both_methods
@pytest.mark.parametrize("on", ["grad_output", "weight_grad"])
def test_backward_frees_the_input_and_dl_dy_while_the_loss_lives_on(method, on):
    layer, storages = nn.Conv2d(3, 4, 3), []

    def note(grad, ctx):
        storages.extend(weakref.ref(t.untyped_storage()) for t in (ctx.input, ctx.grad_output))
        return grad

    with regrad.apply(layer, Transform(note, on), method=method):
        loss = layer(torch.randn(2, 3, 6, 6, requires_grad=True) + 1).square().sum()
        loss.backward()
    assert [storage() for storage in storages] == [None, None]


@both_methods
@pytest.mark.parametrize(
    "layer", [nn.Linear(4, 4).requires_grad_(False), nn.LayerNorm(4), nn.ReLU(inplace=True)]
)
def test_a_graph_that_is_never_run_is_freed(method, layer):
    leaf = torch.randn(3, 4, requires_grad=True)
    alive = weakref.ref(leaf.untyped_storage())
    with regrad.apply(layer, reading("grad_input", []), "", method):
        hidden = leaf * 1
        hidden += layer(hidden)
        del leaf, hidden
        assert alive() is None


@both_methods
def test_memory_stays_flat_over_many_steps_and_nothing_is_left(method):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), torch.randn(3, 4)
    before = [set(vars(module)) for module in model.modules()]
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    rules = [CASES[f"{name}, hooks"][0] for name in ("rounded weight", "random mask")]
    handles = [regrad.apply(model, rule, ["0", "1"], method) for rule in rules]
    handles.append(regrad.apply(model, CASES["mask on dL/dW, hooks"][0], "0"))
    handles[-1].hold(optimizer)

    def objects_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
        return len(gc.get_objects())

    gc.collect()
    gc.disable()  # cycles would count too
    try:
        start = objects_after(10)
        assert objects_after(200) - start < 20
    finally:
        gc.enable()
    for handle in handles:
        handle.remove()
    assert [set(vars(module)) for module in model.modules()] == before
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())
    assert not any(parameter._backward_hooks for parameter in model.parameters())


@both_methods
@pytest.mark.parametrize("field", ["weight", "bias", "grad_input"])
@pytest.mark.parametrize("write", [lambda p: p.detach().add_(1), lambda p: p.data.add_(1)])
def test_ctx_has_the_parameters_that_each_call_saw(method, field, write):
    layer, seen, wanted = nn.Linear(2, 2), [], []
    with regrad.apply(layer, reading(field, seen, "weight_grad"), method=method):
        for _ in range(2):
            losses = []
            for _ in range(2):
                losses.append(layer(torch.ones(2)).sum())
                now = layer.weight.sum(0) if field == "grad_input" else getattr(layer, field)
                wanted.append(now.detach().clone())
                write(layer.weight), write(layer.bias)
            for loss in losses:
                loss.backward()
    torch.testing.assert_close(seen, wanted)


def test_a_weight_that_is_not_read_is_not_copied_and_a_changed_one_then_refused():
    layer, fields, seen = nn.Linear(2, 2), [], []

    def read(grad, ctx):
        seen.extend(getattr(ctx, field) for field in fields)
        return grad

    with regrad.apply(layer, Transform(read)):
        layer(torch.ones(2)).sum().backward()
        fields.append("weight")
        first, second = layer(torch.ones(2)).sum(), layer(torch.ones(2)).sum()
        first.backward()
        assert seen[0].data_ptr() == layer.weight.data_ptr()
        torch.optim.SGD(layer.parameters()).step()
        with pytest.raises(regrad.Unsupported, match=r"ctx\.weight is not known"):
            second.backward()


def test_calls_share_one_copy_of_the_weight_which_backward_frees():
    layer, seen = nn.Linear(2, 2), []
    with regrad.apply(layer, reading("weight", seen)):
        loss = layer(layer(torch.ones(2))).sum()
        loss.backward()
    assert seen[0].data_ptr() == seen[1].data_ptr() != layer.weight.data_ptr()
    alive = weakref.ref(seen[0].untyped_storage())
    seen.clear()
    assert alive() is None


@both_methods
@pytest.mark.parametrize(
    "rule",
    [
        Mask(lambda ctx: ctx.weight[0] > 0, "grad_input"),
        Mask(lambda ctx: ctx.grad_output > 0),
        Mask(lambda ctx: ctx.grad_input > 0, "grad_input"),
        Transform(lambda grad, ctx: grad.clamp(-0.1, 0.1), "grad_input"),
    ],
)
def test_a_vectorized_jacobian_is_the_one_taken_row_by_row(method, rule):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(3, 4)
    with regrad.apply(model, rule, method=method):
        torch.testing.assert_close(jacobian(model, x, vectorize=True), jacobian(model, x))


@pytest.mark.parametrize(
    ("rule", "method"),
    [
        (Transform(lambda grad, ctx: grad + torch.randn_like(grad)), "auto"),
        (Transform(lambda grad, ctx: grad / grad.max().item()), "auto"),
        *((regrad.Sample(0.1), method) for method in ("auto", "hooks", "function")),
    ],
)
def test_what_cannot_be_vectorized_is_refused(rule, method):
    layer = nn.Linear(64, 64)
    with (
        regrad.apply(layer, rule, method=method),
        pytest.raises(regrad.Unsupported, match=f"{type(rule).__name__} .* vectorize=True"),
    ):
        jacobian(layer, torch.randn(3, 64), vectorize=True)
