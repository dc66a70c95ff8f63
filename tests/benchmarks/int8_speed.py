"""Time Int8 beside dense autograd in channels-last, in turns: `python int8_speed.py --help`.

The limits in `methods/int8_ranking.py` come from its layers.
"""

import copy
import statistics
import time
from functools import partial

import click
import torch
import torchvision
from torch import nn

import regrad
from regrad.kernels.int8 import cpu


def cifar_resnet18():
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model


class Dinov2Small(nn.Module):
    def __init__(self):
        from transformers import Dinov2Config, Dinov2Model

        super().__init__()
        self.body = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=70))

    def forward(self, x):
        return self.body(x).pooler_output


def vgg11_bn():
    return nn.Sequential(torchvision.models.vgg11_bn().features, nn.Flatten(), nn.Linear(512, 10))


MODELS = {
    "resnet18-32": (cifar_resnet18, (64, 3, 32, 32)),
    "resnet18-64": (partial(torchvision.models.resnet18, num_classes=10), (64, 3, 64, 64)),
    "vgg11": (vgg11_bn, (64, 3, 32, 32)),
    "dinov2": (Dinov2Small, (64, 3, 70, 70)),
    "resnet50": (torchvision.models.resnet50, (16, 3, 224, 224)),
    "mobilenet_v2": (torchvision.models.mobilenet_v2, (16, 3, 224, 224)),
}


def case(name):
    """A model and its input's shape. A lone layer is forced onto the kernel."""
    if name in MODELS:
        build, shape = MODELS[name]
        return build(), shape, "auto"
    batch, inputs, outputs, *window = map(int, name.split(","))
    if not window:
        return nn.Linear(inputs, outputs), (batch, inputs), "fused_cpu"
    side, size, stride = window
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return layer, (batch, inputs, side, side), "fused_cpu"


def step(model, x, grad, optimizer, clock):
    """The seconds of the forward pass, the backward pass and the whole step."""
    model.zero_grad()
    x.grad = None
    start = clock()
    output = model(x)
    middle = clock()
    output.backward(grad)
    end = clock()
    if optimizer:
        optimizer.step()
    return middle - start, end - middle, clock() - start


@click.command()
@click.argument("names", nargs=-1, required=True)
@click.option("--rounds", default=7)
@click.option("--threads", default=1)
@click.option("--cpu-time", is_flag=True, help="For one thread on a busy machine.")
def main(names, rounds, threads, cpu_time):
    """NAMES are models, Linear layers ROWS,IN,OUT, or convolutions BATCH,IN,OUT,SIDE,SIZE,STRIDE.

    The models are resnet18-32, resnet18-64, vgg11, dinov2, resnet50 and mobilenet_v2.
    """
    torch.set_num_threads(threads)
    clock = time.process_time if cpu_time else time.perf_counter
    print(f"{cpu.isa()}, {threads} thread(s); medians of {rounds} rounds")
    print(f"{'':24}{'dense, ms':>18}{'Int8()':>18}{'Int8(both)':>18}")
    print(f"{'':24}{'  forward backward'}{' backward     step'}{'  forward     step'}")
    for name in names:
        dense, shape, method = case(name)
        dense, x = dense.to(memory_format=torch.channels_last), torch.randn(shape)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(name not in MODELS)
        with torch.no_grad():
            grad = torch.randn_like(dense(x))
        steps = []
        for rule in None, regrad.Int8(), regrad.Int8("both"):
            model = copy.deepcopy(dense)
            if rule:
                regrad.apply(model, rule, method=method)
            optimizer = torch.optim.SGD(model.parameters(), 1e-7, 0.9) if name in MODELS else None
            steps.append(partial(step, model, x, grad, optimizer, clock))
        times = torch.tensor([[each() for each in steps] for _ in range(rounds + 1)])[1:]
        figures = [f"{1e3 * statistics.median(times[:, 0, i].tolist()):9.1f}" for i in (0, 1)]
        ratios = (times[:, :1] / times).quantile(0.5, dim=0)
        figures += [f"{ratios[at]:8.2f}×" for at in ((1, 1), (1, 2), (2, 0), (2, 2))]
        print(f"{name:24}{''.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
