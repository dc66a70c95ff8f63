import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.flop_counter import FlopCounterMode

import regrad
from regrad import Stop


def backward_flops(model, x):
    model.zero_grad()
    output = model(x)
    with FlopCounterMode(display=False) as counter:
        output.sum().backward()
    return counter.get_total_flops()


def test_the_ops_behind_a_stop_do_not_run():
    model = nn.Sequential(*(nn.Conv1d(4, 4, 1) for _ in range(3)))
    x = torch.randn(2, 4, 5, requires_grad=True)
    x.register_hook(lambda grad: reached.append(True))
    reached, product = [], 2 * x.numel() * 4
    with regrad.apply(model, Stop("input"), "2"):
        assert backward_flops(model, x) == product  # the last layer's dL/dW alone
    assert [layer.weight.grad is None for layer in model] == [True, True, False]
    assert (x.grad, reached) == (None, [])
    with regrad.apply(model, Stop("weight")):
        assert backward_flops(model, x) == 3 * product
    assert all(layer.weight.grad is None and layer.bias.grad.any() for layer in model)
    assert backward_flops(model, x) == 6 * product


def test_a_skip_connection_around_the_layer_stays():
    layer, x = nn.Linear(3, 3), torch.randn(3, requires_grad=True)
    with regrad.apply(layer, Stop()):
        (layer(x) + x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_every_input_of_any_module_is_cut():
    lstm = nn.LSTM(2, 2)
    x, hidden, cell = (torch.randn(1, 2, requires_grad=True) for _ in range(3))
    with regrad.apply(lstm, Stop(), nn.LSTM):
        lstm(x, hx=(hidden, cell))[0].sum().backward()
    assert [tensor.grad for tensor in (x, hidden, cell)] == [None] * 3
    assert lstm.weight_hh_l0.grad.any()
    assert regrad.verify(lstm, Stop(), (x, (hidden, cell)), nn.LSTM).ok


def test_what_a_weight_is_computed_from_gets_none():
    layer = parametrizations.weight_norm(nn.Linear(3, 3))
    with regrad.apply(layer, Stop("weight")):
        layer(torch.randn(3)).sum().backward()
    assert [name for name, p in layer.named_parameters() if p.grad is not None] == ["bias"]


def test_what_cannot_be_cut_is_refused():
    with pytest.raises(regrad.Unsupported, match="no weight of its own"):
        regrad.apply(nn.Sequential(nn.Linear(1, 1)), Stop("weight"), "")
    with pytest.raises(ValueError, match="unknown on 'output'"):
        Stop("output")
    layer = nn.Identity()
    with regrad.apply(layer, Stop(), ""), pytest.raises(regrad.Unsupported, match="no tensor"):
        layer(slice(torch.ones(1, requires_grad=True)))
