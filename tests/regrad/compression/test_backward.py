"""The backward passes that hold less than the stock ones."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import regrad
from regrad.compression import backward, convolution, packed, pointwise
from regrad_bench.measure.memory import footprint
from regrad_bench.tasks.classification import ImageBatch
from saving import Code, step


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_peak_of_a_stem_is_two_activations_where_unpacking_whole_needs_three(
    monkeypatch, layout
):
    monkeypatch.setattr(packed, "CPU_SLICE", 2**14)
    stem = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(memory_format=layout)
    batch = ImageBatch(torch.randn(32, 1, 32, 32).to(memory_format=layout), torch.arange(32) % 16)
    activation = 16 * batch.images.nbytes
    with regrad.apply(model, regrad.CompressSaved(bits=4)):
        assert footprint(model, batch).peak_bytes < 2.5 * activation


def two_convolutions(x, first, second):
    x = x.relu()
    return first(x)[..., ::2, ::2], second(x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("unused", [False, True])
@pytest.mark.parametrize(("kernel", "size"), [(3, 8), (3, 24), (1, 24)])
def test_two_convolutions_on_one_input_never_hold_two_gradients_of_it(
    monkeypatch, layout, unused, kernel, size
):
    monkeypatch.setattr(packed, "CPU_SLICE", 2**11)
    model = Code(
        two_convolutions, nn.Conv2d(8, 2, kernel, padding=kernel // 2), nn.Conv2d(8, 2, 1, 2)
    )
    x, written = torch.randn(17, 8, size, size).to(memory_format=layout), []
    write_out = convolution.DeferredGradient.write_out
    monkeypatch.setattr(
        convolution.DeferredGradient, "write_out", lambda lazy: written.append(1) or write_out(lazy)
    )
    run = (lambda x: model(x)[0]) if unused else (lambda x: sum(model(x)))
    dense = step(model, x, run=run)
    for layer in model.layers:  # as an optimizer that steps in backward does
        layer.weight.register_post_accumulate_grad_hook(lambda w: (w.data.neg_(), None)[1])
    with regrad.apply(model, regrad.CompressSaved(bits=8)):
        found = step(model, x, run=run)
    assert len(written) == 1
    torch.testing.assert_close(found[1], dense[1])
    assert (found[2] - dense[2]).norm() < 0.02 * dense[2].norm()


def test_a_convolution_that_widens_its_input_takes_slices_as_small_as_its_gradient_needs(
    monkeypatch,
):
    monkeypatch.setattr(packed, "CPU_SLICE", 2**15)
    model = nn.Sequential(nn.Conv2d(16, 64, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    batch = ImageBatch(torch.randn(8, 16, 32, 16), torch.arange(8))
    calls, op = [], torch.ops.aten.convolution_backward.default

    def watched(grad, *rest):
        calls.append(grad.numel())
        return op(grad, *rest)

    monkeypatch.setitem(
        backward._IN_SLICES, op, lambda _, *args: convolution.convolution_backward(watched, *args)
    )
    with regrad.apply(model, regrad.CompressSaved(bits=4)):
        batch.loss_of(model).backward()
    assert calls == [2**15] * 8


needs_avx = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="the kernel is for x86"
)
POINTWISE = {
    "plain": (lambda: nn.Conv2d(8, 20, 1, bias=False), (13, 11)),
    "strided": (lambda: nn.Conv2d(8, 3, 1, (2, 3)), (25, 34)),
    "frozen": (lambda: nn.Conv2d(8, 20, 1).requires_grad_(False), (13, 11)),
    "1d": (lambda: nn.Conv1d(8, 20, 1, 2, dilation=2), (301,)),
    "3d": (lambda: nn.Conv3d(8, 20, 1, (1, 2, 1)), (5, 11, 7)),
}
NOT_POINTWISE = {
    "padded": (lambda: nn.Conv2d(8, 20, 1, padding=1), (13, 11)),
    "grouped": (lambda: nn.Conv2d(8, 20, 1, groups=2), (13, 11)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 8, 1), (13, 11)),
}


@needs_avx
@pytest.mark.parametrize("name", [*POINTWISE, *NOT_POINTWISE])
def test_a_pointwise_convolution_has_the_stock_ops_gradients(monkeypatch, name):
    monkeypatch.setattr(packed, "CPU_SLICE", 2**12)
    (build, size), calls, own = (POINTWISE | NOT_POINTWISE)[name], [], pointwise.backward
    monkeypatch.setattr(pointwise, "backward", lambda *args: calls.append(1) or own(*args))
    model, x = build(), torch.randn(11, 8, *size)
    with regrad.apply(model, regrad.CompressSaved(bits=4)):
        found = step(model, x)
        monkeypatch.setattr(pointwise, "suits", lambda *_: False)
        torch.testing.assert_close(found, step(model, x), rtol=1e-4, atol=1e-3)
    assert len(calls) == (name in POINTWISE)


CLASSES, LABELS = 2048, torch.tensor([3, -100, 2047, 0] * 8)
LOSSES = {
    "mean": {},
    "sum": {"reduction": "sum"},
    "each": {"reduction": "none"},
    "weighted": {"weight": torch.linspace(0.5, 2, CLASSES)},
    "smoothed": {"label_smoothing": 0.1},
}


@pytest.mark.parametrize("settings", LOSSES.values(), ids=LOSSES)
def test_cross_entropy_over_many_classes_has_the_dense_gradient(settings):
    model, x = Code(partial(F.cross_entropy, target=LABELS, **settings)), torch.randn(32, CLASSES)
    dense = step(model, x)
    with regrad.apply(model, regrad.CompressSaved()):
        torch.testing.assert_close(step(model, x), dense, rtol=1e-5, atol=1e-9)
    report = regrad.verify(model, regrad.CompressSaved(), x.requires_grad_())
    assert report.ok and [op.op for op in report.ops] == ["NllLoss"]


def test_a_hook_may_change_the_gradient_of_the_log_probabilities_in_place():
    def triple(grad):
        assert grad.numpy().shape == (32, CLASSES) and "0." in repr(grad)
        grad.mul_(3)

    def forward(x):
        log_p = x.log_softmax(1)
        log_p.register_hook(triple)
        return F.nll_loss(log_p, LABELS)

    model, x = Code(forward), torch.randn(32, CLASSES)
    dense = step(model, x)
    with regrad.apply(model, regrad.CompressSaved()):
        torch.testing.assert_close(step(model, x), dense)


class OwnLoss(ImageBatch):
    def loss_of(self, model):
        return model(self.images)


def test_that_loss_holds_two_tensors_of_the_size_of_the_logits_where_dense_holds_three():
    model = Code(lambda x, head: F.cross_entropy(head(x), LABELS), nn.Linear(1, CLASSES))
    batch, logits = OwnLoss(torch.randn(32, 1), LABELS), 4 * 32 * CLASSES
    assert footprint(model, batch).peak_bytes > 3 * logits
    with regrad.apply(model, regrad.CompressSaved()):
        assert footprint(model, batch).peak_bytes < 2.2 * logits


@pytest.mark.parametrize("reentrant", [True, False])
def test_it_lowers_the_peak_of_a_model_that_is_checkpointed(monkeypatch, reentrant):
    def forward(x, first, *blocks):
        x = first(x)
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    monkeypatch.setattr(packed, "CPU_SLICE", 2**12)
    blocks = [nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(16, 16), nn.GELU())))] * 2
    model = Code(forward, nn.Linear(16, 16), *blocks)
    batch = ImageBatch(torch.randn(1024, 16), torch.arange(1024) % 16)
    alone = footprint(model, batch).peak_bytes
    with regrad.apply(model, regrad.CompressSaved(bits=4)):
        assert footprint(model, batch).peak_bytes < alone / 2
