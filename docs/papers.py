"""Writes the verdicts in papers.md from the committed runs: `python docs/papers.py`."""

import re
from pathlib import Path

from tabulate import tabulate

from regrad_bench.papers.catalog import PAPERS
from regrad_bench.papers.verdicts import COLUMNS, changes, verdict_rows
from regrad_bench.records import read_records

PAGE = Path(__file__).with_suffix(".md")
RESULTS = PAGE.parents[1] / "results"
JPEG = "CIFAR-10 (JPEG copy)"  # what the committed runs had


def records_of(name):
    return read_records(RESULTS / name) if (RESULTS / name).is_dir() else []


def verdicts():
    rows = [
        (f"`{name}`" if number == 0 else "", row[0].replace("CIFAR-10", JPEG), *row[1:])
        for name, paper in PAPERS.items()
        for number, row in enumerate(verdict_rows(paper, records_of(name)))
    ]
    table = tabulate(rows, ("run", *COLUMNS), "github", disable_numparse=True)
    return re.sub("-{4,}", "---", re.sub(" +", " ", table))


def all_changes():
    return "\n\n".join(f"**`{p.name}`**: {p.source}.\n\n{changes(p)}" for p in PAPERS.values())


def page(text):
    """The page with what stands between each pair of markers made anew."""
    for marker, part in {"verdicts": verdicts(), "changes": all_changes()}.items():
        start, end = f"<!-- {marker}: written by papers.py -->", f"<!-- end of {marker} -->"
        text = f"{text.partition(start)[0]}{start}\n{part}\n\n{end}{text.partition(end)[2]}"
    return text


if __name__ == "__main__":
    PAGE.write_text(page(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
