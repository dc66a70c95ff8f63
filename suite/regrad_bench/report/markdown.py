"""report.md: the results as tables, the figures, and what is needed to repeat the run."""

import re
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from regrad_bench.records import Record
from regrad_bench.report.labels import printable
from regrad_bench.report.overview import TITLE, common_settings, environments, headline
from regrad_bench.report.tables import tables

# An underscore inside a word, as in small_cnn, is plain text already.
MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def render_markdown(records: Sequence[Record], figures: Mapping[str, str]) -> str:
    """`figures` gives each figure's title by its file name."""
    if not records:
        return f"# {TITLE}\n\n{headline(records)}\n"
    blocks = [
        f"# {TITLE}",
        f"{headline(records)} [summary.csv](summary.csv) has a row for each.",
        plain_text(common_settings(records)),
    ]
    for table in tables(records):
        body = [[plain_text(text) for text in row] for row in table.rows]
        headers = [plain_text(column) for column in table.columns]
        grid = tabulate(body, headers, tablefmt="github", disable_numparse=True)
        blocks += [f"## {table.title}", grid, plain_text(table.note)]
    if figures:
        blocks += ["## Figures", *(f"![{title}]({file})" for file, title in figures.items())]
    blocks.append("## Environment")
    for number, (command, facts) in enumerate(environments(records)):
        listed = "\n".join(f"- {name}: {plain_text(value)}" for name, value in facts.items())
        # Straight after a list, an indented line would be its last item's prose, and not code.
        blocks += ["---" if number else "", f"    {command}", listed]
    return "\n\n".join(filter(None, blocks)) + "\n"


def plain_text(text: str) -> str:
    """`text` on one line, with nothing left that Markdown or HTML would act on."""
    return MARKUP.sub(r"\\\g<0>", printable(text))
