"""Parents that read a layer's weight themselves, against twins that call the layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

import regrad
from regrad import Mask, PrunedWeights, Sample, Stop, StraightThrough, TopK, Transform
from regrad.testing import oracle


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


def test_reading_a_dtype_leaves_one_graph_and_a_use_in_it_is_refused():
    def compiled(model):
        torch.compiler.reset()
        regrad.apply(model, RULES["topk"], method="fused_cpu")
        return results(model, torch.compile(model, backend="aot_eager", fullgraph=True))

    found = compiled(Parent(lambda fc, x: fc(x.to(fc.weight.dtype))))
    torch.testing.assert_close(found, under(RULES["topk"], called))
    with pytest.raises(RuntimeError, match="never calls it"):
        compiled(Parent(READERS["linear"]))


def test_attention_under_torchs_pruning_is_refused_and_under_a_cached_parametrisation_is_not():
    attention, x = nn.MultiheadAttention(4, 1), torch.randn(3, 4)
    with regrad.apply(attention, RULES["round weight"]):
        wanted = attention(x, x, x)
        parametrize.register_parametrization(attention.out_proj, "weight", nn.Identity())
        with parametrize.cached():
            torch.testing.assert_close(attention(x, x, x), wanted)
        prune.identity(attention, "in_proj_weight")
        with pytest.raises(regrad.Unsupported, match="a hook sets its weight"):
            attention(x, x, x)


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


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, weight: 2 * weight)
    backward = staticmethod(lambda ctx, grad: grad)


def test_a_function_of_the_weight_does_not_lose_its_gradient():
    with pytest.raises(regrad.Unsupported, match=r"autograd\.Function"):
        under(RULES["topk"], lambda fc, x: fc(x) + F.linear(x, Doubled.apply(fc.weight)))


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


def attend(query, key, value, heads):
    split = (x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for x in (query, key, value))
    return F.scaled_dot_product_attention(*split).permute(2, 0, 1, 3).flatten(2)


def top_2(output):
    output.register_hook(lambda grad: oracle.top_k(nn.Linear(1, 1), grad, k=2))
    return output


@pytest.mark.parametrize("kind", ["self", "cross", "other width"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_top_k_on_attention_equals_attention_by_hand(kind, need_weights):
    width = 6 if kind == "other width" else 8
    attention = nn.MultiheadAttention(8, 2, kdim=width, vdim=width)
    twin, x = copy.deepcopy(attention), torch.randn(3, 2, 8)
    memory = x if kind == "self" else torch.randn(4, 2, width)
    with regrad.apply(attention, TopK(k=2)):
        attention(x, memory, memory, need_weights=need_weights)[0].sin().sum().backward()

    weight, bias = twin.in_proj_weight, twin.in_proj_bias
    if kind == "self":
        parts = top_2(F.linear(x, weight, bias)).chunk(3, -1)
    elif kind == "cross":
        pair = top_2(F.linear(memory, weight[8:], bias[8:])).chunk(2, -1)
        parts = top_2(F.linear(x, weight[:8], bias[:8])), *pair
    else:
        weights = twin.q_proj_weight, twin.k_proj_weight, twin.v_proj_weight
        parts = map(top_2, map(F.linear, (x, memory, memory), weights, bias.chunk(3)))
    top_2(twin.out_proj(attend(*parts, heads=2))).sin().sum().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (attention, twin)))


@pytest.mark.parametrize("rule", RULES)
def test_verify_on_a_decoder_layer(rule):
    model = nn.TransformerDecoderLayer(8, 2, 8, 0.0)
    report = regrad.verify(model, RULES[rule], (torch.randn(3, 2, 8), torch.randn(4, 2, 8)))
    assert report.ok and len(report.layers) == 6 and not report.bypassed, report


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layers", [None, nn.MultiheadAttention, "layers.1.*"])
def test_a_frozen_encoder_in_eval_mode_is_rounded(mode, layers):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    twin = copy.deepcopy(model.eval().requires_grad_(False))
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    wanted = {None: "", nn.MultiheadAttention: "self_attn", "layers.1.*": "layers.1."}[layers]
    for name, parameter in twin.named_parameters():
        if parameter.dim() == 2 and wanted in name:
            parameter.copy_(coarse(parameter))
    with regrad.apply(model, StraightThrough(coarse), layers), mode():
        found, true = (each(x, src_key_padding_mask=padding)[~padding] for each in (model, twin))
    torch.testing.assert_close(found, true)


def test_a_masked_in_projection_is_held():
    attention, x, mask = nn.MultiheadAttention(4, 1), torch.randn(3, 4), torch.rand(12, 4) < 0.5
    before, optimizer = attention.in_proj_weight.clone(), torch.optim.AdamW(attention.parameters())
    with regrad.apply(attention, Mask(mask, "weight_grad"), "in_proj"):
        attention(x, x, x)[0].sin().sum().backward()
        optimizer.step()
    assert torch.equal(attention.in_proj_weight != before, mask)


@pytest.mark.parametrize("version", ["ShiftedWindowAttention", "ShiftedWindowAttentionV2"])
@pytest.mark.parametrize("rule", ["topk", "sample", "pruned", "round weight", "mask dw"])
def test_swin(version, rule):
    from torchvision.models import swin_transformer

    block = getattr(swin_transformer, version)(8, [2, 2], [1, 1], 2)
    report = regrad.verify(block, RULES[rule], torch.randn(1, 4, 4, 8), ["qkv", "proj"])
    assert report.ok and len(report.layers) == 2, report


@pytest.mark.parametrize("rule", ["round weight", "round input", "pruned both"])
def test_a_product_and_then_its_bias_in_inference_mode(rule):
    model, twin, x = Parent(READERS["matmul"]), Parent(called), torch.randn(4, 6)
    with regrad.apply(model, RULES[rule]), regrad.apply(twin, RULES[rule]), torch.inference_mode():
        torch.testing.assert_close(model(x), twin(x))
