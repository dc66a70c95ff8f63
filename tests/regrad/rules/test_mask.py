import math

import pytest
import torch
from torch import nn

import regrad
from regrad import Mask


def model():
    return nn.Sequential(nn.Linear(2, 3))


def test_a_worked_example():
    layer = nn.Linear(2, 2)
    layer.weight.data = torch.tensor([[1.0, 2], [3, -4]])
    # dL/dx = [1, 1] @ W = [4, -2], so only the first column learns.
    with regrad.apply(layer, Mask(lambda ctx: ctx.grad_input > 0, on="weight_grad")):
        layer(torch.tensor([[5.0, 7]])).sum().backward()
    assert layer.weight.grad.tolist() == [[5, 0], [5, 0]]
    assert layer.bias.grad.tolist() == [1, 1]


@pytest.mark.parametrize("on", ["grad_output", "weight_grad", "bias_grad"])
def test_a_mask_of_zeros_hides_no_overflow(on):
    layer = nn.Linear(2, 3)
    with regrad.apply(layer, Mask(torch.tensor(False), on)):
        layer(torch.ones(1, 2)).backward(torch.tensor([[math.inf, 1, 1]]))
    masked = layer.bias.grad if on == "bias_grad" else layer.weight.grad[:, 0]
    assert masked.isfinite().tolist() == [False, True, True]


def test_a_tied_weight_is_masked_in_the_chosen_layer_alone():
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    second.weight = first.weight
    with regrad.apply(first, Mask(torch.zeros(1, 1), "weight_grad")):
        (first(torch.tensor([2.0])) + second(torch.tensor([3.0]))).backward()
    assert first.weight.grad.item() == 3


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(2, 3), r"shape \(2, 3\); expected \(3, 2\)"),
        (torch.ones(4, 3, 2), r"shape \(4, 3, 2\); expected \(3, 2\)"),
        (torch.ones(3, 2).double(), "float64; expected torch.bool or torch.float32"),
        (torch.ones(3, 2).long(), "int64; expected torch.bool or torch.float32"),
        (torch.ones(3, 2, device="meta"), "device meta; expected cpu"),
        (None, r"NoneType; expected a tensor of shape \(3, 2\)"),
    ],
)
def test_a_mask_that_does_not_fit_names_the_layer_and_what_was_expected(mask, message):
    for given in [lambda ctx: mask] + [mask] * (mask is not None):
        net = model()
        with pytest.raises((ValueError, TypeError), match=f"layer '0': the mask .*{message}"):
            regrad.apply(net, Mask(given, "weight_grad"))
            net(torch.ones(1, 2)).sum().backward()


def test_a_wrong_shape_for_one_weight_attaches_nothing():
    net = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 3))
    with pytest.raises(ValueError, match="layer '1'"):
        regrad.apply(net, Mask(torch.ones(3, 2), "weight_grad"))
    assert "forward" not in vars(net[0])


def test_a_layer_without_a_bias_is_left_alone_and_a_module_without_one_refused():
    layer = nn.Linear(2, 1, bias=False)
    with regrad.apply(layer, Mask(torch.zeros(1), "bias_grad")):
        layer(torch.ones(2)).backward()
    assert layer.weight.grad.tolist() == [[1, 1]]
    with pytest.raises(regrad.Unsupported, match="ReLU and has no bias"):
        regrad.apply(nn.ReLU(), Mask(torch.zeros(1), "bias_grad"), nn.ReLU)


@pytest.mark.parametrize(
    ("settings", "message"),
    [(([1, 0],), "tensor or a function"), ((torch.ones(1), "weight"), "'weight_grad'")],
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Mask(*settings)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("on", ["grad_output", "bias_grad"])
def test_each_call_has_the_mask_of_its_forward_pass(on, by_name):
    layer, mask, loss = nn.Linear(2, 3), torch.zeros(3), 0
    with regrad.apply(layer, Mask({"": mask} if by_name else mask, on)):
        for task in [1.0, 0, 0], [0.0, 2, 0]:
            mask.data.copy_(torch.tensor(task))
            loss += layer(torch.ones(2)).sum()
        mask.fill_(9)
        loss.backward()
    assert layer.bias.grad.tolist() == [1, 2, 0]


def test_the_snapshot_of_a_snapshot_is_itself():
    snapshot = Mask(torch.ones(2)).snapshot("0")
    assert snapshot.snapshot("0") is snapshot
