"""A rule of your own: limit the norm of each example's dL/dy. Benchmark it with

regrad bench --model mlp --rule examples/plugin_rule.py:ClipExamples:limit=0.01
"""

from dataclasses import dataclass

import torch
from torch import nn

import regrad


@dataclass(frozen=True)
class ClipExamples(regrad.EditRule):
    limit: float = 1.0
    on = "grad_output"

    def change(self, grad, ctx):
        rows = grad.reshape(len(grad), -1)
        norms = rows.norm(dim=1, keepdim=True).clamp(min=self.limit)
        return (rows * (self.limit / norms)).reshape(grad.shape)


if __name__ == "__main__":
    layer, x = nn.Linear(6, 4), torch.randn(1, 6)
    with regrad.apply(layer, ClipExamples(0.5)):
        layer(x).sum().backward()  # dL/dy is four ones, whose norm is 2
    torch.testing.assert_close(layer.bias.grad, torch.full((4,), 0.25))
    print(regrad.verify(layer, ClipExamples(0.5), x))
