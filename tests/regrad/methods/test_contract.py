"""Every rule × method × layer, in both layouts: equal to float64 dense autograd, or refused."""

import pytest
import torch
from torch import nn

import oracle
import regrad
from regrad import PrunedWeights, Sample, TopK

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*scope='map'")

IMAGES = (3, 6, 9, 8)
# The layers that the sparse kernel takes, and the rest.
PLAIN = {
    "linear": (lambda: nn.Linear(20, 13), (5, 20)),
    "linear square": (lambda: nn.Linear(8, 8), (8, 8)),
    "linear on sequences": (lambda: nn.Linear(20, 13), (2, 3, 20)),
    "linear on a vector": (lambda: nn.Linear(20, 13, bias=False), (20,)),
    "conv": (lambda: nn.Conv2d(6, 10, 3, padding=1), IMAGES),
    "conv wide": (lambda: nn.Conv2d(40, 35, 3, padding=1, bias=False), (2, 40, 12, 12)),
    "conv 1x1": (lambda: nn.Conv2d(6, 10, 1, stride=2), IMAGES),
    "conv strided": (lambda: nn.Conv2d(6, 10, (5, 2), (2, 3), (3, 0)), IMAGES),
    "conv dilated": (lambda: nn.Conv2d(6, 10, 3, dilation=2, padding="valid"), IMAGES),
    "conv same": (lambda: nn.Conv2d(6, 10, (4, 3), padding="same"), IMAGES),
    "conv reflect": (lambda: nn.Conv2d(6, 10, 3, padding=1, padding_mode="reflect"), IMAGES),
    "conv circular": (lambda: nn.Conv2d(6, 10, 3, padding=2, padding_mode="circular"), IMAGES),
    "conv unbatched": (lambda: nn.Conv2d(6, 10, 3), IMAGES[1:]),
}
OTHER = {
    "grouped": (lambda: nn.Conv2d(6, 12, 3, groups=3), IMAGES),
    "depthwise": (lambda: nn.Conv2d(6, 6, 3, 2, 1, groups=6), IMAGES),
    "conv1d": (lambda: nn.Conv1d(6, 10, 4, padding="same"), (3, 6, 17)),
    "conv3d": (lambda: nn.Conv3d(4, 6, 2, stride=(1, 2, 1)), (2, 4, 4, 5, 3)),
    "transposed1d": (lambda: nn.ConvTranspose1d(6, 10, 3, dilation=2), (3, 6, 7)),
    "transposed2d": (lambda: nn.ConvTranspose2d(6, 10, 3, 2, 1, 1), IMAGES),
    "transposed grouped": (lambda: nn.ConvTranspose2d(6, 12, 2, 2, groups=3), IMAGES),
    "transposed3d": (lambda: nn.ConvTranspose3d(4, 6, 2), (2, 4, 3, 3, 3)),
}
RULES = {
    "example": TopK(keep=0.2),
    "map": TopK(keep=0.2, scope="map"),
    "channel": TopK(keep=0.4, scope="channel"),
    "one channel, dense bias": TopK(k=1, scope="channel", dense_bias=True),
    "count, dense bias": TopK(k=3, dense_bias=True),
    "everything": TopK(keep=1),
    "sample": Sample(0.3),
    "sample by variance": Sample(variance=0.5, weight_keep=0.6),
    "sample positions": Sample(0.5, 0.3, scope="position"),
    "pruned backward": PrunedWeights(0.6),
    "pruned both": PrunedWeights(0.6, scope="layer", passes="both"),
}
GRADIENT_METHODS = ["hooks", "function", "fused_cpu", "fused_select", "fused_cuda"]


def is_supported(rule, method, layer):
    if isinstance(rule, PrunedWeights):
        return method in ("hooks", "function", "saved_tensors", "auto")
    takes = {
        "saved_tensors": [],
        "fused_cpu": [*PLAIN, "grouped", "depthwise"],
        "fused_cuda": PLAIN,
    }
    return layer in takes.get(method, PLAIN | OTHER)


@pytest.fixture
def device(method, request, monkeypatch):
    """Where the method runs. The expected gradients, and a Sample's draw, are made on the CPU."""
    if method != "fused_cuda":
        return torch.device("cpu")
    draw = Sample.draw

    def draw_on_the_cpu(rule, grad):
        starts, examples = draw(rule, grad.cpu())
        return starts.to(grad.device), examples

    monkeypatch.setattr(Sample, "draw", draw_on_the_cpu)
    device = request.getfixturevalue("triton_device")
    if device.type == "cpu":  # the interpreter pays by the tile; the kernels' tests use small ones
        monkeypatch.setattr("regrad.kernels.cuda.tiles.SIDE", 512)
        monkeypatch.setattr("regrad.kernels.cuda.tiles.DEPTH_BYTES", 4096)
    return device


