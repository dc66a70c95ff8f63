import copy
from functools import partial

import pytest
import torch
from torch import nn

import regrad


def by_hand(grad, k, scope):
    size = grad.abs() if scope == "example" else grad.abs().sum(0).expand_as(grad)
    return grad * (size >= size.topk(k).values[:, -1:])


@pytest.mark.parametrize("scope", ["example", "channel"])
@pytest.mark.parametrize("dense_bias", [False, True])
@pytest.mark.parametrize("rows", [(4,), (2, 2)])
def test_the_gradient_holds_the_touched_rows_and_no_others(scope, dense_bias, rows):
    layer, x = nn.Linear(5, 30), torch.randn(*rows, 5, requires_grad=True)
    grad = torch.randn(4, 30)
    rule = regrad.TopK(k=2, scope=scope, dense_bias=dense_bias, row_sparse=True)
    with regrad.apply(layer, rule):
        layer(x).backward(grad.view(*rows, 30))
    kept, found = by_hand(grad, 2, scope), layer.weight.grad.coalesce()
    assert found.indices().tolist() == [kept.any(0).nonzero().flatten().tolist()]
    torch.testing.assert_close(found.to_dense(), kept.T @ x.view(4, 5))
    torch.testing.assert_close(x.grad.view(4, 5), kept @ layer.weight)
    torch.testing.assert_close(layer.bias.grad, (grad if dense_bias else kept).sum(0))
    assert regrad.verify(layer, rule, x).ok


@pytest.mark.parametrize("autocast", [False, True])
def test_shared_and_accumulated_gradients_add_up_as_dense_ones_do(autocast):
    layer, batches = nn.Linear(8, 8), torch.randn(2, 3, 8)
    found = []
    for row_sparse in (False, True):
        twice = nn.Sequential(own := copy.deepcopy(layer), nn.Tanh(), own)
        with regrad.apply(twice, regrad.TopK(k=2, row_sparse=row_sparse), method="function"):
            for x in batches:
                with torch.autocast("cpu", enabled=autocast):
                    twice(x).float().square().sum().backward()
        found.append(own.weight.grad)
    assert found[1].is_sparse
    torch.testing.assert_close(found[1].to_dense(), found[0], atol=0.02 * autocast + 1e-6, rtol=0)


def test_sparse_adam_moves_only_the_rows_of_this_step():
    layer = nn.Linear(3, 6, bias=False)
    optimizer = torch.optim.SparseAdam(list(layer.parameters()))
    regrad.apply(layer, regrad.TopK(k=1, row_sparse=True))
    for unit in (1, 4):
        before = layer.weight.detach().clone()
        optimizer.zero_grad()
        layer(torch.ones(1, 3))[0, unit].backward()
        optimizer.step()
        assert (layer.weight != before).any(1).nonzero().tolist() == [[unit]]


@pytest.mark.parametrize("method", ["hooks", "fused_cpu", "fused_select", "fused_cuda"])
def test_a_method_that_would_give_a_dense_gradient_is_refused(method):
    with pytest.raises(regrad.Unsupported, match=r"row_sparse.*Use function"):
        regrad.apply(nn.Linear(2, 2), regrad.TopK(k=1, row_sparse=True), method=method)


def test_a_weight_that_cannot_take_sparse_rows_is_refused():
    masked = nn.Linear(2, 2)
    regrad.apply(masked, regrad.Mask(torch.ones(()), on="weight_grad"))
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    for layer in (nn.Conv2d(2, 2, 1), masked, normed):
        with pytest.raises(regrad.Unsupported, match="row_sparse"):
            regrad.apply(layer, regrad.TopK(k=1, row_sparse=True))


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, partial(torch.optim.SGD, momentum=0.9)])
def test_filters_can_be_removed_between_a_sparse_gradient_and_its_step(kind):
    whole = nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 2))
    pruned, x = copy.deepcopy(whole), torch.randn(4, 3)
    for model in (whole, pruned):
        regrad.apply(model, regrad.TopK(k=2, row_sparse=True), "0")
        optimizer = kind([model[0].weight], lr=0.1)
        model(x).square().sum().backward()
        optimizer.step()
        if model is pruned:
            regrad.prune_filters(model, x, filters={"0": [1, 4]}, optimizer=optimizer)
        optimizer.step()
    torch.testing.assert_close(pruned[0].weight, whole[0].weight[[0, 2, 3, 5]])
    regrad.prune_filters(pruned, x, 0.5, criterion="taylor")
    assert pruned[0].weight.grad.is_sparse


def test_an_empty_batch_touches_no_row():
    layer = nn.Linear(3, 4)
    with regrad.apply(layer, regrad.TopK(k=1, row_sparse=True)):
        layer(torch.empty(0, 3)).sum().backward()
    assert layer.weight.grad.coalesce().indices().numel() == 0
