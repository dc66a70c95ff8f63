"""Under a GradScaler, a user's function sees the true gradients."""

import math
import threading

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.utils.checkpoint import checkpoint

import regrad
from regrad import Mask, Transform

TARGETS = ["grad_output", "grad_input", "weight_grad", "bias_grad"]


def clamp(grad, ctx):
    return grad.clamp(-0.1, 0.1)


def by_context(ctx):
    return (ctx.grad_output.abs().amax(0)[:, None] > 0.3) & (ctx.grad_input.abs().amax(0) > 0.1)


class Shift(regrad.EditRule):
    def change(self, grad, ctx):
        return grad + 0.25


class Squared(Mask):
    def change(self, grad, ctx):
        return super().change(grad, ctx).square()


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    return model, torch.randn(5, 3, requires_grad=True)


def gradients(rule, scaler, run=lambda model, x: model(x), method="auto"):
    model, x = network()
    with regrad.apply(model, rule, method=method):
        scaler.scale(run(model, x).square().sum()).backward()
    return [each.grad / scaler.get_scale() for each in (x, *model.parameters())]


@pytest.mark.parametrize("method", ["hooks", "function"])
@pytest.mark.parametrize(
    "rule",
    [
        *(Transform(clamp, on) for on in TARGETS),
        Mask(by_context, "weight_grad"),
        Shift(),
        Squared(torch.ones(())),
    ],
)
def test_the_gradients_are_those_without_a_scaler(rule, method):
    wanted = gradients(rule, GradScaler("cpu", enabled=False), method=method)
    for scale in 2.0**16, 1000.0:
        torch.testing.assert_close(gradients(rule, GradScaler("cpu", scale), method=method), wanted)


@pytest.mark.parametrize("reentrant", [True, False])
def test_also_inside_a_checkpoint(reentrant):
    found = gradients(
        Transform(clamp),
        GradScaler("cpu"),
        lambda model, x: checkpoint(model, x, use_reentrant=reentrant),
    )
    torch.testing.assert_close(found, gradients(Transform(clamp), GradScaler("cpu", enabled=False)))


def test_also_with_the_scaler_of_fsdp_and_a_list_of_losses():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    layer, scaler = nn.Linear(1, 1), ShardedGradScaler("cpu", 2.0**8)
    with regrad.apply(layer, Transform(clamp)):
        losses = [factor * layer(torch.ones(1)).sum() for factor in (0.0625, 7)]
        torch.autograd.backward(scaler.scale(losses))
    assert layer.bias.grad.item() / 2**8 == pytest.approx(0.1625)


def test_a_float16_gradient_does_not_underflow():
    layer, scaler, seen = nn.Linear(1, 1), GradScaler("cpu", 2.0**20), []
    with regrad.apply(layer, Transform(lambda grad, ctx: seen.append(grad.item()) or grad * 2)):
        with torch.autocast("cpu", torch.float16):
            output = layer(torch.ones(1))
        scaler.scale(output.float().sum() * 2.0**-30).backward()
    assert (seen, layer.bias.grad.item()) == ([2.0**-30], 2.0**-9)


@pytest.mark.parametrize(
    "rule",
    [
        Transform(lambda grad, ctx: grad @ torch.eye(2, dtype=torch.float16)),
        Transform(lambda grad, ctx: grad.half()),
        Transform(lambda grad, ctx: (ctx.grad_output.T @ ctx.input).float(), "weight_grad"),
        Mask(lambda ctx: ctx.grad_output.isfinite().half()),
    ],
)
def test_a_function_that_was_written_for_float16_goes_on_working(rule):
    layer, scaler = nn.Linear(2, 2), GradScaler("cpu", 2.0**8)
    with regrad.apply(layer, rule):
        with torch.autocast("cpu", torch.float16):
            output = layer(torch.tensor([[1.0, 2]]).half())
        scaler.scale(output.float().sum()).backward()
    assert (layer.weight.grad / 2**8).tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize("on", ["grad_output", "weight_grad"])
@pytest.mark.parametrize("fn", [clamp, lambda grad, ctx: grad.nan_to_num(0, 0, 0)])
def test_a_step_that_overflows_is_skipped_whatever_the_function_hides(fn, on):
    layer, scaler = nn.Linear(1, 1), GradScaler("cpu")
    before = layer.weight.item()
    with regrad.apply(layer, Transform(fn, on)):
        scaler.scale(1e38 * layer(torch.ones(1)).sum()).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), 1))
    scaler.update()
    assert (layer.weight.item(), scaler.get_scale()) == (before, 2**15)


def test_an_inf_that_the_scale_did_not_cause_is_the_functions_to_mend():
    layer = nn.Linear(1, 1)
    with regrad.apply(layer, Transform(clamp)):
        GradScaler("cpu", 1.0).scale(math.inf * layer(torch.ones(1)).sum()).backward()
    assert layer.bias.grad.item() == pytest.approx(0.1)


def test_a_sparse_gradient():
    table = nn.Embedding(3, 1, sparse=True)
    with regrad.apply(table, Transform(lambda grad, ctx: grad * grad, "weight_grad"), ""):
        GradScaler("cpu", 4.0).scale(3 * table(torch.tensor([1])).sum()).backward()
    assert (table.weight.grad.to_dense() / 4).tolist() == [[0], [9], [0]]


def test_a_pass_without_a_scaler_is_not_unscaled_after_an_error_or_on_another_thread():
    layer, scaler, seen = nn.Linear(1, 1), GradScaler("cpu"), []

    def plain():
        layer(torch.ones(1)).backward()

    def interrupt(grad):
        (other := threading.Thread(target=plain)).start()
        other.join()
        raise KeyError

    with regrad.apply(layer, Transform(lambda grad, ctx: seen.append(grad.item()) or grad)):
        (output := layer(torch.ones(1))).register_hook(interrupt)
        with pytest.raises(KeyError):
            scaler.scale(output).backward()
        plain()
    assert seen == [1, 1]


def test_two_scales_in_one_pass_are_refused():
    layer = nn.Linear(1, 1)
    with regrad.apply(layer, Transform(clamp)):
        loss = layer(torch.ones(1))
        with pytest.raises(regrad.Unsupported, match="two GradScalers"):
            (GradScaler("cpu", 2.0).scale(loss) + GradScaler("cpu", 4.0).scale(loss)).backward()
