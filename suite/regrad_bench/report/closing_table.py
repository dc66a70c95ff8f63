"""The short table that a run ends with, in the terminal."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from tabulate import tabulate

from regrad_bench.records import NO_METHOD, Check, Record
from regrad_bench.report.labels import counted, differences, printable, rule_label, shared, subject
from regrad_bench.report.metric import ShownMetric, speedup_words
from regrad_bench.report.stats.to_accuracy import speedup_of
from regrad_bench.report.tables import MISSING, OWN_COLUMNS

Row = dict[str, str]  # by column

WIDTH = 100
MAX_ROWS = 30
READABLE, NARROWEST = 30, 8  # characters in a line of a name
SPARE = ("error", "cosine", "backward")  # columns that go, in turn, to leave names readable
FAILURES = ("wrong", "error")
NAMES = (*OWN_COLUMNS, "settings")
NOTES = {
    "error": "error: against the rule's own formula, in float64",
    "cosine": "cosine: to the gradient of ordinary (dense) autograd",
    "step": "speed-up: dense time ÷ the rule's",
    "memory": "memory: the rule's peak ÷ dense's",
    "gradient_error": "gradient error: 1 adds as much variance as halving the batch",
}


def closing_table(records: Sequence[Record]) -> str:
    """A row for each cell, or for the first of a large run, where failures go ahead of the rest.

    Trained cells get a table of their own, since they have further columns.
    """
    by_need = sorted(range(len(records)), key=lambda at: records[at].status not in FAILURES)
    names, shown = _names(records), sorted(by_need[:MAX_ROWS])
    rows = {at: names[at] | _results(records[at]) for at in shown}
    blocks, columns = [], set()
    for trained in False, True:
        if places := [at for at in shown if bool(records[at].accuracy) == trained]:
            text, own = _table([records[at] for at in places], [rows[at] for at in places])
            blocks.append(text)
            columns.update(own)
    notes = [note for key, note in NOTES.items() if key in columns]
    if left_out := len(records) - len(rows):
        notes.append(f"The report has {counted(left_out, 'more cell')}.")
    return "\n\n".join(filter(None, [*blocks, "\n".join(notes)]))


def _table(records: Sequence[Record], rows: Sequence[Row]) -> tuple[str, list[str]]:
    """Its text and its columns. What the cells share goes above it; an empty column is left out."""
    common, first = shared(records), rows[0]
    alike = [key for key in ("model", "method", "status") if len({row[key] for row in rows}) == 1]
    said = [
        first["model"] * ("model" in alike),
        *(common.get(key, "") for key in ("size", "batch")),
        f"method: {first['method']}" * ("method" in alike and first["method"] != NO_METHOD),
        f"status: {first['status']}" * ("status" in alike and first["status"] != "ok"),
    ]
    headers = {
        key: _header(key, records)
        for key in first
        if key not in alike and any(row[key] for row in rows)
    }
    for key in SPARE:
        if not _fits(_drawn(rows, headers, READABLE)):
            headers.pop(key, None)
    narrower = (_drawn(rows, headers, room) for room in range(WIDTH, NARROWEST, -2))
    table = next(filter(_fits, narrower), None) or _drawn(rows, headers, NARROWEST)
    title = textwrap.wrap(", ".join(filter(None, said)), WIDTH)
    return "\n".join([*title, table]), list(headers)


def _names(records: Sequence[Record]) -> list[Row]:
    """With further settings only where a model, a rule and a method do not tell cells apart."""
    alike = defaultdict(list)
    for at, record in enumerate(records):
        rule = rule_label(record) or str(record.cell.rule)
        alike[subject(record), rule, record.cell.shown_method].append(at)
    names = {}
    for own, places in alike.items():
        others = differences([records[at] for at in places], OWN_COLUMNS)
        for at, settings in zip(places, others, strict=True):
            names[at] = dict(zip(NAMES, map(printable, (*own, settings)), strict=True))
    return [names[at] for at in range(len(records))]


def _results(record: Record) -> Row:
    speed, memory, accuracy = record.speed, record.memory, record.accuracy
    metric, check = ShownMetric.of(record), record.check or Check(None, ())
    rival = accuracy.dense if accuracy and not record.retrained else None  # or it trained less
    successes = record.successes_by_model()
    victims = record.cell.attack.victims if record.cell.attack and successes else ()
    return {
        "status": record.status,
        "error": "" if check.max_error is None else f"{check.max_error:.0e}",
        "cosine": "" if check.cosine is None else f"{check.cosine:.2f}",
        "backward": f"{speed.backward.median:.2f}×" if speed else "",
        "step": f"{speed.step.median:.2f}×" if speed else "",
        "memory": f"{memory.rule.peak_bytes / memory.dense.peak_bytes:.2f}" if memory else "",
        "gradient_error": f"{record.gradient_error.value:.3g}" if record.gradient_error else "",
        "score": metric.value(accuracy.rule.mean) + metric.unit if accuracy else "",
        "dense": metric.value(rival.mean) + metric.unit if rival else "",
        "sooner": _to_accuracy(record, metric),
        "success": f"{fmean(fmean(successes[name]) for name in victims):.0%}" if victims else "",
    }


def _to_accuracy(record: Record, metric: ShownMetric) -> str:
    """With the score at which it was read, if the rule does not reach dense's."""
    if not (speedup := speedup_of(record)) or speedup.score is None:
        return ""
    value = speedup_words(speedup)[0]
    return f"{value}\nat {metric.value(speedup.score)}{metric.unit}" if speedup.shortfall else value


def _header(key: str, records: Sequence[Record]) -> str:
    metrics = {ShownMetric.of(record).name for record in records if record.accuracy}
    score = textwrap.fill(metrics.pop(), 10) if len(metrics) == 1 else "score"
    return {
        "backward": "backward\nspeed-up",
        "step": "step\nspeed-up",
        "gradient_error": "gradient\nerror",
        "score": score,
        "sooner": "speed-up to\naccuracy",
        "success": "targeted\nsuccess",
    }.get(key, key)


def _drawn(rows: Sequence[Row], headers: Row, room: int) -> str:
    """Names that are longer than `room` are wrapped."""
    body = [
        [_wrapped(row[key], room) if key in NAMES else row[key] or MISSING for key in headers]
        for row in rows
    ]
    align = ["left" if key in (*NAMES, "status") else "right" for key in headers]
    return tabulate(body, list(headers.values()), colalign=align, disable_numparse=True)


def _fits(table: str) -> bool:
    return max(map(len, table.splitlines())) <= WIDTH


def _wrapped(name: str, width: int) -> str:
    """Lines may also break after a rule's `:,+/`. Tabs show textwrap those places."""
    marked = re.sub(r"([:,+/])(?! )", "\\1\t", name)
    lines = textwrap.wrap(marked, width, expand_tabs=False, replace_whitespace=False)
    return "\n".join(lines).replace("\t", "")
