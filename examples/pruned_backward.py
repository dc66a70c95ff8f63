"""Run the forward pass with dense weights, and the backward pass with pruned ones."""

import torch
from torch import nn

import regrad

torch.manual_seed(0)
layer, x, grad = nn.Linear(6, 4), torch.randn(8, 6, requires_grad=True), torch.randn(8, 4)

with regrad.apply(layer, regrad.PrunedWeights(0.5)):
    y = layer(x)
    y.backward(grad)

# By hand: only dL/dx sees the pruned weight.
weight = layer.weight.detach()
pruned = weight * (weight.abs() > weight.abs().median())
torch.testing.assert_close(y, x @ weight.T + layer.bias)
torch.testing.assert_close(x.grad, grad @ pruned)
torch.testing.assert_close(layer.weight.grad, grad.T @ x)
print(f"forward used {weight.count_nonzero()} weights, and backward {pruned.count_nonzero()}")
