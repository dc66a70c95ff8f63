"""Declare that an op has no gradient: None, not zeros, and no work spent behind it."""

import torch
from torch import nn
from torch.testing import assert_close

import regrad

encoder, head, x = nn.Linear(4, 16), nn.Linear(16, 1), torch.randn(8, 4)

with regrad.override({torch.sign: None}):
    features = encoder(x)
    code = features.sign()

reached = []
features.register_hook(reached.append)
head(code).sum().backward()

assert encoder.weight.grad is None
assert not reached  # backward never went past the sign
assert_close(head.weight.grad, code.sum(0, keepdim=True))
print("encoder:", encoder.weight.grad, "\nhead:", head.weight.grad)
