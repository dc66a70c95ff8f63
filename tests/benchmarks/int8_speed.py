"""Time Int8 in turns with dense autograd: `python int8_speed.py --help`.

The limits in `methods/int8_ranking.py` come from its layers.
"""

import copy
import time
from functools import partial

import click
import torch
import torchvision
from machine import print_machine
from tabulate import tabulate
from torch import nn

import regrad
from regrad.kernels.int8 import cpu
from regrad_bench.measure.memory import footprint
from regrad_bench.measure.timing import median_with_interval
from regrad_bench.tasks.workload import Batch

WARM_UP = 1
FEWEST_ROUNDS = 6  # that give a median a 95% interval
BACKWARD, STEP = range(2)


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


class Trial(Batch):
    """One way to train a copy of the model."""

    def __init__(self, dense, x, grad, layout, autocast, whole_model):
        self.model, self.autocast = copy.deepcopy(dense).to(memory_format=layout), autocast
        self.layout = str(layout).removeprefix("torch.")
        # A lone layer gets what the layers around it would hand over.
        dtype = torch.bfloat16 if autocast and not whole_model else torch.float32
        self.x, self.grad = (
            t.to(dtype, copy=True, memory_format=layout if t.ndim == 4 else torch.preserve_format)
            for t in (x, grad)
        )
        self.x.requires_grad_(not whole_model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0, 0.9) if whole_model else None

    @property
    def inputs(self):
        return (self.x,)

    def forward(self, model, x):
        with torch.autocast("cpu", torch.bfloat16, self.autocast):
            return model(x)

    def loss(self, output):
        return (output * self.grad).sum()

    def step(self, clock):
        """The seconds of the backward pass and of the whole step."""
        self.model.zero_grad()
        self.x.grad = None
        start = clock()
        output = self.forward(self.model, self.x)
        middle = clock()
        output.backward(self.grad)
        end = clock()
        if self.optimizer:
            self.optimizer.step()
        return end - middle, clock() - start

    def peak_bytes(self):
        return footprint(self.model, self).peak_bytes


@click.command()
@click.argument("names", nargs=-1, required=True)
@click.option("--rounds", default=9, type=click.IntRange(FEWEST_ROUNDS))
@click.option("--threads", default=1, type=click.IntRange(1))
@click.option("--autocast", is_flag=True, help="Run dense and Int8 under bfloat16 autocast.")
@click.option("--cpu-time", is_flag=True, help="For one thread on a busy machine.")
def main(names, rounds, threads, autocast, cpu_time):
    """NAMES are models, Linear layers ROWS,IN,OUT, or convolutions BATCH,IN,OUT,SIDE,SIZE,STRIDE.

    The models are resnet18-32, resnet18-64, vgg11, dinov2, resnet50 and mobilenet_v2.
    """
    torch.set_num_threads(threads)
    clock = time.process_time if cpu_time else time.perf_counter
    print_machine(cpu.isa())
    print(f"Dense and Int8 {'under bfloat16 autocast' if autocast else 'in float32'}.")
    print(f"Medians of {rounds} rounds, with 95% intervals. Int8 runs in channels_last.")
    print("A peak is the most that the two passes allocate.")
    print(tabulate([row(name, rounds, autocast, clock) for name in names], "keys"))


def row(name, rounds, autocast, clock):
    model, shape, method = case(name)
    x = torch.randn(shape)
    with torch.no_grad():
        trial = partial(Trial, model, x, torch.randn_like(model(x)), whole_model=name in MODELS)
    layouts = torch.channels_last, torch.contiguous_format
    denses = [trial(layout, autocast) for layout in layouts]
    in_float32 = [trial(layout, False) for layout in layouts if autocast]
    backward, both = (trial(torch.channels_last, autocast) for _ in range(2))
    regrad.apply(backward.model, regrad.Int8(), method=method)
    regrad.apply(both.model, regrad.Int8("both"), method=method)
    times = times_in_turns([*in_float32, *denses, backward, both], rounds, clock)

    def median_step(trial):
        return times[trial][:, STEP].quantile(0.5).item()

    def speedup(slow, fast, part):
        ratios = (times[slow] / times[fast])[:, part].tolist()
        return "{:.2f}× ({:.2f}–{:.2f})".format(*median_with_interval(ratios))

    dense = min(denses, key=median_step)
    peak = dense.peak_bytes()
    cells = {
        "": name,
        "dense's faster layout": dense.layout,
        "its step, ms": round(1e3 * median_step(dense)),
        "its peak, MiB": round(peak / 2**20),
        "backward": speedup(dense, backward, BACKWARD),
        "step": speedup(dense, backward, STEP),
        "step, both passes": speedup(dense, both, STEP),
        "peak": f"{backward.peak_bytes() / peak:.0%}",
        "peak, both passes": f"{both.peak_bytes() / peak:.0%}",
    }
    if autocast:
        cells["dense's step over float32"] = speedup(min(in_float32, key=median_step), dense, STEP)
    return cells


def times_in_turns(trials, rounds, clock):
    """For each trial, a row for each round."""
    times = {trial: [] for trial in trials}
    for number in range(WARM_UP + rounds):
        for trial in trials[:: -1 if number % 2 else 1]:  # so that drift cancels
            times[trial].append(trial.step(clock))
    return {trial: torch.tensor(each[WARM_UP:]) for trial, each in times.items()}


if __name__ == "__main__":
    main()
