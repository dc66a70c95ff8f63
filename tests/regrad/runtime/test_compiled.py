"""The CPU kernel inside a compiled graph, against the same rule run eagerly by stock ops."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regrad
from regrad import Sample, TopK


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def network():
    conv = nn.Conv2d(2, 6, 3, padding="same", padding_mode="reflect")
    return nn.Sequential(conv, nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(150, 10))


def gradients(model, run, x):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    return torch.autograd.grad(run(x).float().square().sum(), [x, *model.parameters()])


def by_hooks(model, rule, x):
    with regrad.apply(model, rule, method="hooks"):
        return gradients(model, model, x)


@pytest.mark.parametrize(
    ("rule", "method", "backend"),
    [
        (TopK(keep=0.2), "fused_cpu", "inductor"),
        (TopK(k=3, scope="channel", dense_bias=True), "fused_select", "aot_eager"),
        (Sample(0.3, scope="position"), "fused_cpu", "aot_eager"),
        (Sample(variance=0.5, weight_keep=0.4), "fused_cpu", "aot_eager"),
    ],
)
def test_the_whole_model_is_one_graph(rule, method, backend):
    model = network()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    batches = [torch.randn(n, 2, 5, 5) for n in ((3,) if backend == "inductor" else (3, 4))]
    wanted = [by_hooks(model, rule, x) for x in batches]
    with regrad.apply(model, rule, method=method) as handle:
        torch.testing.assert_close([gradients(model, compiled, x) for x in batches], wanted)
        assert "never called" not in str(handle)


def test_the_graph_follows_a_swap_and_a_pause_and_refuses_float64():
    model, x = network(), torch.randn(3, 2, 5, 5)
    compiled = torch.compile(model, backend="aot_eager")
    wanted = [by_hooks(model, TopK(k=k), x) for k in (2, 5)]
    dense = gradients(model, model, x)
    with regrad.apply(model, TopK(k=2), method="fused_cpu") as handle:
        torch.testing.assert_close(gradients(model, compiled, x), wanted[0])
        handle.rule = TopK(k=5)
        torch.testing.assert_close(gradients(model, compiled, x), wanted[1])
        handle.pause()
        torch.testing.assert_close(gradients(model, compiled, x), dense)
        handle.resume()
        with pytest.raises(regrad.Unsupported, match="float64"):
            gradients(model.double(), compiled, x.double())


def test_a_first_call_inside_a_checkpoint():
    model, x = network(), torch.randn(3, 2, 5, 5)
    wanted = by_hooks(model, TopK(k=2), x)
    run = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    with regrad.apply(model, TopK(k=2), method="fused_cpu"):
        torch.testing.assert_close(gradients(model, run, x), wanted)


def test_autocast_inside_the_graph():
    model, x = network(), torch.randn(3, 2, 5, 5)
    run = torch.autocast("cpu", torch.bfloat16)(lambda x: model(x))
    with regrad.apply(model, TopK(keep=0.2), method="fused_cpu"):
        found = gradients(model, torch.compile(run, backend="aot_eager", fullgraph=True), x)
        torch.testing.assert_close(found, gradients(model, run, x))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_second_derivative_is_an_error(backend):
    layer, x = nn.Linear(4, 10), torch.randn(3, 4, requires_grad=True)
    with regrad.apply(layer, TopK(k=2), method="fused_cpu"):
        loss = torch.compile(lambda x: layer(x).square().sum(), backend=backend)(x)
    with pytest.raises((RuntimeError, regrad.Unsupported), match=r"double backward|create_graph"):
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (slope * x).sum().backward()
