"""One flat row for each record."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from regrad_bench.records import Record

# Column: the attributes that lead to it from a record.
COLUMNS = {
    "model": "cell.model",
    "data": "cell.data",
    "size": "cell.size",
    "batch": "cell.batch",
    "rule": "cell.rule",
    "layers": "cell.layers",
    "method": "cell.method",
    "device": "cell.device",
    "dtype": "cell.dtype",
    "epochs": "cell.recipe.epochs",
    "lr": "cell.recipe.lr",
    "seeds": "cell.recipe.seeds",
    "threads": "environment.threads",
    "layout": "layout",
    "status": "status",
    "reason": "reason",
    "max_error": "check.max_error",
    "backward_speedup": "speed.backward.median",
    "backward_speedup_low": "speed.backward.low",
    "backward_speedup_high": "speed.backward.high",
    "step_speedup": "speed.step.median",
    "step_speedup_low": "speed.step.low",
    "step_speedup_high": "speed.step.high",
    "forward_seconds": "speed.rule.forward",
    "backward_seconds": "speed.rule.backward",
    "optimizer_seconds": "speed.rule.optimizer",
    "dense_forward_seconds": "speed.dense.forward",
    "dense_backward_seconds": "speed.dense.backward",
    "dense_optimizer_seconds": "speed.dense.optimizer",
    "peak_bytes": "memory.rule.peak_bytes",
    "saved_bytes": "memory.rule.saved_bytes",
    "dense_peak_bytes": "memory.dense.peak_bytes",
    "dense_saved_bytes": "memory.dense.saved_bytes",
    "accuracy": "accuracy.rule.mean",
    "accuracy_std": "accuracy.rule.std",
    "dense_accuracy": "accuracy.dense.mean",
    "dense_accuracy_std": "accuracy.dense.std",
    "cosine": "check.cosine",
    "parameters": "pruning.last.parameters",
    "flops": "pruning.last.flops",
    "dense_parameters": "pruning.dense.parameters",
    "dense_flops": "pruning.dense.flops",
    "optimizer": "cell.recipe.optimizer",
    "test_at": "cell.recipe.test_at",
    "augment": "cell.recipe.augment",
    "normalise": "cell.recipe.normalise",
}
FORMULA_START = r"^(?=\s*[=+\-@]|[\t\r])"


def summary_table(records: Sequence[Record]) -> pd.DataFrame:
    rows = [[_field(record, path) for path in COLUMNS.values()] for record in records]
    return pd.DataFrame(rows, columns=list(COLUMNS)).convert_dtypes()


def write_summary(records: Sequence[Record], path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = summary_table(records)
    for column in table.select_dtypes("string"):
        table[column] = table[column].str.replace(FORMULA_START, "'", regex=True)
    table.to_csv(path, index=False, float_format="%.6g")


def _field(record: Record, path: str) -> str | float | None:
    value: object = record
    for name in path.split("."):
        value = getattr(value, name)
        if value is None:
            return None
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return value if isinstance(value, int | float) else str(value)
