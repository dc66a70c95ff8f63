"""How long `regrad advise` takes, and how far its figures are from a full `regrad bench`.

It needs an idle machine. The flags are those that both commands take:

    python tests/benchmarks/advise_agreement.py --task cnn-finetune --data CIFAR-10-images
"""

import subprocess
import sys
from tempfile import TemporaryDirectory
from time import perf_counter

from machine import print_machine

import regrad_bench
from regrad_bench.advice import search
from regrad_bench.cli import main

FIGURES = {"step_speedup": "speed-up", "peak_bytes": "peak", "gradient_error": "error"}
TOLERANCE = 0.1
ROUNDING = 1e-6  # an error below it is that of an exact method


def advised(flags):
    """The command's table, at full precision."""
    found, searching = [], search.search
    search.search = lambda *args: found.append(searching(*args)) or found[-1]
    start = perf_counter()
    main(["advise", *flags], standalone_mode=False)
    print(f"\nadvise took {perf_counter() - start:.0f} s, after importing torch.\n", flush=True)
    return found[0].table.dropna(subset="step_speedup").set_index("rule")


def benched(flags, rules):
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "regrad_bench.cli", "bench", *flags, "--out", folder]
        command += ["--layout", "contiguous", "--measure", "speed,memory,gradient_error"]
        subprocess.run(command + [f"--rule={x}" for x in rules], stdout=sys.stderr, check=True)
        return regrad_bench.load_run(folder).set_index("rule")


def compare(flags):
    print_machine()
    print()
    brief = advised(flags).drop("dense")
    full = benched(flags, brief.index)
    table = brief[["candidate"]].copy()
    table["advise"], table["bench"] = brief.step_speedup, full.step_speedup
    table["low"], table["high"] = full.step_speedup_low, full.step_speedup_high
    for column, name in FIGURES.items():
        ours, theirs = (side[column].astype(float).clip(ROUNDING) for side in (brief, full))
        table[f"{name} off, %"] = 100 * (ours / theirs - 1)
    print(table.to_markdown(index=False, tablefmt="github", floatfmt=".2f"))
    agree = table.filter(like="off").abs().le(100 * TOLERANCE).all(axis=1)
    print(f"\n{agree.sum()} of {len(agree)} candidates agree within {TOLERANCE:.0%}.")


if __name__ == "__main__":
    compare(sys.argv[1:])
