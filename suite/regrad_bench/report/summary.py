"""One flat row for each record."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from regrad_bench.records import Record
from regrad_bench.report.labels import rule_label
from regrad_bench.report.stats.change import change_of
from regrad_bench.report.stats.to_accuracy import speedup_of

# A column has its type even where a run leaves it empty, so that any two runs can be joined.
TEXT, INTEGER, REAL, FLAG = "string", "Int64", "float64", "bool"
# Column: the attributes that lead to it from a record, and its type.
COLUMNS = {
    "model": ("cell.model", TEXT),
    "data": ("cell.data", TEXT),
    "size": ("cell.size", INTEGER),
    "batch": ("cell.batch", INTEGER),
    "rule": ("cell.rule", TEXT),
    "layers": ("cell.layers", TEXT),
    "method": ("cell.method", TEXT),
    "device": ("cell.device", TEXT),
    "dtype": ("cell.dtype", TEXT),
    "epochs": ("cell.recipe.epochs", INTEGER),
    "lr": ("cell.recipe.lr", REAL),
    "seeds": ("cell.recipe.seeds", TEXT),
    "threads": ("environment.threads", INTEGER),
    "layout": ("layout", TEXT),
    "status": ("status", TEXT),
    "reason": ("reason", TEXT),
    "max_error": ("check.max_error", REAL),
    "backward_speedup": ("speed.backward.median", REAL),
    "backward_speedup_low": ("speed.backward.low", REAL),
    "backward_speedup_high": ("speed.backward.high", REAL),
    "step_speedup": ("speed.step.median", REAL),
    "step_speedup_low": ("speed.step.low", REAL),
    "step_speedup_high": ("speed.step.high", REAL),
    "forward_seconds": ("speed.rule.forward", REAL),
    "backward_seconds": ("speed.rule.backward", REAL),
    "optimizer_seconds": ("speed.rule.optimizer", REAL),
    "dense_forward_seconds": ("speed.dense.forward", REAL),
    "dense_backward_seconds": ("speed.dense.backward", REAL),
    "dense_optimizer_seconds": ("speed.dense.optimizer", REAL),
    "peak_bytes": ("memory.rule.peak_bytes", INTEGER),
    "saved_bytes": ("memory.rule.saved_bytes", INTEGER),
    "dense_peak_bytes": ("memory.dense.peak_bytes", INTEGER),
    "dense_saved_bytes": ("memory.dense.saved_bytes", INTEGER),
    "accuracy": ("accuracy.rule.mean", REAL),
    "accuracy_std": ("accuracy.rule.std", REAL),
    "dense_accuracy": ("accuracy.dense.mean", REAL),
    "dense_accuracy_std": ("accuracy.dense.std", REAL),
    "cosine": ("check.cosine", REAL),
    "parameters": ("pruning.last.parameters", INTEGER),
    "flops": ("pruning.last.flops", INTEGER),
    "dense_parameters": ("pruning.dense.parameters", INTEGER),
    "dense_flops": ("pruning.dense.flops", INTEGER),
    "optimizer": ("cell.recipe.optimizer", TEXT),
    "test_at": ("cell.recipe.test_at", TEXT),
    "augment": ("cell.recipe.augment", FLAG),
    "normalise": ("cell.recipe.normalise", FLAG),
    "launch": ("cell.launch", TEXT),
    "label": ("label", TEXT),
    "task": ("cell.task", TEXT),
    "autocast": ("cell.autocast", FLAG),
    "compile": ("cell.compile", FLAG),
    "per_class": ("cell.per_class", INTEGER),
    "validation_per_class": ("cell.validation_per_class", INTEGER),
    "test_per_class": ("cell.test_per_class", INTEGER),
    "weight_decay": ("cell.recipe.weight_decay", REAL),
    "head_lr": ("cell.recipe.head_lr", REAL),
    "budgets": ("cell.recipe.budgets", TEXT),
    "tune": ("cell.recipe.tune", TEXT),
    "metric": ("accuracy.metric", TEXT),
    "higher_is_better": ("accuracy.higher_is_better", "boolean"),
    "test_size": ("accuracy.test_size", INTEGER),
    "accuracy_change": ("change.mean", REAL),
    "accuracy_change_low": ("change.low", REAL),
    "accuracy_change_high": ("change.high", REAL),
    "speedup_to_accuracy": ("to_accuracy.value", REAL),
    "speedup_to_accuracy_low": ("to_accuracy.low", REAL),
    "speedup_to_accuracy_high": ("to_accuracy.high", REAL),
    "speedup_to_accuracy_bound": ("to_accuracy.bound", TEXT),
    "speedup_read_at": ("to_accuracy.score", REAL),
    "gradient_error": ("gradient_error.value", REAL),
}
# Where a path may start, besides the record's own attributes.
DERIVED: dict[str, Callable[[Record], object]] = {
    "label": rule_label,
    "change": change_of,
    "to_accuracy": speedup_of,
}
FORMULA_START = r"^(?=\s*[=+\-@＝＋－＠]|[\t\r])"


def summary_table(records: Sequence[Record]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            name: pd.Series([_field(record, path) for record in records], dtype=dtype)
            for name, (path, dtype) in COLUMNS.items()
        }
    )


def write_summary(records: Sequence[Record], path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = summary_table(records)
    for column in table.select_dtypes("string"):
        text = table[column].str.replace(FORMULA_START, "'", regex=True)
        # Early releases of Python 3.11 do not quote a lone \r, which would start a new row.
        table[column] = text.str.replace(r"\r\n?", "\n", regex=True)
    table.to_csv(path, index=False, float_format="%.6g")


def _field(record: Record, path: str) -> str | float | None:
    start, *names = path.split(".")
    value = DERIVED[start](record) if start in DERIVED else getattr(record, start)
    for name in names:
        value = None if value is None else getattr(value, name)
    if value is None:
        return None
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return value if isinstance(value, int | float) else str(value)
