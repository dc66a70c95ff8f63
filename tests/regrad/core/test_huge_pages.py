import pytest
import torch

import regrad
from regrad.core import huge_pages


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """As when malloc hands out a block that has been used."""
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda like: empty_like(like).fill_(torch.nan))


@pytest.mark.parametrize("advice", ["taken", "refused", "ignored"])
def test_every_entry_is_zero_in_the_same_layout(advice, monkeypatch):
    if advice != "taken":
        monkeypatch.setattr(huge_pages, "_advise", lambda *_: advice == "ignored")
    like = torch.empty(1001, 1000, 3, 3, memory_format=torch.channels_last)
    zeros = huge_pages.zeros_like(like)
    assert zeros.stride() == like.stride() and not zeros.count_nonzero()


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_wide_layer_has_zeros_in_its_dropped_rows(create_graph):
    layer, x, grad = torch.nn.Linear(3000, 3000), torch.randn(1, 3000), torch.zeros(1, 3000)
    grad[0, 1500], grad[0, 7] = 2, 1
    with regrad.apply(layer, regrad.TopK(k=1, scope="channel"), method="function"):
        (found,) = torch.autograd.grad(layer(x), layer.weight, grad, create_graph=create_graph)
    assert torch.equal(found[1500], 2 * x[0]) and found.count_nonzero() == 3000
