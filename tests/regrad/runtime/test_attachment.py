"""Models and layers as people write them."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import regrad
from regrad import PrunedWeights, TopK
from regrad.testing import oracle

RULE = TopK(keep=0.25)
every_method = pytest.mark.parametrize("method", ["hooks", "function", "fused_cpu", "fused_select"])


def through_oracle(layer, x):
    """The layer's output, with top-k put on its gradient by hand."""
    output = layer(x).clone()
    output.register_hook(lambda grad: oracle.top_k(layer, grad, keep=0.25))
    return output


def assert_same_as_by_hand(layer, x, network, method):
    """network(call, x) is a loss in which call(x) runs the layer."""
    twin, x64 = copy.deepcopy(layer).double(), x.detach().double().requires_grad_(x.requires_grad)
    network(lambda t: through_oracle(twin, t), x64).backward()
    with regrad.apply(layer, RULE, method=method):
        network(layer, x).backward()
    for ours, theirs in zip([x, *layer.parameters()], [x64, *twin.parameters()], strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            oracle.assert_gradients({"": ours.grad}, {"": theirs.grad})


def loss(output):
    return output.sin().sum()


@every_method
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(4, 4, 3, padding=1), (2, 4, 5, 5)),
        (nn.Conv2d(4, 4, 3, padding=1), (4, 5, 5)),
        (nn.Linear(8, 8), (2, 3, 8)),
    ],
)
@pytest.mark.parametrize(
    "network",
    [
        lambda call, x: loss(call(x).relu_()),
        lambda call, x: loss(call(x).add_(x).relu_()),
        lambda call, x: loss(call(call(x).tanh())) + loss(call(2 * x)),
    ],
    ids=["in-place relu", "in-place skip", "called three times"],
)
def test_in_place_ops_and_repeated_calls(method, layer, shape, network):
    x = torch.randn(shape, requires_grad=True)
    assert_same_as_by_hand(copy.deepcopy(layer), x, network, method)


@every_method
@pytest.mark.parametrize("frozen", ["input", "weight", "bias", "input weight", "weight bias"])
@pytest.mark.parametrize("build", [lambda: nn.Conv2d(4, 6, 3), lambda: nn.Linear(5, 12)])
def test_frozen_tensors_get_no_gradient_and_the_rest_follow_the_rule(method, frozen, build):
    layer, x = build(), torch.randn(2, 4, 5, 5, requires_grad="input" not in frozen)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name not in frozen)
    assert_same_as_by_hand(layer, x, lambda call, x: loss(call(x)), method)


@every_method
@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_parametrised_weight(method, wrap):
    x = torch.randn(2, 4, 5, 5, requires_grad=True)
    assert_same_as_by_hand(wrap(nn.Conv2d(4, 6, 3)), x, lambda call, x: loss(call(x)), method)


class Squashed(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 0, 1, 0))).tanh()


class Standardised(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


@pytest.mark.parametrize("subclass", [Squashed, Standardised])
def test_a_subclass_runs_its_own_code(subclass):
    layer, x = subclass(4, 6, 3), torch.randn(2, 4, 5, 5, requires_grad=True)
    assert_same_as_by_hand(layer, x, lambda call, x: loss(call(x).mul_(2)), "auto")
    with pytest.raises(regrad.Unsupported, match="Use hooks"):
        regrad.apply(layer, RULE, method="fused_cpu")


@pytest.mark.parametrize("method", ["hooks", "function", "saved_tensors"])
def test_pruned_weights_inside_a_subclass(method):
    layer, x = Squashed(4, 6, 3), torch.randn(2, 4, 5, 5, requires_grad=True)
    with regrad.apply(layer, PrunedWeights(0.5), method=method):
        output = layer(x)
        output.sum().backward()
    pruned = layer.weight * oracle.weights_that_stay(layer.weight, 0.5)
    torch.testing.assert_close(x.grad, F.conv_transpose2d(1 - output**2, pruned)[..., 1:, 1:])


def test_a_weight_that_never_reaches_a_linear_map_is_refused():
    layer = Standardised(4, 6, 3)
    with regrad.apply(layer, PrunedWeights(0.5)), pytest.raises(regrad.Unsupported, match="reach"):
        layer(torch.randn(2, 4, 5, 5))


@pytest.mark.parametrize("rule", [RULE, regrad.Sample(0.5), PrunedWeights(0.5)])
@pytest.mark.parametrize("method", ["auto", "hooks", "function"])
def test_the_conv1d_of_transformers_is_a_linear_layer(rule, method):
    from transformers.pytorch_utils import Conv1D

    ours, linear, x = Conv1D(12, 8), nn.Linear(8, 12), torch.randn(2, 20, 8, requires_grad=True)
    ours.weight.data, ours.bias.data = linear.weight.data.T.contiguous(), linear.bias.data
    found = []
    for layer in ours, linear:
        torch.manual_seed(1)
        with regrad.apply(layer, rule, nn.Linear, method):
            found.append(torch.autograd.grad(loss(layer(x)), [x, layer.weight, layer.bias]))
    (dx, dw, db), wanted = found
    torch.testing.assert_close((dx, dw.T, db), wanted)
    assert regrad.verify(ours, rule, x, method=method).ok


@pytest.mark.parametrize("rule", [RULE, PrunedWeights(0.5), regrad.Mask(torch.tensor(0.5))])
def test_a_jagged_batch_gets_the_gradient_of_its_rows(rule):
    layer, rows = nn.Linear(6, 8), torch.randn(8, 6, requires_grad=True)
    batch = torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 3, 8]))
    with regrad.apply(layer, rule):
        outputs = layer(batch).values(), layer(rows)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss(y), [rows, layer.weight]) for y in outputs)
    )


