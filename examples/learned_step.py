"""A quantiser that learns its step size: LSQ (Esser et al. 2020), on a weight and on an input."""

import math

import torch
from torch import nn
from torch.nn.utils import parametrize

import regrad

round_through = regrad.straight_through(torch.round)  # autograd differentiates all the rest


class LearnedStep(nn.Module):
    def __init__(self, step, low=-8, high=7):
        super().__init__()
        self.step, self.low, self.high = nn.Parameter(torch.tensor(step)), low, high

    def forward(self, x):
        scale = 1 / math.sqrt(x.numel() * self.high)  # of the step's gradient alone
        step = self.step.detach() + scale * (self.step - self.step.detach())
        return round_through((x / step).clamp(self.low, self.high)) * step


torch.manual_seed(0)
layer, x, grad = nn.Linear(8, 4, bias=False), torch.randn(16, 8), torch.randn(16, 4)
weight, on_weight, on_input = layer.weight, LearnedStep(0.03), LearnedStep(0.25)
parametrize.register_parametrization(layer, "weight", on_weight)
model = nn.Sequential(on_input, layer)  # both steps are among its parameters, and are saved with it
model(x).backward(grad)

# By hand: with v = w / s, dŵ/ds is round(v) − v inside the range, and the bound outside it.
v = weight.detach() / 0.03
inside, by_rounded = (v > -8) & (v < 7), grad.T @ on_input(x).detach()
by_step = torch.where(inside, v.round() - v, v.clamp(-8, 7))
assert not inside.all()
torch.testing.assert_close(weight.grad, by_rounded * inside)
torch.testing.assert_close(on_weight.step.grad, (by_rounded * by_step).sum() / math.sqrt(32 * 7))
print(f"the steps' gradients: {on_weight.step.grad:.3f} and {on_input.step.grad:.3f}")
