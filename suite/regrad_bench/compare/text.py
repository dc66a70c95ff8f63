"""A comparison as the terminal shows it."""

import shlex
from collections.abc import Sequence

from tabulate import tabulate

from regrad_bench.compare import Comparison, Verdict
from regrad_bench.records import Record
from regrad_bench.report.labels import (
    counted,
    idle_recipe,
    printable,
    settings,
    shared,
    subject,
    task_settings,
)

COLUMNS = ("verdict", "cell", "measure", "A", "B", "")
UNSAID = ("model", "rule", "method", "cpu", "threads")
REPEATS = 5


def render_comparison(comparison: Comparison, records: Sequence[Record]) -> str:
    """A cell is named by what sets it apart among `records`, those of both runs."""
    unsaid = {*UNSAID, *shared(records)}
    unsaid_if_untrained = {*unsaid, *idle_recipe(records)}
    of_task, rows = task_settings(records), []
    for change in comparison.changes:
        record = change.record
        hidden = unsaid if record.accuracy or record.transfer else unsaid_if_untrained
        name = _name(record, hidden.union(of_task.get(record.cell.task or "", ())))
        texts = change.verdict, name, change.measure, change.a, change.b, change.remark
        rows.append([printable(text) for text in texts])
    counts = [f"{n} {verdict}" for verdict in Verdict if (n := comparison.count(verdict))]
    timed_once = [change.record for change in comparison.changes if change.needs_repeats]
    if not (timed_once or comparison.count(Verdict.WORSE, Verdict.BETTER, Verdict.MISSING)):
        counts.insert(0, "no change beyond the noise")
    tally = f"{counted(comparison.cells, 'cell')} in both runs: {', '.join(counts)}."
    table = [tabulate(rows, COLUMNS, disable_numparse=True)] if rows else []
    return "\n\n".join([*table, *map(_how_to_repeat, timed_once[:1]), tally])


def _how_to_repeat(record: Record) -> str:
    numbers = " ".join(str(number + 1) for number in range(REPEATS))
    command = printable(_quoted_again(record.environment.command))
    return (
        "A verdict on speed needs repeats. With the code of A, and then of B into runs/after:\n"
        f"  for n in {numbers}; do {command} --out runs/before/$n; done\n"
        "  regrad compare runs/before runs/after"
    )


def _quoted_again(command: str) -> str:
    """Records may be anybody's, and this is to be pasted into a shell."""
    try:
        words = shlex.split(command)
    except ValueError:
        words = []
    is_ours = words[:2] in (["regrad", "bench"], ["regrad", "reproduce"])
    return shlex.join(words) if is_ours else "regrad bench GRID"


def _name(record: Record, unsaid: set[str]) -> str:
    cell = record.cell
    others = settings(record, unsaid).values()
    return ", ".join([subject(record), str(cell.rule), cell.shown_method, *others])
