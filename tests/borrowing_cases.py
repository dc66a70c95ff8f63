"""Rules, and a parent that reads its layer's weight in a way of the test's choosing."""

import copy

import torch
from torch import nn

import regrad
from regrad import Mask, PrunedWeights, Sample, Stop, StraightThrough, TopK, Transform


def coarse(weight):
    return (weight * 8).round() / 8


RULES = {
    "topk": TopK(k=2),
    "sample": Sample(0.5),
    "pruned": PrunedWeights(0.5),
    "pruned both": PrunedWeights(0.5, passes="both"),
    "round weight": StraightThrough(coarse),
    "round input": StraightThrough(coarse, "input"),
    "stop": Stop("weight"),
    "mask dy": Transform(lambda grad, ctx: grad * (grad > 0)),
    "mask dw": Mask(lambda ctx: ctx.weight > 0, "weight_grad"),
    "halve db": Mask(torch.tensor(0.5), "bias_grad"),
}


class Parent(nn.Module):
    def __init__(self, read, layer=None):
        super().__init__()
        torch.manual_seed(0)
        self.block, self.read = nn.ModuleDict({"fc": layer or nn.Linear(6, 5)}), read

    def forward(self, x):
        return self.read(self.block.fc, x).tanh()

    def training_step(self, batch):
        return self.read(self.block.fc, batch["x"]).tanh()


def called(fc, x):
    return fc(x)


def results(model, run=None, shape=(4, 6)):
    torch.manual_seed(1)
    x = torch.randn(shape, requires_grad=True)
    output = (model if run is None else run)(x)
    output.sin().sum().backward()
    return output, x.grad, [parameter.grad for parameter in model.parameters()]


def under(rule, read, layer=None, frozen=False, layers=None, **how):
    model = Parent(read, copy.deepcopy(layer)).requires_grad_(not frozen).train(not frozen)
    with regrad.apply(model, rule, layers):
        return results(model, **how)
