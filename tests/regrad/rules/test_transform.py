import pytest
import torch
from torch import nn

import regrad
from regrad import Transform


def test_a_worked_example_guided_backpropagation():
    relu, x = nn.ReLU(), torch.tensor([1.0, 2, -3], requires_grad=True)
    with regrad.apply(relu, Transform(lambda grad, ctx: grad.relu(), "grad_input"), nn.ReLU):
        relu(x).backward(torch.tensor([4.0, -5, 6]))
    assert x.grad.tolist() == [4, 0, 0]


@pytest.mark.parametrize("method", ["hooks", "function"])
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda grad, ctx: grad[0], r"shape \(3,\).*; expected a tensor of shape \(4, 3\)"),
        (lambda grad, ctx: grad.double(), "float64.*; expected .*float32"),
        (lambda grad, ctx: grad.to("meta"), "meta; expected .*device cpu"),
        (lambda grad, ctx: None, "NoneType; expected a tensor"),
        (lambda grad, ctx: grad.mul_(2), "in place"),
    ],
)
def test_a_gradient_that_does_not_fit_names_the_layer_and_what_was_expected(method, fn, message):
    model = nn.Sequential(nn.Linear(2, 3))
    with (
        regrad.apply(model, Transform(fn), method=method),
        pytest.raises((ValueError, TypeError), match=f"layer '0': .*{message}"),
    ):
        model(torch.ones(4, 2)).sin().sum().backward()


def test_bad_settings():
    with pytest.raises(TypeError, match="function"):
        Transform(2)
    with pytest.raises(ValueError, match="'grad_input'"):
        Transform(max, on="input")
