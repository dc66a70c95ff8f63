"""A selective checkpoint changes no rule's gradient, whichever ops it caches."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import regrad
from regrad import Mask, PrunedWeights, StraightThrough

ADDMM = torch.ops.aten.addmm.default


def all_but_products(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_RECOMPUTE if op == ADDMM else CheckpointPolicy.PREFER_SAVE


@pytest.mark.parametrize("policy", [[ADDMM], all_but_products], ids=["products", "the rest"])
@pytest.mark.parametrize(
    "rule",
    [
        PrunedWeights(0.5),
        PrunedWeights(0.5, passes="both"),
        PrunedWeights(0.5, p=0.5, scope="layer"),
        StraightThrough(torch.sign),
        StraightThrough(torch.sign, "input", clip=0.5),
        StraightThrough(lambda y: (y + torch.rand_like(y)).floor(), "output"),
        Mask(torch.tensor([1.0, 0, 2, 1]), "weight_grad"),
        Mask(lambda ctx: ctx.weight > 0, "weight_grad"),
    ],
)
def test_the_gradients_are_those_without_it(rule, policy):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())
    x = torch.randn(3, 4, requires_grad=True)
    contexts = partial(create_selective_checkpoint_contexts, policy)

    def gradients(run):
        torch.manual_seed(1)
        return torch.autograd.grad(run(x).square().sum(), [x, *model.parameters()])

    with regrad.apply(model, rule):
        found = gradients(partial(checkpoint, model, use_reentrant=False, context_fn=contexts))
        torch.testing.assert_close(found, gradients(model))
