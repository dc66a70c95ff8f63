"""How near CompressSaved's gradient is to dense: `python compressed_gradients.py --data PHOTOS`."""

from statistics import median

import click
from machine import print_machine
from pretrained_steps import WORKLOADS, cosine_and_norm_ratio, gradients, load

import regrad
from regrad.compression.rule import BITS

CASES = ("dinov2", "dinov2:eager", "distilgpt2", "smollm2")
ALL_CASES = [*WORKLOADS, *(f"{name}:eager" for name in WORKLOADS if "resnet" not in name)]
LEAST_COSINE, LARGEST_RATIO = 0.98, 2  # the first at 4 bits or more, the second at any


@click.command()
@click.option("--data", required=True, help="A folder with a subfolder of photos for each class.")
@click.option("--case", "cases", multiple=True, default=CASES, type=click.Choice(ALL_CASES))
@click.option("--bits", "widths", multiple=True, default=BITS, type=int)
@click.option("--batch", type=click.IntRange(1), help="[default: 16 photos, or 2 × 512 tokens]")
def main(data, cases, widths, batch):
    """One draw of each. Attention is fused, or eager. It fails if a target is missed.

    A few large tensors can decide the whole cosine, so the median tensor's is given too.
    """
    rules, missed = [regrad.CompressSaved(bits=bits) for bits in widths], 0
    print_machine()
    print(f"{'model':24}batch  bits  cosine  median tensor  norm ÷ dense")
    for case in cases:
        name, _, attention = case.partition(":")
        workload = load(name, data, batch)
        model, first = workload.model(), workload.first_batch()
        if attention:
            model.set_attn_implementation(attention)
        dense = gradients(model, first)
        for rule in rules:
            with regrad.apply(model, rule):
                found = gradients(model, first)
            cosine, ratio = cosine_and_norm_ratio(found, dense)
            typical = median(
                cosine_and_norm_ratio(found, {key: grad})[0]
                for key, grad in dense.items()
                if grad.any()
            )
            is_met = ratio <= LARGEST_RATIO and (rule.bits < 4 or cosine >= LEAST_COSINE)
            missed += not is_met
            figures = f"{cosine:8.4f}{typical:15.4f}{ratio:14.3f}{'' if is_met else '  missed'}"
            print(f"{case:24}{workload.cell.batch:5}{rule.bits:6}{figures}", flush=True)
    raise SystemExit(bool(missed))


if __name__ == "__main__":
    main()
