"""Check and time each case, and write each row of the report as soon as it is known."""

import platform
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from time import monotonic

import torch

import regrad
from regrad_bench.execution.git_state import git_state
from regrad_bench.gpu.cases import Case
from regrad_bench.gpu.steps import Step, Timed
from regrad_bench.measure.timing import median_with_interval, time_pairs

METHODS = ("fused_cuda", "function")
MIN_PAIRS, SECONDS = 10, 0.3
_LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
_COLUMNS = (
    "case",
    "rule",
    "method",
    "layout",
    "launch",
    "dense backward, ms",
    "backward, ms",
    "backward speed-up",
    "step speed-up",
    "status",
)


def run(
    stages: Sequence[Sequence[Case]],
    device: torch.device,
    dtype: torch.dtype,
    report: Path,
    command: str,
    seconds: float,
) -> bool:
    """Whether nothing was wrong or failed. What has not begun after `seconds` is skipped."""
    torch.backends.cudnn.benchmark = True
    deadline, passed = monotonic() + seconds, True
    faster_layout = cache(partial(_faster_layout, device=device, dtype=dtype))
    report.parent.mkdir(parents=True, exist_ok=True)
    with report.open("x", buffering=1, encoding="utf-8") as file:

        def write(line: str) -> None:
            print(line, file=file)
            print(line, flush=True)

        write(_heading(device, dtype, command))
        for case, rule, method in _by_importance(stages):
            cell = [case.name, str(rule), method]
            if monotonic() > deadline:
                write(_row(cell, "skipped: out of time"))
                continue
            try:
                layout = faster_layout(case)
                make = partial(Step, case, device, dtype, _LAYOUTS[layout])
                check = make().verify(rule, method)
                if not check.ok:
                    passed = False
                    write(_row(cell, f"wrong: {check.reason}"))
                    continue
                for figures in _measure(make(), make(), rule, method):
                    write(_row([*cell, layout, *figures], f"ok, error {check.max_error:.0e}"))
            except Exception as error:
                passed = False
                write(_row(cell, f"error: {type(error).__name__}: {error}"))
    return passed


def _by_importance(stages: Sequence[Sequence[Case]]) -> Iterator[tuple[Case, regrad.Rule, str]]:
    for cases in stages:
        for rules in zip(*(case.rules for case in cases), strict=True):
            for case, rule in zip(cases, rules, strict=True):
                yield from ((case, rule, method) for method in METHODS)


def _faster_layout(case: Case, device: torch.device, dtype: torch.dtype) -> str:
    first, second = _LAYOUTS
    if len(case.input_shapes[0]) != 4:
        return first
    steps = [Step(case, device, dtype, layout).eager() for layout in _LAYOUTS.values()]
    pairs = time_pairs(steps[0], steps[1], MIN_PAIRS, SECONDS)
    return second if median(a[1] / b[1] for a, b in pairs) > 1 else first


def _measure(dense: Step, ruled: Step, rule: regrad.Rule, method: str) -> Iterator[list[str]]:
    with regrad.apply(ruled.model, rule, ruled.case.layers, method):
        yield ["eager", *_compare(dense.eager(), ruled.eager())]
        # `function` waits for the host, which a graph cannot hold.
        if method == "fused_cuda" and dense.device.type == "cuda":
            yield ["graph", *_compare(dense.graphed(), ruled.graphed())]


def _compare(dense: Timed, ruled: Timed) -> list[str]:
    pairs = time_pairs(dense, ruled, MIN_PAIRS, SECONDS)
    times = [median(pair[side][1] for pair in pairs) for side in (0, 1)]
    ratios = [a[1] / b[1] for a, b in pairs], [sum(a) / sum(b) for a, b in pairs]
    return [
        *(f"{1000 * time:.3f}" for time in times),
        *("{:.2f}× ({:.2f}–{:.2f})".format(*median_with_interval(each)) for each in ratios),
    ]


def _row(cells: Sequence[str], status: str) -> str:
    gap = [""] * (len(_COLUMNS) - len(cells) - 1)
    return f"| {' | '.join([*cells, *gap, ' '.join(status.replace('|', '/').split())])} |"


def _heading(device: torch.device, dtype: torch.dtype, command: str) -> str:
    commit, dirty = git_state(Path(__file__).resolve().parent)
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "none"
    return f"""\
# The GPU kernels against dense autograd

- Command: `{command}`
- Started: {datetime.now(UTC).isoformat(timespec="seconds")}
- GPU: {gpu}
- Versions: python {platform.python_version()}, torch {torch.__version__}, \
triton {version("triton")}, cuDNN {torch.backends.cudnn.version()}
- Commit: {commit or "unknown"}{", with uncommitted changes" if dirty else ""}

Tensors are random {str(dtype).removeprefix("torch.")}. Selection is included.
Both sides run in the layout with the faster dense backward pass, and `cudnn.benchmark` is on.
A step is forward, backward and SGD. A speed-up is a median over pairs, with its 95% interval.

| {" | ".join(_COLUMNS)} |
|{"---|" * len(_COLUMNS)}"""
