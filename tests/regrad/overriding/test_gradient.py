"""What "identity", None and a function do to one call."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import regrad


class OpsRun(TorchDispatchMode):
    def __enter__(self):
        self.names = []
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("sign", [torch.sign, torch.Tensor.sign_])
@pytest.mark.parametrize("shape", [(2, 3), (2, 2, 3)])  # F.linear returns a view for the second
def test_none_gives_no_gradient_and_the_ops_behind_it_do_not_run(sign, shape):
    def backward(gradients):
        weight, bias, gain = (torch.ones(s, requires_grad=True) for s in ((3, 3), 3, 3))
        with regrad.override(gradients):
            loss = (sign(F.linear(torch.ones(shape), weight, bias)) * gain).sum()
        with OpsRun() as ops:
            loss.backward()
        return weight.grad, gain.grad, "mm" in ops.names

    zeros, wanted, multiplied = backward({})
    assert multiplied and not zeros.any()
    assert_close(backward({torch.sign: None}), (None, wanted, False))


def test_none_takes_an_op_with_several_results():
    with regrad.override({torch.sort: None}):
        result = torch.tensor([2.0, 1.0], requires_grad=True).sort()
    assert result.values.tolist() == [1, 2] and not result.values.requires_grad


@pytest.mark.parametrize("gradient", ["identity", lambda grad, a, b: (grad, grad)])
def test_broadcast_and_promoted_inputs_get_sums_in_their_own_dtype(gradient):
    a, b = torch.randn(2, 1).requires_grad_(), torch.randn(3).double().requires_grad_()
    with regrad.override({torch.mul: gradient}):
        (a * b).sum().backward()
    assert_close((a.grad, b.grad), (torch.full((2, 1), 3.0), torch.full((3,), 2.0).double()))


def test_a_list_of_tensors_is_spread_and_none_skips_one():
    a, b = torch.ones(1, requires_grad=True), torch.ones(2, requires_grad=True)
    with regrad.override({torch.cat: lambda grad, a, b: (None, -grad[1:])}):
        torch.concat([a, b], dim=0).sum().backward()
    assert (a.grad, b.grad.tolist()) == (None, [-1, -1])


@pytest.mark.parametrize(("gradient", "wanted"), [("identity", [2, 2]), (None, [0, 2])])
def test_a_write_to_a_slice_reaches_the_whole_tensor(gradient, wanted):
    x = torch.tensor([0.3, 0.3], requires_grad=True)
    y = 2 * x
    with regrad.override({torch.round: gradient}):
        y[:1].round_()
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == (pytest.approx([1, 0.6]), wanted)


@pytest.mark.parametrize("gradient", [None, lambda grad, x: grad * x])
def test_a_write_to_a_transposed_view_can_be_followed_by_another(gradient):
    x, weights = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3)
    y = x.clone()
    with regrad.override({torch.round: gradient}):
        y.t().round_().mul_(2)
    (y * weights).sum().backward()
    assert_close(y, 2 * x.round())
    assert_close(x.grad, gradient and 2 * weights * x)


def test_an_in_place_op_keeps_earlier_users_and_retain_grad():
    x = torch.tensor([0.3], requires_grad=True)
    y = 2 * x
    y.retain_grad()
    early = 10 * y
    with regrad.override({torch.round: "identity"}):
        assert y.round_() is y
    (early + y).backward()
    assert (x.grad.item(), y.grad.item()) == (22, 1)


def test_the_result_can_be_written_to_unless_it_is_a_view_of_the_input():
    x = torch.ones(2, 2, requires_grad=True)
    with regrad.override({torch.round: "identity", torch.t: "identity"}):
        x.round().mul_(3).sum().backward()
        with pytest.raises(RuntimeError, match="is a view"):
            x.clone().t().mul_(3)
    assert_close(x.grad, torch.full((2, 2), 3.0))


def test_autograds_own_checks_stay():
    x = torch.tensor([0.3], requires_grad=True)
    with regrad.override({torch.round: lambda grad, x: grad * x}):
        with pytest.raises(RuntimeError, match="leaf"):
            x.round_()
        y = (saved := x.clone()).round()
    assert x.item() == pytest.approx(0.3)
    saved += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward()


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda grad, x: grad[:1], r"shape \[1\]; expected \[3\]"),
        (lambda grad, x: grad.expand(2, 3), r"shape \[2, 3\]; expected \[3\]"),
        (lambda grad, x: grad.double(), "dtype torch.float64; expected torch.float32"),
        (lambda grad, x: grad.to("meta"), "device meta; expected cpu"),
        (lambda grad, x: 1.0, "a float; expected a tensor"),
        (lambda grad, x: (grad, grad), r"2 value\(s\); expected 1"),
        (lambda grad, x: grad.mul_(2), "changed the gradient or an input in place"),
        (lambda grad, x: grad * x.clamp_(0, 1), "changed the gradient or an input in place"),
        (lambda grad: grad, "must take the gradient and this call's 1 input"),
    ],
)
def test_a_wrong_gradient_names_the_op_and_what_was_expected(gradient, message):
    with (
        pytest.raises((TypeError, ValueError), match=f"override of round.*{message}"),
        regrad.override({torch.round: gradient}),
    ):
        torch.ones(3, requires_grad=True).round().backward(torch.ones(3))


def test_a_function_may_return_a_buffer_that_it_fills_again():
    x, buffer = torch.ones(3, requires_grad=True), torch.empty(3)
    with regrad.override({torch.round: lambda grad, x: buffer.copy_(grad)}):
        (2 * x.round() + 5 * x.round()).sum().backward()
    assert x.grad.tolist() == [7, 7, 7]
