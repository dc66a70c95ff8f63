"""A reproduction's claims as tables, from its records alone."""

from collections.abc import Sequence

from tabulate import tabulate

from regrad_bench.papers.paper import Paper
from regrad_bench.records import Record
from regrad_bench.report.markdown import plain_text

COLUMNS = ("claim", "the paper", "ours", "verdict")
SPREADS = (
    "An accuracy is the mean ± the standard deviation over seeds, on the test split. Brackets hold "
    "a 95% interval: over repeated timings for a speed-up, and over images for an attack."
)


def verdict_rows(paper: Paper, records: Sequence[Record]) -> list[tuple[str, ...]]:
    return [(each.text, each.published, *each.criterion.judge(records)) for each in paper.claims]


def render_verdicts(paper: Paper, records: Sequence[Record]) -> str:
    rows = [
        (*row, claim.criterion.words)
        for row, claim in zip(verdict_rows(paper, records), paper.claims, strict=True)
    ]
    data = ", ".join(dict.fromkeys(record.cell.data for record in records))
    blocks = [
        f"# {paper.name}",
        f"Source: {paper.source}. Data: {plain_text(data)}. "
        "[report.md](report.md) has every cell, the command and the hardware.",
        tabulate(rows, (*COLUMNS, "criterion"), tablefmt="github", disable_numparse=True),
        SPREADS,
        "## Changes from the paper",
        changes(paper),
    ]
    return "\n\n".join(blocks) + "\n"


def changes(paper: Paper) -> str:
    undone = [f"- Without `--full`: {text[0].lower()}{text[1:]}" for text in paper.scaled_down]
    return "\n".join([*undone, *(f"- {text}" for text in paper.changes)])
