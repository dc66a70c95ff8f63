"""Parents that read a layer's weight themselves, against twins that call the layer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import regrad
from borrowing_cases import RULES, Parent, called, results, under
from regrad import Mask, TopK

ON_PARAMETERS = ["round weight", "stop", "mask dw", "halve db"]
READERS = {
    "linear": lambda fc, x: F.linear(x, fc.weight, fc.bias),
    "keywords": lambda fc, x: F.linear(input=x, weight=fc.weight, bias=fc.bias),
    "cast": lambda fc, x: F.linear(x.to(fc.weight), fc.weight.to(x.dtype).contiguous(), fc.bias),
    "matmul": lambda fc, x: x @ fc.weight.T + fc.bias,
    "addmm": lambda fc, x: torch.addmm(fc.bias, x, fc.weight.t()),
    "class forward": lambda fc, x: nn.Linear.forward(fc, x),
    "checkpoint": lambda fc, x: checkpoint(nn.Linear.forward, fc, x, use_reentrant=False),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("rule", RULES)
def test_a_linear_map_gets_the_rule_as_a_call_does(rule, reader, frozen):
    wanted = under(RULES[rule], called, frozen=frozen)
    torch.testing.assert_close(under(RULES[rule], READERS[reader], frozen=frozen), wanted)


@pytest.mark.parametrize("rule", RULES)
def test_verify_checks_such_a_use(rule):
    for reader in "linear", "addmm":
        report = regrad.verify(Parent(READERS[reader]), RULES[rule], torch.randn(4, 6))
        assert report.ok and [layer.name for layer in report.layers] == ["block.fc"], report


@pytest.mark.parametrize("rule", RULES)
def test_a_convolution(rule):
    def read(conv, x):
        return F.conv2d(x, conv.weight, conv.bias, padding=1)

    how = {"layer": nn.Conv2d(2, 3, 3, padding=1), "shape": (2, 2, 4, 4)}
    torch.testing.assert_close(under(RULES[rule], read, **how), under(RULES[rule], called, **how))


@pytest.mark.parametrize("rule", ["topk", "round weight", "mask dw"])
def test_a_parametrised_weight(rule):
    layer = parametrizations.weight_norm(nn.Linear(6, 5))
    wanted = under(RULES[rule], called, layer)
    torch.testing.assert_close(under(RULES[rule], READERS["linear"], layer), wanted)


def test_a_model_that_is_entered_by_another_method():
    model = Parent(READERS["linear"])
    with regrad.apply(model, RULES["topk"]):
        found = results(model, lambda x: model.training_step({"x": x}))
        assert type(model.block.fc.weight) is nn.Parameter
    torch.testing.assert_close(found, under(RULES["topk"], called))


@pytest.mark.parametrize("rule", ["topk", "round weight"])
def test_a_compiled_parent(rule):
    torch.compiler.reset()
    model = Parent(READERS["linear"])
    with regrad.apply(model, RULES[rule]):
        found = results(model, torch.compile(model, backend="eager"))
    torch.testing.assert_close(found, under(RULES[rule], called))


def by_einsum(fc, x):
    return torch.einsum("bi,oi->bo", x, fc.weight) + fc.bias


@pytest.mark.parametrize("rule", RULES)
def test_another_op_gets_a_rule_on_the_parameters_and_refuses_the_rest(rule):
    if rule in ON_PARAMETERS:
        torch.testing.assert_close(under(RULES[rule], by_einsum), under(RULES[rule], called))
    else:
        with pytest.raises(regrad.Unsupported, match=r"'block\.fc'.*einsum"):
            under(RULES[rule], by_einsum)


def test_a_table_that_is_added_to_the_data():
    how = {"layer": nn.Embedding(9, 6), "layers": nn.Embedding, "shape": (2, 4, 6)}
    rule = Mask(torch.arange(6) < 2, "weight_grad")
    wanted = under(rule, lambda table, x: x + table(torch.arange(4)), **how)
    torch.testing.assert_close(under(rule, lambda table, x: x + table.weight[:4], **how), wanted)


@pytest.mark.parametrize("rule", ["topk", "round weight"])
@pytest.mark.parametrize("layers", [None, "1"])
def test_weights_that_are_joined_into_one_map_are_refused_even_after_a_call(rule, layers):
    class Fused(nn.Sequential):
        def forward(self, x):
            if self.training:
                return self[0](x) + self[1](x)
            return F.linear(x, torch.cat([self[0].weight, self[1].weight]))

    model, x = Fused(nn.Linear(6, 3), nn.Linear(6, 3)), torch.randn(4, 6)
    with regrad.apply(model, RULES[rule], layers):
        model(x)
        with pytest.raises(regrad.Unsupported, match="passes its parameter to cat"):
            model.eval()(x)


@pytest.mark.parametrize("rule", ["topk", "pruned", "round weight", "mask dw"])
def test_a_product_with_columns_and_a_masked_weight(rule):
    layer, keep = nn.Linear(6, 5, bias=False), torch.ones(5, 6)
    wanted = under(RULES[rule], called, layer)
    torch.testing.assert_close(under(RULES[rule], lambda fc, x: (fc.weight @ x.T).T, layer), wanted)
    if rule != "pruned":
        found = under(RULES[rule], lambda fc, x: F.linear(x, fc.weight * keep), layer)
        torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_product_is_a_use_whatever_the_shape_of_the_batch(rows):
    with pytest.raises(regrad.Unsupported, match="einsum"):
        under(RULES["topk"], by_einsum, shape=(rows, 6))


def test_reading_a_dtype_leaves_one_graph_and_a_use_in_it_is_refused():
    def compiled(model):
        torch.compiler.reset()
        regrad.apply(model, RULES["topk"], method="fused_cpu")
        return results(model, torch.compile(model, backend="aot_eager", fullgraph=True))

    found = compiled(Parent(lambda fc, x: fc(x.to(fc.weight.dtype))))
    torch.testing.assert_close(found, under(RULES["topk"], called))
    with pytest.raises(RuntimeError, match="never calls it"):
        compiled(Parent(READERS["linear"]))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x.detach())
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        return None, grad.T @ ctx.saved_tensors[0]


def test_a_function_that_hides_the_use_is_refused():
    with pytest.raises(regrad.Unsupported, match=r"autograd\.Function"):
        under(RULES["topk"], lambda fc, x: fc(x) + Product.apply(x, fc.weight))


def test_a_weight_that_is_fetched_out_of_sight_is_refused_and_fails_verify():
    def read(fc, x):
        return F.linear(x, *fc.parameters())

    with pytest.raises(regrad.Unsupported, match="without calling it"):
        under(RULES["topk"], read)
    model = nn.Sequential(nn.Linear(6, 6), Parent(read).requires_grad_(False))
    report = regrad.verify(model, RULES["topk"], torch.randn(4, 6))
    assert "'1.block.fc': the model uses its weight without the rule" in report.reason


def test_an_unused_layer_and_a_tied_one_are_no_fault():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head, self.spare = nn.Embedding(5, 6), nn.Linear(6, 5), nn.Linear(1, 1)
            self.head.weight, self.body = self.table.weight, nn.Linear(6, 6)

        def forward(self, tokens):
            return self.body(self.table(tokens))

    report = regrad.verify(model := Tied(), TopK(k=1), torch.arange(3))
    assert report.ok and report.bypassed == ["head", "spare"]
    with regrad.apply(model, TopK(k=1)) as handle:
        model(torch.arange(3)).sum().backward()
    assert str(handle).count("never called") == 2


@pytest.mark.parametrize("rule", ["round weight", "round input", "pruned both"])
def test_a_product_and_then_its_bias_in_inference_mode(rule):
    model, twin, x = Parent(READERS["matmul"]), Parent(called), torch.randn(4, 6)
    with regrad.apply(model, RULES[rule]), regrad.apply(twin, RULES[rule]), torch.inference_mode():
        torch.testing.assert_close(model(x), twin(x))
