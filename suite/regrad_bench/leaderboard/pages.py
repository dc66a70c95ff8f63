"""The standings in the terminal, and as Markdown with pictures."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from regrad_bench.leaderboard.board import Board, Setup
from regrad_bench.leaderboard.standings import TaskStandings
from regrad_bench.leaderboard.tables import CLAIM, StandingsTable, summary_table, task_table
from regrad_bench.report.labels import printable
from regrad_bench.report.markdown import plain_text
from regrad_bench.report.staging import staged

PAGE_FILE = "leaderboard.md"
INTERVALS = "Brackets hold 95% intervals."


def terminal_text(tasks: Sequence[TaskStandings]) -> str:
    """The claims come once, at the end, where they leave the tables narrow."""
    blocks = []
    claims: dict[str, str] = {}
    for ranked in tasks:
        rows, notes = task_table(ranked)
        claims |= {row["entry"]: row[CLAIM] for row in rows if row.get(CLAIM)}
        columns = [column for column in rows[0] if column != CLAIM]
        body = [[printable(row[column]) for column in columns] for row in rows]
        headers = [textwrap.fill(column, 15) for column in columns]
        table = tabulate(body, headers, disable_numparse=True)
        blocks += [f"{ranked.title} ({ranked.task})", table, "\n".join(map(printable, notes))]
    if claims:
        blocks.append(tabulate(claims.items(), ["entry", CLAIM]))
    return "\n\n".join(filter(None, [*blocks, INTERVALS]))


def tasks_markdown(tasks: Sequence[TaskStandings], pictures: str = "") -> str:
    """`pictures` is the path of their folder, with its slash."""
    blocks = []
    for ranked in tasks:
        table, picture = _markdown(task_table(ranked)), _picture(ranked, pictures)
        blocks += [f"## {ranked.title} (`{ranked.task}`)", picture, table]
    return "\n\n".join(blocks)


def summary_markdown(board: Board, tasks: Sequence[TaskStandings], pictures: str) -> str:
    """For the README, which shows the first task's picture at its top."""
    table = summary_table(tasks, [entry.name for entry in board.entries], "**{}**".format)
    shown = "\n".join(_picture(ranked, pictures) for ranked in tasks[1:])
    return f"{_markdown(table, escaped=False)}\n\n{shown}"


def entries_markdown(board: Board) -> str:
    """The flags of each entry, and its paper."""
    rows = []
    for entry in board.entries:
        tasks: dict[Setup, list[str]] = {}
        for task, setup in entry.setups.items():
            tasks.setdefault(setup, []).append(task)
        for number, (setup, names) in enumerate(tasks.items()):
            rows.append(
                {
                    "entry": "" if number else entry.name,
                    "tasks": "all" if len(names) == len(board.tasks) else ", ".join(names),
                    "rule": setup.rule,
                    "layers": " ".join(setup.layers),
                    "paper": "" if number else entry.source,
                }
            )
    return _markdown(StandingsTable(rows, []))


def write_page(tasks: Sequence[TaskStandings], folder: Path) -> Path:
    with staged(folder) as stage:
        write_pictures(tasks, stage)
        text = f"# Leaderboard\n\n{INTERVALS}\n\n{tasks_markdown(tasks)}\n"
        (stage / PAGE_FILE).write_text(text, encoding="utf-8")
    return folder / PAGE_FILE


def write_pictures(tasks: Sequence[TaskStandings], folder: Path) -> None:
    from regrad_bench.leaderboard.picture import write_picture  # the tables need no matplotlib

    for ranked in tasks:
        write_picture(ranked, folder / f"{ranked.task}.png")


def _picture(ranked: TaskStandings, folder: str) -> str:
    return f"![{ranked.title}: test accuracy against training time]({folder}{ranked.task}.png)"


def _markdown(table: StandingsTable, escaped: bool = True) -> str:
    """Unpadded, so that a new entry changes one line."""
    columns, shown = list(table.rows[0]), plain_text if escaped else str
    lines = [columns, ["---"] * len(columns), *(map(shown, row.values()) for row in table.rows)]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join(filter(None, [grid, " ".join(map(plain_text, table.notes))]))
