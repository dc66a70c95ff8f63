"""How near `prune_filters` comes to a budget, by measurements of this script's own.

    python tests/benchmarks/pruning_budgets.py flops
    python tests/benchmarks/pruning_budgets.py speedup [--threads 1]

`speedup` needs an idle machine. Exits with 1 if flops=0.5 is missed by over 3%, or speedup=2 by
over 10%.
"""

import argparse
import copy
import sys
from functools import partial
from statistics import median
from time import perf_counter

import timm
import torch
from machine import print_machine
from tabulate import tabulate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision import models

import regrad

BY_FLOPS = {
    "resnet50": models.resnet50,
    "mobilenet_v3_small": models.mobilenet_v3_small,
    "mobilenet_v3_large": models.mobilenet_v3_large,
    "vit_b_16": models.vit_b_16,
    "timm/vit_tiny_patch16_224": partial(timm.create_model, "vit_tiny_patch16_224"),
}
BY_TIME = {
    "resnet18": (models.resnet18, (16, 3, 64, 64)),
    "timm/vit_small_patch16_224": (
        partial(timm.create_model, "vit_small_patch16_224", img_size=96),
        (8, 3, 96, 96),
    ),
}
PAIRS = 15


def flops(model, x):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.eval()(x)
    return counter.get_total_flops()


def by_flops(name):
    model, x = BY_FLOPS[name](), torch.randn(1, 3, 224, 224)
    before = flops(model, x)
    plan = regrad.prune_filters(model, x, flops=0.5)
    after = flops(model, x)
    return {
        "GFLOPs before": before / 1e9,
        "after": after / 1e9,
        "parameters left": plan.after.parameters / plan.before.parameters,
        "FLOPs left": after / before,
        "off, %": 100 * (after / before / 0.5 - 1),
    }


def stepper(model, x):
    optimizer, labels = torch.optim.SGD(model.parameters(), lr=0), torch.arange(len(x))

    def step():
        start = perf_counter()
        torch.nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        return perf_counter() - start

    return step


def by_time(name):
    build, shape = BY_TIME[name]
    whole, x = build(), torch.randn(shape)
    model, start = copy.deepcopy(whole), perf_counter()
    plan = regrad.prune_filters(model, x, speedup=2)
    search, steps = perf_counter() - start, (stepper(whole, x), stepper(model, x))
    pairs = [[step() for step in steps] for _ in range(2 + PAIRS)][2:]
    speedup = median(before / after for before, after in pairs)
    return {
        "example": "×".join(map(str, shape)),
        "search, s": search,
        "FLOPs left": plan.after.flops / plan.before.flops,
        "step before, ms": 1e3 * median(before for before, _ in pairs),
        "plan's speed-up": plan.before.seconds / plan.after.seconds,
        "measured again": speedup,
        "off, %": 100 * (speedup / 2 - 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("budget", choices=["flops", "speedup"])
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print_machine()
    torch.manual_seed(0)
    kinds = {"flops": (by_flops, BY_FLOPS, 3), "speedup": (by_time, BY_TIME, 10)}
    measure, names, limit = kinds[options.budget]
    rows = [{"model": name, **measure(name)} for name in names]
    print(tabulate(rows, "keys", "github", floatfmt=".3f"))
    return any(abs(row["off, %"]) > limit for row in rows)


if __name__ == "__main__":
    sys.exit(main())
