"""Round the weights in the forward pass, and let the gradient through as if nothing happened."""

import torch
from torch import nn

import regrad

torch.manual_seed(0)
layer, x = nn.Linear(4, 1, bias=False), torch.randn(64, 4)
whole_numbers = torch.tensor([[3.0, -1, 0, 2]])
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

# The true gradient of round is zero, so without the rule nothing would be learned.
with regrad.apply(layer, regrad.StraightThrough(torch.round)):
    for _ in range(50):
        optimizer.zero_grad()
        y = layer(x)
        error = y - x @ whole_numbers.T
        (error.square().mean() / 2).backward()

        # By hand: the output has the rounded weights, and dL/dW is a plain Linear layer's.
        torch.testing.assert_close(y, x @ layer.weight.round().T)
        torch.testing.assert_close(layer.weight.grad, error.T @ x / len(x))
        optimizer.step()

assert torch.equal(layer.weight.round(), whole_numbers)
print("learned", layer.weight.round().int().tolist())
