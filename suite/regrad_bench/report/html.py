"""report.html: the whole report in one file that fetches nothing.

A header sorts its column, with missing values last. The filter keeps the rows that have every word.
"""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import jinja2

from regrad_bench.records import Record
from regrad_bench.report.overview import TITLE, common_settings, environments, headline
from regrad_bench.report.tables import MISSING, tables

PAGE = files("regrad_bench.report") / "page"


def render_html(records: Sequence[Record], figures: Mapping[str, str], folder: Path) -> str:
    """`figures` gives each figure's title by the name of its PNG file in `folder`."""
    template, css, script = (
        (PAGE / name).read_text(encoding="utf-8")
        for name in ("report.html.jinja", "report.css", "tables.js")
    )
    return jinja2.Template(
        template,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).render(
        title=TITLE,
        headline=headline(records),
        common=common_settings(records),
        tables=tables(records),
        missing=MISSING,
        figures={title: _base64((folder / name).read_bytes()) for name, title in figures.items()},
        environments=environments(records),
        css=css,
        script=script,
        css_hash=_base64(sha256(css.encode()).digest()),
        script_hash=_base64(sha256(script.encode()).digest()),
    )


def _base64(data: bytes) -> str:
    return b64encode(data).decode()
