"""The figures of a run."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

from regrad_bench.records import Record
from regrad_bench.report import accuracy, bars, lines, memory, rounds, style, training, transfer
from regrad_bench.report.against_setting import against_k, against_setting
from regrad_bench.report.time_to_accuracy import time_to_accuracy
from regrad_bench.report.views import as_shown

# Each is given all the `ok` records, and returns None if none has what it draws.
FIGURES: dict[str, Callable[[Sequence[Record]], Figure | None]] = {
    "time_to_accuracy.png": time_to_accuracy,
    "speedup.png": bars.speedup_by_method,
    "accuracy_vs_speedup.png": lines.accuracy_by_speedup,
    "accuracy.png": accuracy.accuracy_by_setting,
    "against_k.png": against_k,
    "against_setting.png": against_setting,
    "pruning.png": rounds.pruning_by_round,
    "transfer.png": transfer.transfer_by_iteration,
    "speedup_vs_kept.png": lines.speedup_by_fraction,
    "step_time.png": bars.step_time,
    "memory.png": bars.peak_memory,
    "memory_vs_time.png": memory.peak_by_step_time,
    "memory_over_step.png": memory.memory_over_step,
    "cosine.png": lines.cosine_by_layer,
    "training.png": training.training_curves,
}


def write_figures(
    records: Sequence[Record], folder: Path, exports: Sequence[str] = ()
) -> dict[str, str]:
    """Draw the figures that have data, and give their titles by file name.

    `exports` are the formats to write beside PNG, for a paper.
    """
    passed = [record for record in as_shown(records) if record.status == "ok"]
    titles = {}
    with matplotlib.style.context(["default", style.RC]), warnings.catch_warnings():
        # A letter that the font lacks is drawn as a box, and the tables have the name in full.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")
        for name, draw in FIGURES.items():
            if figure := draw(passed):
                style.save(figure, folder / name)
                titles[name] = str(figure.get_label())
        with style.in_a_column():
            for name in titles if exports else ():
                figure = FIGURES[name](passed)
                assert figure
                for suffix in exports:
                    style.export(figure, (folder / name).with_suffix(f".{suffix}"))
    return titles
