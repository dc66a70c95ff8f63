"""The look that all figures share. A colour means the same thing throughout a run."""

import io
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import NullLocator
from numpy.typing import ArrayLike
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from regrad_bench.records import NO_METHOD, Record, Speedup
from regrad_bench.report.labels import (
    dense_name,
    has_methods,
    joined,
    printable,
    rule_words,
    shared,
)

WIDTH = 11.0  # inches
COLUMN_WIDTH, COLUMN_CHARACTERS = 3.25, 48  # of a paper in two columns
LINE_HEIGHT = 0.17  # inches, of one line of text
# Past these a figure is too tall to read, and the time of its layout grows faster than its size.
MAX_ROWS, MAX_PANEL_ROWS = 40, 8
RC: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a user's name stays a $
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "regrad",  # the same records give the same file
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "lines.markersize": 5,
    "errorbar.capsize": 2,
}
COLUMN_RC: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.labelpad": 2,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.2,
    "errorbar.capsize": 1.3,
    "legend.borderpad": 0,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.6,
    "legend.labelspacing": 0.3,
}
_IN_COLUMN = ContextVar("in_column", default=False)

DENSE = "#444444"
# Methods take Okabe and Ito's colours and rules take Paul Tol's; both are colour-blind safe.
METHODS = {
    "auto": ("#0072B2", "o"),
    "fused_cpu": ("#009E73", "s"),
    "fused_cuda": ("#F0E442", "P"),
    "fused_select": ("#56B4E9", "p"),
    "function": ("#E69F00", "^"),
    "hooks": ("#D55E00", "v"),
    "saved_tensors": ("#CC79A7", "D"),
    NO_METHOD: ("#8C6D46", "<"),
}
OWN_METHODS = [("#000000", "X"), ("#AA4499", ">"), ("#999933", "d"), ("#661100", "h")]  # plug-ins
RULE_COLOURS = ["#CC6677", "#332288", "#117733", "#DDCC77", "#88CCEE", "#882255", "#44AA99"]


@contextmanager
def in_a_column() -> Iterator[None]:
    """Within it, figures are for a paper: a column wide, with no title and no caption."""
    token = _IN_COLUMN.set(True)
    try:
        with matplotlib.rc_context(COLUMN_RC):
            yield
    finally:
        _IN_COLUMN.reset(token)


def for_paper() -> bool:
    return _IN_COLUMN.get()


def method_styles(records: Sequence[Record]) -> dict[str, dict[str, Any]]:
    """A colour and a marker for each method of a run, by its name."""
    own = dict.fromkeys(r.cell.method for r in records if r.cell.method not in METHODS)
    styles = METHODS | dict(zip(own, cycle(OWN_METHODS)))
    return {name: {"color": colour, "marker": marker} for name, (colour, marker) in styles.items()}


def looks(records: Sequence[Record]) -> Callable[[Record], dict[str, Any]]:
    """A cell's look: its rule's colour and, if the run has several methods, its method's marker."""
    colours, methods = rule_colours(records), method_styles(records) if has_methods(records) else {}
    return lambda record: {
        "color": colours[rule_words(record)],
        "marker": methods[record.cell.method]["marker"] if methods else "o",
    }


def rule_colours(records: Sequence[Record]) -> dict[str, str]:
    """A colour for each rule of a run, by its words. Trained rules are the last to share one."""
    trained_first = sorted(records, key=lambda record: record.accuracy is None)
    return colours_in_turn(map(rule_words, trained_first)) | dict.fromkeys(
        map(dense_name, records[:1]), DENSE
    )


def colours_in_turn(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(RULE_COLOURS)))


def told_apart(names: Sequence[str], usual: Mapping[str, str]) -> dict[str, str]:
    """For one panel: each name's usual colour, or a spare one if it has none or that is taken."""
    owners = {usual[name]: name for name in reversed(names) if name in usual}
    kept = {name: colour for colour, name in owners.items()}
    spare = (colour for colour in RULE_COLOURS if colour not in owners)
    return {name: kept.get(name) or next(spare) for name in names}


def wrap(text: str, width: int, max_lines: int = 4) -> str:
    return textwrap.fill(
        printable(text), width, max_lines=max_lines, placeholder=" …", break_on_hyphens=False
    )


