"""A comparison as the terminal shows it."""

from collections.abc import Sequence

from tabulate import tabulate

from regrad_bench.compare import Comparison, Verdict
from regrad_bench.records import Record
from regrad_bench.report.labels import counted, idle_recipe, printable, settings, shared

COLUMNS = ("verdict", "cell", "measure", "A", "B", "")
UNSAID = ("model", "rule", "method", "cpu", "threads")


def render_comparison(comparison: Comparison, records: Sequence[Record]) -> str:
    """A cell is named by what sets it apart among `records`, those of both runs."""
    unsaid = {*UNSAID, *shared(records)}
    unsaid_if_untrained = {*unsaid, *idle_recipe(records)}
    rows = []
    for change in comparison.changes:
        record = change.record
        name = _name(record, unsaid if record.accuracy or record.transfer else unsaid_if_untrained)
        texts = change.verdict, name, change.measure, change.a, change.b, change.remark
        rows.append([printable(text) for text in texts])
    counts = [f"{n} {verdict}" for verdict in Verdict if (n := comparison.count(verdict))]
    if not comparison.count(Verdict.WORSE, Verdict.BETTER):
        counts.insert(0, "no change beyond the noise")
    tally = f"{counted(comparison.cells, 'cell')} in both runs: {', '.join(counts)}."
    return f"{tabulate(rows, COLUMNS, disable_numparse=True)}\n\n{tally}" if rows else tally


def _name(record: Record, unsaid: set[str]) -> str:
    cell = record.cell
    others = settings(record, unsaid).values()
    return ", ".join([cell.model, str(cell.rule), cell.shown_method, *others])
