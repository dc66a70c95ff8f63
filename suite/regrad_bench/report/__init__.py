"""A run's summary, report and figures, made from its records alone."""

from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from regrad_bench.errors import MissingPackage, unknown
from regrad_bench.records import read_records
from regrad_bench.report.rule_labels import labelled, read_labels
from regrad_bench.report.sharing import shareable

__all__ = ["EXPORTS", "VERDICTS_FILE", "write_report"]

FIGURE_EXPORTS = ("pdf", "svg")
EXPORTS = (*FIGURE_EXPORTS, "latex")
VERDICTS_FILE = "verdicts.md"  # a reproduction's, beside its report
_PACKAGES = ("jinja2", "matplotlib", "pandas", "tabulate")


def write_report(folder: Path, exports: Collection[str] = ()) -> list[Path]:
    """Write `summary.csv`, `report.md`, `report.html` and the PNG figures beside the run's records.

    `exports` adds the figures as "pdf" or "svg", and the tables as "latex". What was exported
    before is drawn again, so that no file shows older figures. Gives the files' paths.
    """
    for export in exports:
        if export not in EXPORTS:
            raise unknown("export", export, EXPORTS)
    records = labelled(shareable(read_records(folder)), read_labels(folder))

    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise MissingPackage(
            f"No report was drawn, for want of {', '.join(missing)}. The records are in {folder}: "
            "run `regrad report` on that folder where regrad is installed."
        )

    # Not at the top: `--help`, `compare` and `load_run` use this package, and draw nothing.
    from regrad_bench.report.figures import FIGURES, write_figures
    from regrad_bench.report.html import render_html
    from regrad_bench.report.latex import render_latex
    from regrad_bench.report.markdown import render_markdown
    from regrad_bench.report.staging import staged
    from regrad_bench.report.summary import write_summary

    exported = _exported(folder, FIGURES)
    exports = {*exports, *exported.values()}
    with staged(folder, replacing=[*FIGURES, *exported]) as stage:
        write_summary(records, stage / "summary.csv")
        figures = write_figures(records, stage, [f for f in FIGURE_EXPORTS if f in exports])
        pages = {
            "report.md": render_markdown(records, figures),
            "report.html": render_html(records, figures, stage),
            **(render_latex(records) if "latex" in exports else {}),
        }
        for name, text in pages.items():
            (stage / name).write_text(text, encoding="utf-8")
        return sorted(folder / path.name for path in stage.iterdir())


def _exported(folder: Path, figures: Collection[str]) -> dict[str, str]:
    """The exports that are in the folder, each with its format."""
    from regrad_bench.report.latex import FILES

    found = {path.name: "latex" for path in folder.glob("*.tex") if FILES.fullmatch(path.name)}
    for suffix in FIGURE_EXPORTS:
        paths = ((folder / name).with_suffix(f".{suffix}") for name in figures)
        found |= {path.name: suffix for path in paths if path.is_file()}
    return found
