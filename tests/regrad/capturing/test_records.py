"""Looking up, assigning, tabulating and plotting what was captured."""

import io
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import regrad


@pytest.fixture
def model():
    return nn.ModuleDict({"encoder": nn.Linear(2, 4), "head$^$": nn.Linear(4, 1)})


@pytest.fixture
def c(model):
    with regrad.capture(model) as c:
        model["encoder"](torch.ones(2)).backward(torch.tensor([3.0, 0.0, -4.0, 0.0]))
        model["head$^$"](torch.ones(4)).backward()
    return c


def test_unknown_names_list_near_ones(c):
    with pytest.raises(KeyError, match="Did you mean 'encoder'"):
        c["encodr"]
    with pytest.raises(KeyError, match=r"Did you mean 'encoder\.weight'"):
        c.params["encoder.wieght"]
    assert "encodr" not in c


def test_params_are_copies_in_both_directions(model, c):
    c.params["encoder.bias"].fill_(7)
    assert model["encoder"].bias.grad[0] == 3
    c.assign(model)
    c.params["encoder.bias"].zero_()
    assert_close(model["encoder"].bias.grad, torch.full((4,), 7.0))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("head$^$.bias", torch.ones(1, 1), r"bias' has shape \[1, 1\]; expected \[1\]"),
        ("head$^$.bias", torch.ones(1).double(), "bias' has dtype torch.float64; expected .*32"),
        ("head$^$.bias", torch.ones(1, device="meta"), "bias' has device meta; expected cpu"),
        ("head$^$.bias", 0.0, "bias' is a float; expected a tensor"),
        ("encoder.bais", torch.ones(4), "no parameter 'encoder.bais'. Did you mean 'encoder.bias'"),
    ],
)
def test_assign_writes_nothing_if_one_gradient_does_not_fit(model, c, name, value, message):
    c.params[name] = value
    model.zero_grad()
    with pytest.raises((ValueError, TypeError), match=message):
        c.assign(model)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_assign_refuses_a_frozen_parameter(model, c):
    model["encoder"].bias.requires_grad_(False)
    with pytest.raises(ValueError, match=r"'encoder\.bias' is frozen"):
        c.assign(model)


def test_a_tied_weight_has_one_entry():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    with regrad.capture(model) as c:
        model(torch.ones(2)).sum().backward()
    assert list(c.params) == ["0.weight"]
    c.params["1.weight"] = torch.zeros(2, 2)
    with pytest.raises(ValueError, match="are one parameter"):
        c.assign(model)


def test_assign_keeps_the_parameters_layout_and_sparse_gradients():
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Conv2d(2, 2, 2))
    model.to(memory_format=torch.channels_last)
    with regrad.capture(model, ["0", "1"]) as c:
        model(torch.tensor([[1, 2], [1, 3]])).sum().backward()
    c.params["1.weight"] = torch.ones(2, 2, 2, 2)
    c.assign(model)
    assert model[0].weight.grad.is_sparse
    assert model[1].weight.grad.stride() == model[1].weight.stride()


def test_the_table_has_a_row_for_each_gradient(c):
    table = c.to_pandas()
    assert len(table) == 6
    assert table.iloc[0].to_dict() == {
        **{"layer": "encoder", "call": 0, "gradient": "grad_output", "tensor": "output"},
        **{"shape": (4,), "dtype": "float32"},
        **{"norm": 5, "rms": 2.5, "max_abs": 4, "sparsity": 0.5},
    }
    (weight,) = table.query("layer == 'encoder' and tensor == 'weight'").itertuples()
    assert (weight.gradient, weight.norm) == ("param", pytest.approx(math.sqrt(50)))


def test_the_plot_shows_size_and_sparsity_by_layer_and_names_an_overflow(c):
    c.params["head$^$.bias"].fill_(math.inf)
    figure = c.plot()
    figure.savefig(io.BytesIO())
    size, sparsity = figure.axes
    assert [text.get_text() for text in size.get_yticklabels()] == [
        "encoder",
        "head$^$ (inf or NaN)",
    ]
    assert size.lines[0].get_xydata().tolist() == [[2.5, 0], [1, 1]]
    assert sparsity.lines[0].get_xydata().tolist() == [[0.5, 0], [0, 1]]


def test_empty_and_all_zero_captures(model):
    with regrad.capture(model) as c:
        pass
    assert c.to_pandas().empty
    with pytest.raises(ValueError, match="no gradient"):
        c.plot()
    with regrad.capture(model) as c:
        model["encoder"](torch.ones(2)).backward(torch.zeros(4))
    figure = c.plot()
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_yticklabels()[0].get_text() == "encoder (all zero)"
