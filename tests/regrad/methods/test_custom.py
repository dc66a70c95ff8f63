"""A method of the user's own, in `apply` and `verify`."""

import pytest
import torch
from torch import nn

import regrad
from regrad import TopK
from regrad.testing import oracle


class Plain(regrad.CustomMethod):
    """Refuses nothing, so every refusal is regrad's."""

    def refusal(self, job):
        return None

    def gradients(self, call, grad, needs):
        return call.op.backward(call.select(grad).input.of(grad), call.input, call.weight, needs)


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.fixture(autouse=True)
def mine():
    with regrad.register_method("mine", Plain()):
        yield


def test_it_runs_by_name_and_auto_never_chooses_it():
    layer, x, grad = nn.Conv2d(2, 4, 3), torch.randn(3, 2, 6, 6), torch.randn(3, 4, 4, 4)
    wanted = oracle.dense_gradients(layer, x, oracle.top_k(layer, grad, k=5))
    with regrad.apply(layer, TopK(k=5), method="mine") as handle:
        oracle.assert_gradients(oracle.gradients(layer, x, grad), wanted)
    assert handle.methods == {"": "mine"}
    assert regrad.verify(layer, TopK(k=5), x, method="mine").ok
    assert regrad.apply(layer, TopK(k=5)).methods != {"": "mine"}


def test_verify_finds_what_it_gets_wrong():
    layer, x = nn.Linear(6, 8), torch.randn(4, 6)
    report = regrad.verify(layer, TopK(k=2, dense_bias=True), x, method="mine")
    assert "bias is off" in report.reason


@pytest.mark.parametrize(
    ("kind", "rule", "reason"),
    [
        (nn.Linear, TopK(k=1, row_sparse=True), "row_sparse asks for a sparse one"),
        (Squashed, TopK(k=1), "not a stock Linear"),
        (nn.Linear, regrad.Stop(), "acts around"),
        (nn.Linear, regrad.CompressSaved(bits=4), "what backward reads"),
    ],
)
def test_what_would_never_reach_it_is_refused(kind, rule, reason):
    with pytest.raises(regrad.Unsupported, match=f"mine cannot do .*{reason}"):
        regrad.apply(kind(3, 3), rule, layers="", method="mine")


@pytest.mark.parametrize(
    ("gradients", "create_graph", "message"),
    [
        (Plain.gradients, True, "Plain cannot be differentiated again"),
        (lambda _, call, grad, needs: grad.zero_(), False, "changes grad in place"),
        (lambda _, call, grad, needs: call.weight.data, False, "must return regrad.Gradients"),
        (lambda _, call, grad, needs: (None, grad, None), False, r"weight .* \(2, 3\); expected"),
        (lambda _, call, grad, needs: (None, None, None), False, "gives the weight no gradient"),
    ],
)
def test_a_silent_mistake_is_an_error(gradients, create_graph, message, monkeypatch):
    monkeypatch.setattr(Plain, "gradients", gradients)
    layer = nn.Linear(3, 3)
    with regrad.apply(layer, TopK(k=1), method="mine"), pytest.raises(Exception, match=message):
        loss = layer(torch.randn(2, 3)).square().sum()
        torch.autograd.grad(loss, layer.weight, create_graph=create_graph)


def test_a_name_lasts_for_its_block_and_is_never_a_built_in_one(monkeypatch):
    class Picky(Plain):
        def refusal(self, job):
            return "not today"

    with regrad.register_method("mine", Picky()), regrad.register_method("more", Plain()):
        assert {"mine", "more"} < set(regrad.method_names())
        with pytest.raises(regrad.Unsupported, match="not today"):
            regrad.apply(nn.Linear(3, 3), TopK(k=1), method="mine")
    assert "more" not in regrad.method_names()
    regrad.apply(nn.Linear(3, 3), TopK(k=1), method="mine")
    for name in ("hooks", "auto"):
        with pytest.raises(ValueError, match="built-in"):
            regrad.register_method(name, Plain())
    with pytest.raises(TypeError, match="an instance"):
        regrad.register_method("class", Plain)


@pytest.mark.parametrize("reuses", [True, False])
def test_a_gradient_is_copied_only_out_of_a_workspace(reuses, monkeypatch):
    workspace, addresses = torch.empty(4, 4), []

    def gradients(self, call, grad, needs):
        dw = torch.mm(grad.T, call.input, out=workspace if reuses else None)
        addresses.append(dw.data_ptr())
        return regrad.Gradients(grad @ call.weight, dw, grad.sum(0))

    def weight_grad(output):
        return torch.autograd.grad(output.square().sum(), layer.weight)[0]

    monkeypatch.setattr(Plain, "gradients", gradients)
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    wanted = weight_grad(layer(layer(x)))
    with regrad.apply(layer, TopK(keep=1), method="mine"):
        torch.testing.assert_close(weight_grad(layer(layer(x))), wanted)
        assert (weight_grad(layer(x)).data_ptr() != addresses[-1]) == reuses
