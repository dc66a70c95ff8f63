"""Override one op: every `round` in the block lets the gradient through unchanged."""

import torch
from torch.testing import assert_close

import regrad

x, weight = torch.randn(8, 4), torch.randn(4, 2, requires_grad=True)

with regrad.override({torch.round: "identity"}):
    y = x @ weight.round()
y.square().sum().backward()

assert torch.equal(y, x @ weight.round())
assert_close(weight.grad, x.T @ (2 * y))  # torch's own gradient of round is zero
print(weight.grad)
