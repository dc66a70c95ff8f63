import pytest
import torch
from torch import nn

import regrad
from regrad import PrunedWeights
from regrad.testing import oracle

pytestmark = pytest.mark.parametrize("method", ["saved_tensors", "function", "hooks"])


def test_only_the_weight_is_pruned_even_if_the_input_is_that_weight(method):
    layer, grad = nn.Linear(6, 6, bias=False), torch.randn(6, 6)
    weight = layer.weight.detach()
    with regrad.apply(layer, PrunedWeights(0.5), method=method):
        layer(layer.weight).backward(grad)
    pruned = weight * oracle.weights_that_stay(weight, 0.5)
    torch.testing.assert_close(layer.weight.grad, grad @ pruned + grad.T @ weight)


def test_outputs_that_other_ops_save_are_untouched(method):
    layer, x = nn.Linear(6, 6, bias=False), torch.randn(6, 6, requires_grad=True)
    grad = torch.randn(6, 6)
    with regrad.apply(layer, PrunedWeights(0.5), method=method):
        hidden = x.relu()  # saved by ReLU and by the layer
        out = layer(hidden).softmax(1)
        out.backward(grad)
    dy = out * (grad - (grad * out).sum(1, keepdim=True))
    pruned = layer.weight * oracle.weights_that_stay(layer.weight, 0.5)
    torch.testing.assert_close(x.grad, dy @ pruned * (x > 0))
    torch.testing.assert_close(layer.weight.grad, dy.T @ hidden)


def test_the_input_is_stored_without_a_copy(method):
    layer, x = nn.Conv2d(2, 2, 1), torch.randn(1, 2, 3, 3, requires_grad=True)
    with regrad.apply(layer, PrunedWeights(0.5), method=method):
        node = (output := layer(x)).grad_fn
        with torch.no_grad():
            saved = node.saved_tensors[0] if method == "function" else node._saved_input
    assert saved.data_ptr() == x.data_ptr() != output.data_ptr()


@pytest.mark.parametrize("changed", ["input", "weight"])
@pytest.mark.parametrize("layer", [nn.Linear(3, 3), nn.Conv1d(3, 3, 1)])
def test_a_saved_tensor_changed_in_place_gives_the_usual_error(method, changed, layer):
    x = torch.randn(3, 3, 3, requires_grad=True) * 2
    with regrad.apply(layer, PrunedWeights(0.5), method=method):
        loss = layer(x).sum()
        with torch.no_grad():
            (x if changed == "input" else layer.weight).add_(1)
        with pytest.raises(RuntimeError, match=r"modified (by an inplace operation|inplace)"):
            loss.backward()
