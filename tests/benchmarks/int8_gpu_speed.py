"""Time Int8 on a GPU beside bfloat16 cuBLAS and torchao: `python int8_gpu_speed.py --help`."""

import copy
import statistics
from functools import partial
from importlib.util import find_spec

import click
import torch
import triton
from torch import nn

import regrad
from regrad.kernels.int8.cuda import product
from regrad_bench.measure.timing import Stopwatch, median_with_interval, time_pairs

OTHER_TILES = [(128, 128, 4, 2), (128, 128, 4, 4), (128, 64, 4, 4), (256, 128, 8, 3)]


def with_regrad(layer, passes):
    regrad.apply(layer, regrad.Int8(passes), method="fused_cuda")
    return layer


def with_torchao(layer, passes):
    """It rounds to nearest, with one scale for a whole sum, and counts on being compiled."""
    from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig
    from torchao.quantization import quantize_

    model = nn.Sequential(layer)
    # In torchao 0.18 the default, a tensor subclass, runs the float product without a word.
    quantize_(model, Int8MixedPrecisionTrainingConfig(output=passes == "both", module_swap=True))
    return torch.compile(model, dynamic=False)


def step(model, x, grad):
    """The seconds of the backward pass, and of both passes."""
    model.zero_grad()
    x.grad = None
    watch = Stopwatch(x.device)
    output = model(x)
    watch.lap()
    output.backward(grad)
    watch.lap()
    forward, backward = watch.seconds()
    return backward, forward + backward


def gradients(model, x, grad):
    step(model, x, grad)
    return x.grad.float(), next(model.parameters()).grad.float()


def row(name, model, dense, x, grad, pairs):
    both = zip(gradients(model, x, grad), gradients(dense, x, grad), strict=True)
    errors = [f"{(ours - true).norm() / true.norm():9.2%}" for ours, true in both]
    times = time_pairs(partial(step, dense, x, grad), partial(step, model, x, grad), pairs, 0)
    figures = []
    for part in 0, 1:
        ratio, low, high = median_with_interval([a[part] / b[part] for a, b in times])
        milliseconds = 1e3 * statistics.median(ours[part] for _, ours in times)
        figures.append(f"{milliseconds:9.2f} ms {ratio:.2f}× ({low:.2f} to {high:.2f})")
    print(f"{name:26}", *figures, *errors, flush=True)


@click.command()
@click.option("--width", default=8192)
@click.option("--batch", default=8192)
@click.option("--pairs", default=50)
def main(width, batch, pairs):
    """Speed-ups over dense on one Linear layer, with 95% intervals, and each gradient's error.

    Further rows try other tiles (rows, columns, warps, stages) for `product.TILE`.
    """
    if not torch.cuda.is_available():
        raise click.ClickException("torch sees no CUDA GPU")
    placement = {"device": "cuda", "dtype": torch.bfloat16}
    dense = nn.Linear(width, width, bias=False, **placement)
    x, grad = (torch.randn(batch, width, **placement) for _ in range(2))
    timed = partial(row, dense=dense, x=x.requires_grad_(), grad=grad, pairs=pairs)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"{'':26} {'backward':>33} {'forward and backward':>33} {'dL/dx':>9} {'dL/dW':>9}")
    timed("cuBLAS", copy.deepcopy(dense))
    for passes in "backward", "both":
        timed(f"regrad, {passes}", with_regrad(copy.deepcopy(dense), passes))
    for tile in OTHER_TILES:
        product.TILE = product.ProductTile(*tile)
        try:
            timed(f"regrad, {tile}", with_regrad(copy.deepcopy(dense), "backward"))
        except triton.OutOfResources as error:
            print(f"regrad, {tile}: {error}")
    if not find_spec("torchao"):
        raise click.ClickException("the comparison needs torchao (pip install torchao)")
    for passes in "backward", "both":
        timed(f"torchao, {passes}", with_torchao(copy.deepcopy(dense), passes))


if __name__ == "__main__":
    main()