@pytest.mark.parametrize("shape", [(1, 9, 9, 3), (2, 1, 9, 3), (1, 9, 1, 3)])
@pytest.mark.parametrize("layers", ["0", "2", "3"])
@pytest.mark.parametrize("method", ["auto", "hooks", "function"])
@pytest.mark.parametrize(
    "rule",
    [
        TopK(keep=1),
        regrad.Mask(torch.ones(())),
        regrad.Transform(lambda grad, ctx: grad.view_as(grad), "grad_input"),
        regrad.StraightThrough(torch.clone, "output"),
    ],
)
def test_a_dimension_of_size_one_around_batch_norm(shape, layers, method, rule):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Tanh())
    model.append(nn.BatchNorm2d(4))
    x, twin = torch.randn(shape).permute(0, 3, 1, 2), copy.deepcopy(model).double()
    weights = torch.randn(x.shape[0], 4, *x.shape[2:])
    (twin(x.double().contiguous()) * weights).sum().backward()
    with regrad.apply(model, rule, layers, "hooks" if layers == "3" else method):
        (model(x) * weights).sum().backward()
    torch.testing.assert_close(
        model[0].weight.grad, twin[0].weight.grad.float(), atol=1e-3, rtol=1e-3
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("capture", [torch.export.export, torch.jit.trace])
def test_a_graph_that_would_lose_the_rule_is_refused(capture):
    model = nn.Sequential(nn.Linear(4, 4))
    with regrad.apply(model, RULE), pytest.raises(regrad.Unsupported, match="Remove or pause"):
        capture(model, (torch.randn(3, 4),))


@every_method
def test_a_gradient_of_lazy_zeros(method):
    layer = nn.Conv2d(4, 4, 3)
    with regrad.apply(layer, RULE, method=method):
        layer(torch.randn(2, 4, 5, 5)).sgn().sum().backward()
    assert not layer.weight.grad.any()


def test_a_rule_on_identity_leaves_the_other_branch_alone():
    layer, x = nn.Identity(), torch.ones(1, 4, requires_grad=True)
    with regrad.apply(layer, RULE, layers=nn.Identity):
        (layer(x) + x).backward(torch.tensor([[1.0, 2, 3, 4]]))
    assert x.grad.tolist() == [[1, 2, 3, 8]]


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"regrad" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_a_plain_independent_model(duplicate):
    model, x = nn.Sequential(nn.Linear(4, 8)), torch.randn(1, 4)
    keys, parameters = list(model.state_dict()), list(map(id, model.parameters()))
    with regrad.apply(model, RULE, method="fused_cpu"):
        assert (list(model.state_dict()), list(map(id, model.parameters()))) == (keys, parameters)
        twin = duplicate(model)
        loss(twin(x)).backward()
        assert twin[0].weight.grad.all()
        assert model[0].weight.grad is None
    with regrad.apply(twin, RULE, method="fused_cpu"):
        twin.zero_grad()
        loss(twin(x)).backward()
    assert twin[0].weight.grad.any(1).sum() == 2


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_state_behind(failure):
    class Failing(nn.Linear):
        def forward(self, x):
            super().forward(x)
            raise failure

    layer = Failing(4, 4)
    with pytest.raises(failure), regrad.apply(layer, PrunedWeights(0.5), method="saved_tensors"):
        layer(torch.randn(1, 4, requires_grad=True))
    assert "forward" not in vars(layer)
    assert torch._C._len_torch_function_stack() == 0
    with torch.autograd.graph.disable_saved_tensors_hooks("saved-tensor hooks were left on"):
        pass


@every_method
def test_no_grad_and_a_failed_backward_change_nothing(method):
    layer, x = nn.Linear(4, 8), torch.randn(3, 4, requires_grad=True)
    with regrad.apply(layer, RULE, method=method):
        with torch.inference_mode():
            assert torch.equal(layer(x), F.linear(x, layer.weight, layer.bias))
        hidden = x * 2
        hidden.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            layer(hidden).sum().backward()
    layer.zero_grad()
    assert_same_as_by_hand(layer, x, lambda call, x: loss(call(x)), method)


def test_lazy_layers_and_torch_prune():
    lazy = nn.LazyLinear(8)
    pruned = prune.l1_unstructured(nn.Linear(4, 8), "weight", 0.5)
    for layer in (lazy, pruned):
        with regrad.apply(layer, RULE, method="fused_cpu"):
            loss(layer(torch.randn(1, 4))).backward()
        assert layer.bias.grad.count_nonzero() == 2
    assert regrad.verify(pruned, RULE, torch.randn(3, 4)).ok
