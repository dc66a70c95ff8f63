"""Time the GPU kernels against cuDNN and cuBLAS in bfloat16, and write a report."""

import argparse
import sys
from datetime import UTC, datetime
from pathlib import Path

import torch

from regrad_bench.gpu.cases import single_convolutions, targets
from regrad_bench.gpu.run import run

SECONDS = 400  # the row that begins last still has over a minute of the eight


def main() -> None:
    parser = argparse.ArgumentParser("python -m regrad_bench.gpu", description=__doc__)
    stamped = Path("results", "gpu", f"{datetime.now(UTC):%Y-%m-%d_%H%M%S}.md")
    parser.add_argument("--out", type=Path, default=stamped, help="a new file for the report")
    report = parser.parse_args().out
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    if report.exists():
        parser.error(f"{report} exists, and a run overwrites nothing")
    stages = [targets(), single_convolutions()]
    passed = run(stages, torch.device("cuda"), torch.bfloat16, report, "make bench-gpu", SECONDS)
    print(f"\nReport: {report}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