def gradients_on(device, layer, x, grad):
    found = oracle.gradients(layer, x.to(device), grad.to(device))
    return {name: gradient.cpu() for name, gradient in found.items()}


def sampled(rule, layer, grad):
    """The masks that the next draw will give in any method, with the oracle's probabilities."""
    batch = oracle.as_batch(layer, grad)
    with torch.random.fork_rng([]):
        selection = rule.select(batch)
    for pick, budget in zip(selection, rule.budgets, strict=True):
        p = oracle.sample_probabilities(batch, rule.scope, *budget)
        yield (batch / p).where(pick.mask, 0).reshape(grad.shape)


def expected(rule, layer, x, grad):
    dense = oracle.dense_gradients(layer, x, grad)
    if isinstance(rule, PrunedWeights):
        mask = oracle.weights_that_stay(layer.weight, rule.ratio)
        dense["input"] = oracle.dense_gradients(layer, x, grad, mask)["input"]
        return dense | {"weight": dense["weight"] * (mask if rule.passes == "both" else 1)}
    if isinstance(rule, Sample):
        for_input, for_weight = sampled(rule, layer, grad)
        dense["input"] = oracle.dense_gradients(layer, x, for_input)["input"]
        return dense | {"weight": oracle.dense_gradients(layer, x, for_weight)["weight"]}
    kept = oracle.top_k(layer, grad, rule.scope, keep=rule.keep, k=rule.k)
    sparse = oracle.dense_gradients(layer, x, kept)
    return sparse | ({"bias": dense["bias"]} if rule.dense_bias and "bias" in dense else {})


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("name", PLAIN | OTHER)
@pytest.mark.parametrize("method", regrad.method_names())
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_method_computes_the_rule(rule, method, name, layout, device):
    build, shape = (PLAIN | OTHER)[name]
    layer, x = build(), layout(torch.randn(shape))
    layer.weight.data = layout(layer.weight.data)
    if not is_supported(rule, method, name):
        with pytest.raises(regrad.Unsupported, match=f"{method} cannot do"):
            regrad.apply(layer, rule, method=method)
        return
    output = layer(x)
    grad = layout(torch.randn(output.shape))
    wanted = expected(rule, layer, x, grad)
    with regrad.apply(layer.to(device), rule, method=method) as handle:
        oracle.assert_gradients(gradients_on(device, layer, x, grad), wanted)
        assert method in ("auto", handle.methods[""])
        if getattr(rule, "passes", None) != "both":
            found = layer(x.to(device))
            handle.pause()
            stock = output if device.type == "cpu" else layer(x.to(device))
            torch.testing.assert_close(found, stock, rtol=1e-6, atol=1e-6)
    if method == "auto":
        assert regrad.verify(layer, rule, x.requires_grad_()).ok


@pytest.mark.parametrize("method", GRADIENT_METHODS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1.6e-2), (torch.float16, 2e-3)])
def test_half_precision(method, dtype, tolerance, device):
    layer, x = nn.Conv2d(6, 10, 3).to(dtype), torch.randn(IMAGES, dtype=dtype)
    grad, rule = torch.randn_like(layer(x)), RULES["example"]
    if (method, dtype, device.type) == ("fused_cuda", torch.bfloat16, "cpu"):
        with pytest.raises(regrad.Unsupported, match="interpreter multiplies bfloat16"):
            regrad.apply(layer, rule, method=method)
        return
    wanted = expected(rule, layer, x, grad)
    with regrad.apply(layer.to(device), rule, method=method):
        found = gradients_on(device, layer, x, grad)
    assert {gradient.dtype for gradient in found.values()} == {dtype}
    oracle.assert_gradients(found, wanted, tolerance)


@pytest.mark.parametrize("method", GRADIENT_METHODS)
@pytest.mark.parametrize("scope", ["example", "map", "channel"])
def test_an_empty_batch_gives_zero_gradients(method, scope, device):
    layer = nn.Conv2d(2, 3, 3, device=device)
    with regrad.apply(layer, TopK(keep=0.5, scope=scope), method=method):
        layer(torch.randn(0, 2, 5, 5, device=device)).sum().backward()
    assert not layer.weight.grad.any()


@pytest.mark.parametrize("method", [*GRADIENT_METHODS, "auto"])
def test_topk_composes_with_pruned_weights(method, device):
    layer, x = nn.Conv2d(6, 10, 3), torch.randn(IMAGES)
    grad = torch.randn_like(layer(x))
    wanted = expected(RULES["pruned backward"], layer, x, oracle.top_k(layer, grad, keep=0.2))
    alone = expected(RULES["example"], layer, x, grad)
    with regrad.apply(layer.to(device), RULES["example"], method=method):
        with regrad.apply(layer, RULES["pruned backward"]):
            oracle.assert_gradients(gradients_on(device, layer, x, grad), wanted)
        oracle.assert_gradients(gradients_on(device, layer, x, grad), alone)