def in_legend(label: str) -> str:
    """Matplotlib leaves a label out if it starts with an underscore, as _mine.py does."""
    return f" {label}" if label.startswith("_") else label


def cut_note(limit: int, total: int, things: str) -> str:
    """The sentence to add to the note of a figure that stops at `limit` things, if it does."""
    return f" Only the first {limit} of {total:,} {things} are drawn." if total > limit else ""


def new_figure(
    title: str, note: str, records: Sequence[Record], height: float, without: Collection[str] = ()
) -> Figure:
    """`height` inches to draw in, below a title, a note and the settings that all cells share."""
    if for_paper():
        figure = Figure((COLUMN_WIDTH, height))
        figure.set_layout_engine("constrained", h_pad=0.03, w_pad=0.03)
        return figure
    common = joined(shared(records, [*without, "trials"]))
    subtitle = f"{wrap(note, 150)}\n{wrap(common, 130)}".strip()
    heading = 0.42 + LINE_HEIGHT * len(subtitle.splitlines())
    total = height + heading
    figure = Figure((WIDTH, total))
    figure.set_layout_engine("constrained", rect=(0, 0, 1, height / total), h_pad=0.06, w_pad=0.1)
    figure.set_label(title)
    figure.text(0.01, 1 - 0.08 / total, title, va="top", size=13, weight="bold")
    figure.text(0.01, 1 - 0.36 / total, subtitle, va="top", color=DENSE)
    return figure


def dense_line(axes: Axes, *, vertical: bool, name: str = "dense") -> None:
    draw = axes.axvline if vertical else axes.axhline
    draw(1, color=DENSE, linestyle="--", linewidth=1, label=in_legend(name))


def same_limits(panels: Sequence[Axes], axis: str) -> None:
    ends = [end for axes in panels for end in getattr(axes, f"get_{axis}lim")()]
    for axes in panels:
        axes.set(**{f"{axis}lim": (min(ends), max(ends))})


def legend_below(part: Figure | SubFigure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """In a paper: in as many columns as fit. The figure grows, so that no panel shrinks."""
    columns = max(1, (COLUMN_CHARACTERS + 7) // (max(map(len, labels)) + 7))
    part.legend(handles, labels, loc="outside lower center", ncols=columns)
    lines = sum(len(label.splitlines()) for label in labels) / columns
    whole = part.figure
    whole.set_figheight(whole.get_figheight() + 0.125 * max(0, lines - 2))


def write_values(axes: Axes, y: ArrayLike, texts: Sequence[str]) -> None:
    """In a column to the right of the panel, where they cover nothing."""
    column = axes.secondary_yaxis("right")
    column.set_yticks(y, texts)
    column.tick_params(length=0)
    column.spines["right"].set_visible(False)


def log_axis(axes: Axes, values: Sequence[float]) -> None:
    """A logarithmic x axis, with a tick at each of the rising `values` whose label has room."""
    min_ratio = (values[-1] / values[0]) ** (1 / (5 if for_paper() else 14))
    ticks = [values[0]]
    for value in values[1:]:
        if value >= min_ratio * ticks[-1]:
            ticks.append(value)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def whiskers(speedups: Sequence[Speedup]) -> list[list[float]]:
    """Intervals as the distances below and above the median that `errorbar` takes."""
    return [[s.median - s.low for s in speedups], [s.high - s.median for s in speedups]]


def save(figure: Figure, path: Path, description: str = "") -> None:
    """As a palette PNG, which is much smaller than a true-colour one."""
    buffer, info = io.BytesIO(), PngInfo()
    if description:
        info.add_text("Description", description)
    figure.savefig(buffer, format="png", dpi=100)
    image = Image.open(buffer).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE).save(path, optimize=True, pnginfo=info)


def export(figure: Figure, path: Path) -> None:
    """As PDF or SVG, by the suffix. With no date in it, it changes only if the figure does."""
    for axes in figure.axes:  # a panel in a column is lower than some labels are long
        if len(label := axes.get_ylabel()) > 23:
            axes.set_ylabel(wrap(label, 20, max_lines=3))
    buffer, date = io.BytesIO(), "CreationDate" if path.suffix == ".pdf" else "Date"
    figure.savefig(buffer, format=path.suffix[1:], metadata={date: None})
    path.write_bytes(buffer.getvalue())
