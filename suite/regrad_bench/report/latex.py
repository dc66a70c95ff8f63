"""The report's tables for a paper: a booktabs `tabular` each, to `\\input`. Each fits a page."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from tabulate import LATEX_ESCAPE_RULES

from regrad_bench.records import Record
from regrad_bench.report.labels import printable
from regrad_bench.report.overview import common_settings
from regrad_bench.report.paper_table import paper_table
from regrad_bench.report.tables import Table, tables

FILES = re.compile(r"(results|failures|pruning|transfer|time_to_accuracy|budgets)(_\d+)?\.tex")
MAX_LINES = 44  # of a file; a page of the article class holds 57 in this size
HEADINGS = ("model", "settings", "test examples")  # columns that become a line above their rows
WORDS_WIDTH, ASIDE_WIDTH, HEADER_WIDTH, HEADING_WIDTH = 24, 18, 12, 80  # in characters
# What pdfLaTeX lacks or would set as something else.
MATH = {"|": "|", "∞": r"\infty", "±": r"\pm", "×": r"\times", "÷": r"\div"}
ESCAPES = str.maketrans(
    LATEX_ESCAPE_RULES | {sign: rf"\ensuremath{{{name}}}" for sign, name in MATH.items()}
)
MINUS = re.compile(r"-(?=\d)(?<!e-)")
SHRUNK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def render_latex(records: Sequence[Record]) -> dict[str, str]:
    """Each table by its file name. A long one goes on in NAME_2.tex, and so on."""
    common, files = common_settings(records), {}
    for table in tables(records):
        table = paper_table(records) if table.name == "results" else table
        pages = list(_pages(table))
        for number, body in enumerate(pages, start=1):
            part = f" ({number} of {len(pages)})" * (len(pages) > 1)
            for_the_caption = [
                f"% {text}" for text in (table.title + part, common, table.note) if text
            ]
            # Even in a comment, TeX may read ^^M as the end of the line.
            comments = "\n".join(for_the_caption).replace("^^", "^ ^ ")
            name = table.name + f"_{number}" * (number > 1)
            files[f"{name}.tex"] = f"{comments}\n{_tabular(table, body)}"
    return files


def _tabular(table: Table, body: Sequence[str]) -> str:
    shown = _shown(table)
    headers = [_wrapped(column, HEADER_WIDTH) for column in shown]
    height = max(map(len, headers))
    alignment = "".join("r" if numeric else "l" for numeric in shown.values())
    lines = [
        SHRUNK_TO_FIT,
        r"\footnotesize\setlength{\tabcolsep}{4pt}%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        *_lines([[""] * (height - len(each)) + list(map(_escaped, each)) for each in headers]),
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    return "\n".join(lines) + "\n"


def _pages(table: Table) -> Iterator[list[str]]:
    shown, body, above = _shown(table), list[str](), None
    for row in table.rows:
        cells = dict(zip(table.columns, row, strict=True))
        lines = _lines([_cell(cells[column], numeric) for column, numeric in shown.items()])
        heading = [r"\midrule", *_heading(cells, len(shown))]
        if body and len(body) + len(lines) + len(heading) * (heading != above) > MAX_LINES:
            yield body
            body, above = [], None
        body += heading * (heading != above) + lines
        above = heading
    yield body


def _shown(table: Table) -> dict[str, bool]:
    """The columns, each with whether it holds numbers."""
    columns = dict(zip(table.columns, table.numeric, strict=True))
    return {name: numeric for name, numeric in columns.items() if name not in HEADINGS}


def _heading(cells: dict[str, str], columns: int) -> list[str]:
    said = {name: cells[name] for name in HEADINGS if cells.get(name, "–") != "–"}
    words = [f"{text} {name}" if name == "test examples" else text for name, text in said.items()]
    return [
        rf" \multicolumn{{{columns}}}{{l}}{{\textit{{{_escaped(line)}}}}} \\"
        for line in _wrapped(", ".join(words), HEADING_WIDTH)
    ]


def _cell(text: str, numeric: bool) -> list[str]:
    """Its lines. What follows a number, such as its interval, goes below it in smaller type."""
    if not numeric:
        return [_escaped(line) for line in _wrapped(text, WORDS_WIDTH)]
    number, bracket, rest = text.partition(" (")
    interval, end, remark = rest.partition(")")
    asides = _wrapped(bracket.strip() + interval + end, ASIDE_WIDTH) + _wrapped(remark, ASIDE_WIDTH)
    first, *others = (MINUS.sub("$-$", _escaped(line)) for line in (number, *asides))
    return [first, *(rf"{{\scriptsize {line}}}" for line in others)]


def _lines(cells: Sequence[Sequence[str]]) -> list[str]:
    """A {} comes first, or the \\\\ before would take a [ or * as its own argument."""
    rows = (" & ".join(line) for line in zip_longest(*cells, fillvalue=""))
    return [rf" {'{}' * row.startswith(('[', '*'))}{row} \\" for row in rows]


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(
        text.strip(), width, max_lines=16, break_long_words=False, break_on_hyphens=False
    )


def _escaped(text: str) -> str:
    return printable(text).translate(ESCAPES)
