"""What a model makes of a weight alone: penalties, averages, ties and constants."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import regrad
from borrowing_cases import RULES, Parent, results, under
from regrad import Transform


class Pair(nn.Module):
    def __init__(self, also):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.also = nn.Linear(6, 6), nn.Linear(6, 6), also

    def forward(self, x):
        extra = self.also(self)
        return self.b(self.a(x)) + extra


def average(pair):
    pair.b.weight.data = 0.5 * pair.b.weight.data + 0.5 * pair.a.weight.data
    return 0


def tie(pair):
    pair.b.weight = pair.a.weight
    pair.kept = nn.Parameter(pair.a.weight.detach() * 2)
    return 0


@pytest.mark.parametrize("rule", ["topk", "round weight"])
@pytest.mark.parametrize(
    "also",
    [
        average,
        tie,
        lambda pair: pair.a.weight.abs().sum(),
        lambda pair: (pair.a.weight - pair.b.weight).square().sum(),
        lambda pair: (pair.a.weight @ pair.b.weight.T).norm(),
        lambda pair: torch.cat([pair.a.weight, pair.b.weight]).abs().sum(),
    ],
)
def test_work_on_parameters_alone_is_as_outside_the_model(rule, also):
    model, twin = Pair(also), Pair(None)
    with regrad.apply(model, RULES[rule]), regrad.apply(twin, RULES[rule]):
        wanted = results(twin, lambda x: also(twin) + twin.b(twin.a(x)))
        torch.testing.assert_close(results(model), wanted)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def test_what_a_pass_keeps_of_a_weight_stays_as_it_was():
    kept = []

    def read(fc, x):
        kept.append(kept[0] if kept else 2 * fc.weight.detach())
        return 0 * fc(x) + F.linear(x, kept[-1])

    model, x = Parent(read), torch.randn(4, 6)
    wanted = F.linear(x, 2 * model.block.fc.weight).tanh()
    with regrad.apply(model, RULES["round weight"]):
        model(x)
        model.block.fc.weight.data.zero_()
        torch.testing.assert_close(model(x), wanted)


def test_a_constant_that_is_made_of_the_weight_gets_no_gradient():
    def read(fc, x):
        with torch.no_grad():
            scale = fc.weight.abs().mean()
        return F.linear(x, fc.weight / scale)

    identity = Transform(lambda grad, ctx: grad, "weight_grad")
    torch.testing.assert_close(under(identity, read), results(Parent(read)))


def test_a_hook_on_a_derived_weight_is_not_dropped():
    def read(fc, x):
        (weight := 2 * fc.weight).register_hook(torch.zeros_like)
        return F.linear(x, weight)

    with pytest.raises(regrad.Unsupported, match="hooks a tensor"):
        under(RULES["mask dw"], read)


@pytest.mark.parametrize("rule", ["topk", "round weight", "mask dw"])
def test_a_penalty_and_an_average_see_the_stored_weight(rule):
    anchor, average = torch.randn(5, 6), torch.zeros(5, 6)

    def penalised(fc, x):
        average.lerp_(fc.weight.detach(), 1.0)
        return fc(x).sum() + 0.1 * fc.weight.square().sum() + F.mse_loss(fc.weight, anchor)

    model, twin = Parent(penalised), Parent(None)
    with regrad.apply(model, RULES[rule]), regrad.apply(twin, RULES[rule]):
        wanted = results(twin, lambda x: penalised(twin.block.fc, x).tanh())
        average.zero_()
        torch.testing.assert_close(results(model), wanted)
    assert torch.equal(average, model.block.fc.weight)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, weight: 2 * weight)
    backward = staticmethod(lambda ctx, grad: grad)


def test_a_function_of_the_weight_does_not_lose_its_gradient():
    with pytest.raises(regrad.Unsupported, match=r"autograd\.Function"):
        under(RULES["topk"], lambda fc, x: fc(x) + F.linear(x, Doubled.apply(fc.weight)))
