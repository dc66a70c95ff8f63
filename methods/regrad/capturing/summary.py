"""A capture as a table and as a figure."""

import math
from collections.abc import Iterator

import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from regrad.capturing.call_record import Calls
from regrad.core.layers import label

_COLUMNS = ["layer", "call", "gradient", "tensor", "shape", "dtype"]
_FIGURES = ["norm", "rms", "max_abs", "sparsity"]
# Okabe and Ito's colours, which are colour-blind safe.
_SERIES = {
    "grad_output": ("dL/dy", "#0072B2", "o"),
    "grad_input": ("dL/dx", "#E69F00", "x"),
    "param": ("parameters", "#009E73", "+"),
}
_ROW_INCHES = 0.17
_MOST_ROWS = 1000


def to_pandas(calls: Calls, params: dict[str, Tensor]) -> pd.DataFrame:
    rows = [
        (*where, tuple(grad.shape), str(grad.dtype).removeprefix("torch."), *_figures(grad))
        for *where, grad in _gradients(calls, params)
        if grad is not None
    ]
    return pd.DataFrame(rows, columns=_COLUMNS + _FIGURES).astype({"call": "Int64"})


def plot(calls: Calls, params: dict[str, Tensor]) -> Figure:
    table = to_pandas(calls, params)
    if table.empty:
        raise ValueError("the capture holds no gradient to plot")
    present = set(table.layer)
    layers = [name for name in dict.fromkeys([*calls, *table.layer]) if name in present]
    if len(layers) > _MOST_ROWS:
        raise ValueError(f"a plot takes up to {_MOST_ROWS} layers, not {len(layers)}; use layers=")
    table["row"] = table.layer.map({name: row for row, name in enumerate(layers)})

    figure = Figure((10, 1.8 + _ROW_INCHES * len(layers)), layout="constrained")
    size, sparsity = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for gradient, rows in table.groupby("gradient", sort=False):
        words, colour, marker = _SERIES[gradient]
        style = {"color": colour, "marker": marker, "linestyle": "", "markersize": 5}
        drawn = rows[rows.rms.between(0, math.inf, inclusive="neither")]
        size.plot(drawn.rms, drawn.row, label=words, **style)
        sparsity.plot(rows.sparsity, rows.row, **style)
    if size.dataLim.x1 > 0:
        size.set_xscale("log")
    size.set_xlabel("gradient size (root mean square)")
    sparsity.set(xlabel="sparsity (fraction of zeros)", xlim=(-0.03, 1.03))
    sparsity.xaxis.set_major_formatter(PercentFormatter(1))
    names = [_row_name(name, table[table.layer == name]) for name in layers]
    size.set_yticks(range(len(layers)), names, size=8, parse_math=False)
    size.set_ylim(len(layers) - 0.5, -0.5)
    for axes in (size, sparsity):
        axes.grid(color="#E6E6E6")
        axes.set_axisbelow(True)
        axes.tick_params(labeltop=len(layers) > 25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _row_name(name: str, rows: pd.DataFrame) -> str:
    """The layer's name, and what a logarithmic axis cannot show of it."""
    name = label(name) if len(name) <= 60 else f"…{name[-59:]}"
    if not rows.max_abs.map(math.isfinite).all():
        return f"{name} (inf or NaN)"
    return f"{name} (all zero)" if (rows.max_abs == 0).all() else name


def _gradients(
    calls: Calls, params: dict[str, Tensor]
) -> Iterator[tuple[str, int | None, str, str, Tensor | None]]:
    for layer, records in calls.items():
        for call, record in enumerate(records):
            for path, grad in record.grad_outputs.items():
                yield layer, call, "grad_output", path, grad
            for path, grad in record.grad_inputs.items():
                yield layer, call, "grad_input", path, grad
    for name, grad in params.items():
        owner = name.rpartition(".")[0]
        while owner and owner not in calls:
            owner = owner.rpartition(".")[0]
        yield owner, None, "param", name.removeprefix(f"{owner}."), grad


def _figures(grad: Tensor) -> tuple[float, ...]:
    if not grad.numel():
        return 0.0, math.nan, 0.0, math.nan
    # In float64, since squares of scaled half-precision gradients overflow.
    sizes = grad.detach().to_dense().abs().cpu().to(torch.float64)
    norm = torch.linalg.vector_norm(sizes).item()
    zeros = (sizes == 0).sum().item() / sizes.numel()
    return norm, norm / math.sqrt(sizes.numel()), sizes.max().item(), zeros
