"""Mask a layer's weight gradient with a mask computed from its W, b, dL/dx and dL/dy."""

import torch
from torch import nn

import regrad

torch.manual_seed(0)
layer, x, target = nn.Linear(6, 4), torch.randn(8, 6), torch.randn(8, 4)
optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1)


def choose(weight, bias, grad_input, grad_output):
    """Large weights that join an input and an output which both matter."""
    inputs, outputs = grad_input.norm(dim=0), grad_output.norm(dim=0)
    rows = (outputs > outputs.mean()) | (bias > 0)
    return (weight.abs() > 0.1) & rows[:, None] & (inputs > inputs.mean())


def mask(ctx):
    return choose(ctx.weight, ctx.bias, ctx.grad_input, ctx.grad_output)


handle = regrad.apply(layer, regrad.Mask(mask, on="weight_grad"))
handle.hold(optimizer)  # or weight decay would move the masked weights

error = layer(x) - target
(error.square().sum() / 2).backward()

# By hand: dL/dy is the error, dL/dx = dL/dy · W, and dL/dW = dL/dyᵀ · x.
kept = choose(layer.weight, layer.bias, error @ layer.weight, error)
torch.testing.assert_close(layer.weight.grad, error.T @ x * kept)

before = layer.weight.detach().clone()
optimizer.step()
assert torch.equal(layer.weight != before, kept)
print(f"{kept.sum()} of {kept.numel()} weights learned, and the rest are bit-identical")
