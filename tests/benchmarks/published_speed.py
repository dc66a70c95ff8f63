"""Each published method's FLOPs, time and peak memory: `python published_speed.py --help`."""

import copy
import time
from statistics import fmean
from typing import NamedTuple

import click
import torch
from int8_speed import BACKWARD, FEWEST_ROUNDS, MODELS, STEP, WARM_UP, Trial
from machine import print_machine
from tabulate import tabulate
from torch.utils.flop_counter import FlopCounterMode

import regrad
from regrad.published import LBPWHT, WTACRS, DropBP, GradientFilter, MeProp, SignSymmetry, SsProp
from regrad_bench.measure.memory import warm_footprint
from regrad_bench.measure.timing import median_with_interval
from regrad_bench.treatments.baselines.freezing import freeze_parameters


class Setting(NamedTuple):
    """The methods share all of it with their dense baseline."""

    model: str
    methods: list[tuple[regrad.Rule, str]]
    steps: int = 1  # in a round; ssProp needs one of each phase
    frozen: str = ""
    relu_masks: bool = False  # CompressSaved(), so that a ReLU does not hold the next layer's input


BELOW_LAYER4 = "conv1|bn1|layer[123]|*.downsample"
FILTER_ALL = GradientFilter(), "layer*"
FILTER_FOUR = GradientFilter(), "layer4.*.conv?"
SETTINGS = {
    "vgg11": Setting(
        "vgg11",
        [(rule, "0.*") for rule in (MeProp(), SsProp(), GradientFilter(), SignSymmetry())],
        steps=2,
    ),
    "resnet18": Setting("resnet18-64", [FILTER_ALL, (DropBP(), "*.bn2")], steps=2),
    "resnet18-masks": Setting("resnet18-64", [FILTER_ALL], relu_masks=True),
    "resnet18-last4": Setting("resnet18-64", [FILTER_FOUR], frozen=BELOW_LAYER4),
    "dinov2": Setting(
        "dinov2",
        [(LBPWHT(), "*.encoder.*"), (WTACRS(), "*.mlp.*"), (DropBP(), "*.layer_scale?")],
    ),
}
DRAWS = 3
NOTES = f"""\
FLOPs are those of the backward pass's matrix products and convolutions. meProp's are keep × dense,
and DropBP's their expectation. The peak is what a forward and backward pass allocates; DropBP's is
the largest of {DRAWS} draws."""


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SETTINGS)))
@click.option("--rounds", default=FEWEST_ROUNDS, type=click.IntRange(1))
@click.option("--threads", default=2, type=click.IntRange(1))
@click.option("--cpu-time", is_flag=True, help="For one thread on a busy machine.")
def main(names, rounds, threads, cpu_time):
    """Time each method in turns with dense autograd, at batch 64 with AdamW, in channels_last.

    The models have the shapes of the named tasks, and random weights. In resnet18-masks both sides
    have the lossless CompressSaved(), and in resnet18-last4 both train only the last four
    convolutions and the head.
    """
    torch.set_num_threads(threads := 1 if cpu_time else threads)
    torch.manual_seed(0)
    clock = time.process_time if cpu_time else time.perf_counter
    print_machine()
    print(f"Against dense. Medians of {rounds} rounds of {clock.__name__}, with 95% intervals.")
    headers = "", "method", "layers", "fewer FLOPs", "backward", "step", "dense, ms", "peak, MiB"
    print(tabulate([x for name in names or SETTINGS for x in rows(name, rounds, clock)], headers))
    print(NOTES)


def rows(name, rounds, clock):
    setting = SETTINGS[name]
    dense, *others = trials = trials_of(setting)
    times = torch.zeros(WARM_UP + rounds, len(trials), 2)
    for number, each in enumerate(times):
        for at in range(len(trials))[:: -1 if number % 2 else 1]:  # so that drift cancels
            each[at] = torch.tensor([trials[at].step(clock) for _ in range(setting.steps)]).mean(0)
    times, dense_flops, dense_peak = times[WARM_UP:], backward_flops(dense), peak(dense, 1)
    for at, (trial, (rule, layers)) in enumerate(zip(others, setting.methods, strict=True), 1):
        if is_meprop := isinstance(rule, regrad.TopK):  # the counter cannot see into the kernel
            flops = rule.keep * dense_flops
        elif isinstance(rule, DropBP):
            with regrad.apply(dense.model, DropBP(1), layers):
                flops = rule.p * backward_flops(dense) + (1 - rule.p) * dense_flops
        else:
            flops = fmean(backward_flops(trial) for _ in range(setting.steps))
        ratios = times[:, 0] / times[:, at]
        speedups = (median_with_interval(ratios[:, part].tolist()) for part in (BACKWARD, STEP))
        yield (
            name,
            "MeProp" if is_meprop else type(rule).__name__,
            layers,
            f"{dense_flops / flops:.2f}×",
            *("{:.2f}× ({:.2f}–{:.2f})".format(*each) for each in speedups),
            round(1e3 * times[:, 0, STEP].median().item()),
            f"{dense_peak:.1f} → {peak(trial, {DropBP: DRAWS, SsProp: 2}.get(type(rule), 1)):.1f}",
        )


def trials_of(setting):
    """Dense, and then each method."""
    build, shape = MODELS[setting.model]
    model, x = build(), torch.randn(shape)
    if setting.frozen:
        freeze_parameters(model, setting.frozen)
    grad = torch.randn(len(x), model(x[:2]).shape[1])
    trials = []
    for method in [None, *setting.methods]:
        trials.append(trial := Trial(model, x, grad, torch.channels_last, False, whole_model=True))
        trial.optimizer = torch.optim.AdamW(trial.model.parameters(), 0, fused=True)
        for parameter in trial.model.parameters():  # so that no timed step makes its state
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        trial.optimizer.step()
        if method:
            regrad.apply(trial.model, [copy.deepcopy(method)])
        if setting.relu_masks:
            regrad.apply(trial.model, regrad.CompressSaved())
    return trials


def backward_flops(trial):
    output = trial.model(trial.x)
    with FlopCounterMode(display=False) as counter:
        output.backward(trial.grad)
    return counter.get_total_flops()


def peak(trial, steps):
    return max(warm_footprint(trial.model, trial).peak_bytes for _ in range(steps)) / 2**20


if __name__ == "__main__":
    main()
