"""Time Int8 in turns with dense autograd: `python int8_speed.py --help`.

The limits in `methods/int8_ranking.py` come from its layers.
"""

import copy
import time
from functools import partial

import click
import torch
import torchvision
from tabulate import tabulate
from torch import nn

import regrad
from regrad.kernels.int8 import cpu
from regrad_bench.execution.environment import describe_environment
from regrad_bench.measure.timing import median_with_interval

WARM_UP = 1


def cifar_resnet18():
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model


class Dinov2Small(nn.Module):
    def __init__(self):
        from transformers import Dinov2Config, Dinov2Model

        super().__init__()
        self.body = Dinov2Model(
            Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
        )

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
@click.option("--rounds", default=9)
@click.option("--threads", default=1)
@click.option("--cpu-time", is_flag=True, help="For one thread on a busy machine.")
def main(names, rounds, threads, cpu_time):
    """NAMES are models, Linear layers ROWS,IN,OUT, or convolutions BATCH,IN,OUT,SIDE,SIZE,STRIDE.

    The models are resnet18-32, resnet18-64, vgg11, dinov2, resnet50 and mobilenet_v2.
    """
    torch.set_num_threads(threads)
    clock = time.process_time if cpu_time else time.perf_counter
    machine = describe_environment("", threads)
    print(f"{machine.cpu}, {cpu.isa()}, {threads} thread(s), torch {torch.__version__}")
    print(f"Commit {machine.commit}{', changed' if machine.dirty else ''}")
    print(f"Medians of {rounds} rounds, with 95% intervals. Int8 runs in channels_last.")
    headers = "", "dense's faster layout", "its step, ms", "backward", "step", "step, both passes"
    print(tabulate([row(name, rounds, clock) for name in names], headers))


def row(name, rounds, clock):
    dense, shape, method = case(name)
    x = torch.randn(shape)
    with torch.no_grad():
        grad = torch.randn_like(dense(x))

    def timed_step(layout, rule=None):
        model = copy.deepcopy(dense).to(memory_format=layout)
        if rule:
            regrad.apply(model, rule, method=method)
        own, own_grad = (t.clone(memory_format=layout) if t.ndim == 4 else t for t in (x, grad))
        optimizer = torch.optim.SGD(model.parameters(), 0, 0.9) if name in MODELS else None
        own = own.detach().requires_grad_(name not in MODELS)
        return partial(step, model, own, own_grad, optimizer, clock)

    layouts = torch.channels_last, torch.contiguous_format
    steps = [timed_step(layout) for layout in layouts]
    steps += [timed_step(layouts[0], regrad.Int8(passes)) for passes in ("backward", "both")]
    times = torch.empty(WARM_UP + rounds, len(steps), 3)
    for number, each in enumerate(times):
        for at in range(len(steps))[:: -1 if number % 2 else 1]:  # so that drift cancels
            each[at] = torch.tensor(steps[at]())
    times = times[WARM_UP:]
    seconds, faster = times[:, :2, 2].quantile(0.5, dim=0).min(0)
    ratios = times[:, faster, None] / times
    speedups = (median_with_interval(ratios[:, *at].tolist()) for at in ((2, 1), (2, 2), (3, 2)))
    layout = str(layouts[faster]).removeprefix("torch.")
    return (
        name,
        layout,
        round(1e3 * seconds.item()),
        *("{:.2f}× ({:.2f}–{:.2f})".format(*s) for s in speedups),
    )


if __name__ == "__main__":
    main()
