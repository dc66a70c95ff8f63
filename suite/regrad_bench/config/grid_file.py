"""A grid's file as tables, or a message that says where it cannot be read."""

import io
import json
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from regrad_bench.errors import UserError

MAX_BYTES = 2**20
BACKSLASH_ADVICE = "Write paths with forward slashes."


def read_tables(path: Path, name: str) -> dict[str, Any]:
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise UserError(f"Grid {name} is larger than the limit of 1 MiB.")
    try:
        # UTF-8, 16 or 32, with or without a BOM, and any kind of line end. No code page is guessed.
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeError as error:
        raise UserError(f"Grid {name} is not in UTF-8 or UTF-16. Save it as UTF-8.") from error
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"Grid {name} cannot be read as TOML: {error}.{_character(text, str(error))} "
            f"Text goes in straight quotes. {BACKSLASH_ADVICE}"
        ) from error


def _character(text: str, complaint: str) -> str:
    """Names the one that the parser stopped at, which may look like another, or like nothing."""
    if not (at := re.search(r"at line (\d+), column (\d+)", complaint)):
        return ""
    found = text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :][:1]
    return (
        f" There it has {found!r}, {unicodedata.name(found, 'a control character').lower()}."
        if found
        else ""
    )
