"""An override covers each way to write its op, and leaves the forward values as they are."""

import operator
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import regrad
from regrad.overriding.spellings import name_of

aten = torch.ops.aten
UNARY = {
    torch.round: [
        torch.round,
        lambda x: x.round(decimals=1),
        lambda x: x.round_(),
        torch.round_,
        torch.special.round,
        lambda x: torch.round(input=x),
        lambda x: torch.round(x, out=torch.empty(0)),
        aten.round,
        aten.round.default,
        aten.round_.default,
    ],
    F.relu: [torch.relu, F.relu_, nn.ReLU(), nn.ReLU(inplace=True), lambda x: F.relu(x, True)],
    torch.Tensor.absolute_: [abs, torch.abs, torch.absolute, lambda x: x.abs_()],
    torch.sigmoid: [F.sigmoid, torch.special.expit, nn.Sigmoid()],
    torch.neg: [operator.neg, torch.negative],
    torch.clip: [lambda x: x.clamp(0, 1), lambda x: x.clip_(max=1), lambda x: x.clamp_min(0)],
    F.relu6: [F.relu6, nn.ReLU6(), nn.ReLU6(inplace=True)],
    F.hardswish: [nn.Hardswish()],
    F.logsigmoid: [nn.LogSigmoid()],
    torch.threshold: [nn.Threshold(0.1, 2.0, inplace=True)],
    torch.softmax: [nn.Softmax(0), lambda x: torch.special.softmax(x, 0)],
    F.dropout: [nn.Dropout(), nn.Dropout(inplace=True)],
}
BINARY = {
    torch.add: [operator.add, operator.iadd, lambda a, b: torch.add(alpha=2, other=b, input=a)],
    torch.sub: [operator.sub, operator.isub, torch.subtract, lambda a, b: torch.rsub(b, a)],
    torch.mul: [operator.mul, operator.imul, torch.multiply, lambda a, b: torch.mul(a, b, out=a)],
    torch.div: [operator.truediv, operator.itruediv, torch.true_divide, torch.Tensor.divide_],
    torch.floor_divide: [operator.floordiv, operator.ifloordiv],
    torch.remainder: [operator.mod, operator.imod],
    torch.pow: [operator.pow, operator.ipow, lambda a, b: torch.pow(exponent=b, input=a)],
    torch.matmul: [operator.matmul, torch.linalg.matmul, lambda a, b: b.__rmatmul__(a)],
    torch.maximum: [torch.max, lambda a, b: a.max(other=b)],
    F.linear: [lambda a, b: F.linear(weight=b, input=a)],
    F.mse_loss: [lambda a, b: F.mse_loss(target=b, input=a, reduction="none")],
}


def cases(table):
    listed = [(op, i, spell) for op, spells in table.items() for i, spell in enumerate(spells)]
    return [pytest.param(op, spell, id=f"{op.__name__}-{i}") for op, i, spell in listed]


@pytest.mark.parametrize(("op", "spell"), cases(UNARY))
@pytest.mark.parametrize("gradient", ["identity", None, lambda grad, x: grad * x])
def test_spellings_of_an_op_with_one_input(op, spell, gradient):
    x, grad = torch.randn(2, 3).mul(3).requires_grad_(), torch.randn(2, 3)
    torch.manual_seed(1)
    wanted = spell(x.detach().clone())
    torch.manual_seed(1)
    with regrad.override({op: gradient}):
        y = spell(x.clone())
    assert torch.equal(y, wanted)
    if gradient is None:
        assert not y.requires_grad
    else:
        y.backward(grad)
        assert_close(x.grad, grad if gradient == "identity" else grad * x)


@pytest.mark.parametrize(("op", "spell"), cases(BINARY))
def test_spellings_of_an_op_with_two_inputs(op, spell):
    a, b = (torch.rand(2, 2).add(1).requires_grad_() for _ in range(2))
    with regrad.override({op: lambda grad, a, b: (2 * a, 3 * b)}):
        y = spell(a.clone(), b)
    y.sum().backward()
    assert torch.equal(y, spell(a.detach().clone(), b.detach()))
    assert_close((a.grad, b.grad), (2 * a, 3 * b))


@pytest.mark.parametrize(
    ("op", "spell"),
    [
        (torch.sub, operator.sub),
        (torch.div, operator.truediv),
        (torch.pow, operator.pow),
        (torch.remainder, operator.mod),
        (torch.floor_divide, operator.floordiv),
    ],
)
def test_a_number_keeps_its_side_of_an_operator(op, spell):
    x = torch.ones(1, requires_grad=True)
    with regrad.override({op: lambda grad, a, b: (grad * b, 10 * grad * a)}):
        left, right = spell(x, 2), spell(3, x)
    assert [torch.autograd.grad(y, x)[0].item() for y in (left, right)] == [2, 30]


def test_where_has_one_order_of_inputs():
    x, keep = torch.ones(2, requires_grad=True), torch.tensor([True, False])
    with regrad.override({torch.where: lambda grad, keep, a, b: (None, grad * ~keep, None)}):
        (x.where(keep, -x) + torch.where(keep, x, -x)).sum().backward()
    assert x.grad.tolist() == [0, 2]


def test_every_alias_in_torchs_docstrings_shares_its_ops_name():
    checked = 0
    for space in (torch, torch.special, torch.linalg):
        for op in filter(callable, list(vars(space).values())):
            if found := re.search(r"Alias for :func:`torch\.([\w.]+)`", str(op.__doc__)):
                assert name_of(op) == name_of(operator.attrgetter(found[1])(torch))
                checked += 1
    assert checked > 40


def test_a_custom_op_is_not_mistaken_for_torchs_op_of_that_name():
    @torch.library.custom_op("regrad_tests::round", mutates_args=())
    def custom(x: torch.Tensor) -> torch.Tensor:
        return x.floor()

    x = torch.ones(1, requires_grad=True)
    with regrad.override({torch.ops.regrad_tests.round: "identity"}):
        (custom(x) + 10 * x.round()).backward()
    assert x.grad.item() == 1


@pytest.mark.parametrize(
    ("op", "spell", "message"),
    [
        (torch.sort, lambda x: x.sort(), "sort: this call returns a"),
        (torch.gt, lambda x: x > 0, "gt: its torch.bool result"),
        (torch.sum, lambda x: x.sum(), r"sum: .*shape \[\] to an input of shape \[2, 2\]"),
        (torch.t, lambda x: x.t_(), "t_, which reshapes"),
        (torch.round, lambda x: torch._foreach_round_([x]), "several tensors"),
        (torch.round, torch.vmap(torch.round), r"torch\.func"),
        (F.embedding, lambda x: torch.embedding(x, torch.tensor([0, 1])), r"functional\.embedding"),
    ],
)
def test_a_call_that_cannot_be_overridden_is_refused(op, spell, message):
    with pytest.raises(regrad.Unsupported, match=message), regrad.override({op: "identity"}):
        spell(torch.ones(2, 2, requires_grad=True).clone())


@pytest.mark.parametrize("op", ["round", round, nn.ReLU, nn.ReLU(), lambda x: x, F.upsample])
def test_what_is_not_an_op_is_refused(op):
    with pytest.raises(TypeError, match="takes torch ops"):
        regrad.override({op: None})


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ({torch.round: "Identity"}, 'round: expected "identity"'),
        ({torch.abs: None, torch.absolute: "identity"}, "two spellings of abs"),
        ([torch.round], "takes a dict"),
    ],
)
def test_a_bad_table_is_refused(gradients, message):
    with pytest.raises((TypeError, ValueError), match=message):
        regrad.override(gradients)
