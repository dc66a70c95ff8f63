"""Int8 as a user meets it. `kernels/int8/` tests its codes and its kernel."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regrad
from int8_cases import gradients
from loop_cases import IN_8_BITS
from regrad import Int8
from regrad.testing import RuleContract
from regrad.testing.cases import make_case

each_method = pytest.mark.parametrize("method", IN_8_BITS)


class TestInt8(RuleContract):
    rule = Int8("both")
    layers = ("linear on sequences", "conv strided", "conv reflect", "conv unbatched", "conv1d")
    methods = IN_8_BITS

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
    def test_other_dtypes(self, dtype, method):
        refused = (dtype, method) == (torch.float64, "fused_cpu")
        with pytest.raises(regrad.Unsupported, match="float64") if refused else nullcontext():
            super().test_other_dtypes(dtype, method)


class OwnForward(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x).tanh()).relu_()


def saved_by(run):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = run()
    assert output.requires_grad
    return saved


@each_method
@pytest.mark.parametrize("case", ["linear", "conv"])
def test_the_mean_of_many_draws_nears_the_dense_gradient(method, case):
    layer, x, grad = make_case(case)
    dense = gradients(layer, x, grad)
    with regrad.apply(layer, Int8(), method=method):
        draws = [torch.stack(g) for g in zip(*(gradients(layer, x, grad) for _ in range(100)))]  # noqa: B905
    for found, wanted in zip(draws[:2], dense, strict=False):
        one, mean = (found[0] - wanted).norm(), (found.mean(0) - wanted).norm()
        assert 0 < one < 0.03 * wanted.norm()
        assert mean < 0.15 * one  # a tenth, without bias
    torch.testing.assert_close(draws[2][0], dense[2])


@each_method
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_only_both_passes_in_training_mode_change_the_output(method, layout):
    layer, x, _ = make_case("conv", layout)
    dense, state = layer(x), torch.get_rng_state()
    with regrad.apply(layer, Int8(), method=method) as handle:
        assert torch.equal(layer(x), dense)
        handle.rule = Int8("both")
        rounded = layer(x)
        assert 0 < (rounded - dense).norm() < 0.02 * dense.norm()
        assert rounded.stride() == dense.stride()
        with torch.no_grad():
            assert torch.equal(layer(x), rounded)
        assert torch.equal(copy.deepcopy(layer)(x), rounded)
        assert torch.equal(layer.eval()(x), dense)
    assert torch.equal(torch.get_rng_state(), state)


@each_method
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("sizes", [(4, 5, 3), (4, 5, 1), (4, 1, 3), (4, 5, 6)], ids=str)
def test_results_have_the_stock_layers_strides(method, layout, sizes):
    layer = nn.Conv2d(*sizes).to(memory_format=layout)
    x = torch.randn(2, 4, 6, 6).to(memory_format=layout)
    grad = torch.ones_like(dense := layer(x))
    with regrad.apply(layer, Int8("both"), method=method):
        found = layer(x), *gradients(layer, x, grad)
    wanted = dense, x, layer.weight, layer.bias
    assert [each.stride() for each in found] == [each.stride() for each in wanted]


@each_method
def test_attention_is_rounded_in_training_mode_alone(method):
    attention, x = nn.MultiheadAttention(32, 2), torch.randn(5, 3, 32)
    dense = attention(x, x, x)[0]
    report = regrad.verify(attention, Int8("both"), (x, x, x), method=method)
    assert report.ok and len(report.layers) == 2, report
    with regrad.apply(attention, Int8("both"), method=method):
        assert not torch.allclose(attention(x, x, x)[0], dense, atol=1e-5)
        torch.testing.assert_close(attention.eval()(x, x, x)[0], dense)
    report = regrad.verify(attention, Int8("both"), (x, x, x), method=method)
    assert report.ok and [check.method for check in report.layers] == ["exact"] * 2, report


@each_method
@pytest.mark.parametrize("case", ["linear", "conv"])
def test_in_eval_mode_both_passes_are_the_plain_layers(method, case):
    layer, x, grad = make_case(case)
    dense = gradients(layer.eval(), x, grad)
    with regrad.apply(layer, Int8("both"), method=method) as handle:
        assert handle.methods == {"": "exact"} and "in eval mode" in repr(handle)
        for each in layer, copy.deepcopy(layer):
            torch.testing.assert_close(gradients(each, x, grad), dense, rtol=0, atol=0)
        layer.train()
        assert handle.methods == {"": method}
        assert not torch.equal(gradients(layer, x, grad)[1], dense[1])
        handle.rule = Int8()
        assert not torch.equal(gradients(layer.eval(), x, grad)[1], dense[1])
        assert handle.methods == {"": method}
    for rules in Int8("both"), [(Int8("both"), ""), (regrad.Transform(lambda g, _: g), "")]:
        report = regrad.verify(layer, rules, x, method=method)
        assert report.ok and report.layers[0].method == "exact", report
        assert report.layers[0].relative_error == 0


@each_method
def test_a_subclass_runs_its_own_forward(method):
    report = regrad.verify(OwnForward(9, 7), Int8("both"), torch.randn(6, 9), method=method)
    assert report.ok, report


@each_method
def test_x_is_saved_in_8_bits_and_not_at_all_for_a_frozen_weight(method):
    layer, x = nn.Linear(64, 32), torch.randn(256, 64, requires_grad=True)
    with regrad.apply(layer, Int8(), method=method):
        sizes = [t.nbytes for t in saved_by(lambda: layer(x)) if t is not layer.weight]
        assert x.nbytes / 4 <= sum(sizes) < x.nbytes / 3.8
        layer.requires_grad_(False)
        assert [t.shape for t in saved_by(lambda: layer(x))] == [layer.weight.shape]
        assert regrad.verify(layer, Int8(), x, method=method).ok


@each_method
@pytest.mark.parametrize("passes", ["backward", "both"])
def test_layers_share_the_codes_of_one_input_until_it_changes(method, passes):
    layers, x = nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), torch.randn(2, 6, 8)

    def run():
        return layers[0](x) + layers[1](x) + layers[2](x.neg_())

    with regrad.apply(layers, Int8(passes), method=method):
        codes = [t for t in saved_by(run) if t.dtype == torch.int8]
    assert codes[0].data_ptr() == codes[1].data_ptr() != codes[2].data_ptr()


@each_method
@pytest.mark.parametrize("count", [1, 2])
def test_a_new_pass_sees_a_write_that_left_the_version_alone(method, count):
    layers, x = nn.ModuleList(nn.Linear(8, 8) for _ in range(count)), torch.ones(6, 8)
    with regrad.apply(layers, Int8(), method=method):
        earlier = [layer(x) for layer in layers]
        x.data.neg_()
        sum(layer(x) for layer in layers[::-1]).sum().backward()
    assert earlier[0].grad_fn.saved_tensors
    for layer in layers:
        torch.testing.assert_close(layer.weight.grad, torch.full((8, 8), -6.0), rtol=0.02, atol=0)


@each_method
def test_a_checkpoint_between_layers_that_share_an_input_changes_nothing(method):
    layers, x = nn.ModuleList(nn.Linear(8, 8) for _ in range(2)), torch.randn(6, 8)

    def weight_gradients(second):
        torch.manual_seed(1)
        output = layers[0](x) * second(x)
        return torch.autograd.grad(output.sum(), list(layers.parameters()))

    with regrad.apply(layers, Int8(), method=method):
        found = weight_gradients(lambda x: checkpoint(layers[1], x, use_reentrant=False))
        torch.testing.assert_close(found, weight_gradients(layers[1]), rtol=0, atol=0)


@each_method
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["x", "weight", "grad"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_is_not_finite_stays_visible(method, bad, where, dtype):
    layer, x, grad = (each.to(dtype) for each in make_case("conv"))
    {"x": x, "weight": layer.weight.data, "grad": grad}[where][1, 2, 1, 1] = bad
    dense = layer(x), *gradients(layer, x, grad)
    with regrad.apply(layer, Int8("both"), method=method):
        found = layer(x), *gradients(layer, x, grad)
    for ours, wanted in zip(found, dense, strict=True):
        assert not ours[~wanted.isfinite()].isfinite().any()
        assert ours.isfinite().all() == wanted.isfinite().all()


@each_method
@pytest.mark.parametrize("passes", ["backward", "both"])
def test_under_autocast_the_weight_gradient_is_never_rounded_to_bfloat16(method, passes):
    layer, x, grad = (each.bfloat16().float() for each in make_case("conv"))
    found = []
    with regrad.apply(layer, Int8(passes), method=method):
        for autocast in False, True:
            torch.manual_seed(1)
            with torch.autocast("cpu", enabled=autocast):
                found.append(gradients(layer, x, grad))
    (dx, dw, _), (cast_dx, cast_dw, _) = found
    assert torch.equal(cast_dx, dx.bfloat16().float()) and torch.equal(cast_dw, dw)


@each_method
def test_editing_rules_and_compression_act_around_it(method):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    x, grad, mask = torch.randn(16, 8), torch.randn(16, 8), torch.rand(8, 8) < 0.5
    with regrad.apply(model, Int8(), method=method):
        torch.manual_seed(1)
        alone = gradients(model, x, grad)
        with regrad.apply(model, regrad.Mask(mask, on="weight_grad"), "0"):
            torch.manual_seed(1)
            assert torch.equal(gradients(model, x, grad)[1], alone[1] * mask)
        with regrad.apply(model, regrad.CompressSaved(bits=8)):
            torch.testing.assert_close(gradients(model, x, grad), alone, rtol=0, atol=0.2)


@each_method
def test_an_empty_batch_and_a_wrong_input(method):
    layer = nn.Conv2d(4, 4, 3)
    with regrad.apply(layer, Int8("both"), method=method):
        layer(torch.zeros(0, 4, 5, 5)).sum().backward()
        assert not layer.weight.grad.any()
        for wrong in torch.zeros(1, 3, 5, 5), torch.zeros(1, 4, 2, 5):
            with pytest.raises(RuntimeError, match=r"channels|[Kk]ernel size"):
                layer(wrong)


def test_the_default_layers_are_the_wide_ungrouped_ones():
    convolutions = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 64, 1)
    model = nn.Sequential(*convolutions, nn.Linear(64, 64), nn.Linear(64, 10))
    with regrad.apply(model, Int8()) as handle:
        assert list(handle.methods) == ["2", "3"]
    with regrad.apply(model[:2], Int8()) as handle:
        assert handle.methods == {"0": "exact"}


def test_refusals():
    layer = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="unknown passes"):
        Int8("forward")
    with pytest.raises(regrad.Unsupported, match="takes Linear layers"):
        regrad.apply(nn.ReLU(), Int8(), "")
    with pytest.raises(regrad.Unsupported, match="grouped"):
        regrad.apply(nn.Conv2d(4, 4, 1, groups=2), Int8(), method="function")
    with pytest.raises(regrad.Unsupported, match="Int8 alone"):
        regrad.apply(layer, regrad.TopK(k=1), method="exact")
    with regrad.apply(layer, Int8(), method="function"):
        for rival in regrad.Sample(0.5), regrad.PrunedWeights(0.5):
            with pytest.raises(regrad.Unsupported, match="both Int8 and"):
                regrad.apply(layer, rival)
        with pytest.raises(regrad.Unsupported, match="batched gradients"):
            torch.autograd.functional.jacobian(layer, torch.randn(4), vectorize=True)


def test_stock_ops_refuse_to_round_at_random_in_a_cuda_graph(monkeypatch):
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    with regrad.apply(layer, Int8("both"), method="function"):
        output = layer(x)
        monkeypatch.setattr("regrad.methods.int8.is_capturing", lambda _: True)
        for captured in partial(layer, x), output.sum().backward:
            with pytest.raises(regrad.Unsupported, match="repeat one rounding"):
                captured()
        with torch.no_grad():  # it rounds to nearest
            assert torch.equal(layer(x), output)
