"""Get every layer's gradients by name, change them, and update the weights with the result."""

import torch
from torch import nn
from torch.testing import assert_close

import regrad

model = nn.ModuleDict({"cell": nn.Linear(4, 4), "head": nn.Linear(4, 1)})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
states = [torch.randn(8, 4)]

with regrad.capture(model) as c:
    for _ in range(3):  # one layer, called three times
        states.append(model["cell"](states[-1]).tanh())
    model["head"](states[-1]).square().mean().backward()

print(c.to_pandas()[["layer", "call", "gradient", "tensor", "norm"]])

# Each call has its own dL/dy, and together they make up the weight's gradient.
shares = [call.grad_output.T @ x for call, x in zip(c["cell"], states[:-1], strict=True)]
assert_close(sum(shares), c.params["cell.weight"])

before = model["cell"].weight.detach().clone()
c.params["cell.weight"] = shares[-1].detach()  # learn from the last call alone
c.assign(model)
optimizer.step()
assert_close(model["cell"].weight, before - 0.1 * shares[-1])
