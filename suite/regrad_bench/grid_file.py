"""A grid's file as tables, or a message that says what an editor has done to it."""

import io
import json
import re
import tomllib
from pathlib import Path
from typing import Any

from regrad_bench.errors import UserError

MAX_BYTES = 2**20
BACKSLASH_ADVICE = "Write paths with forward slashes."

_CAUSES = {
    "[“”„‘’]": 'It has curly quotes: type straight ones, as in "mlp".',
    "[\u00a0\u200b\u202f\ufeff]": "It has a no-break or invisible space: type the line again.",
    r"\\": f"Within double quotes, a backslash starts an escape. {BACKSLASH_ADVICE}",
}


def read_tables(path: Path, name: str) -> dict[str, Any]:
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise UserError(f"Grid {name} is larger than the limit of 1 MiB.")
    try:
        # UTF-8, 16 or 32, with or without a BOM, and any kind of line end.
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeError as error:
        raise UserError(
            f"Grid {name} is not saved as UTF-8, but perhaps as Windows' ANSI. Save it as UTF-8."
        ) from error
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        message = f"Grid {name} cannot be read as TOML: {error}. {_cause(text, str(error))}"
        raise UserError(message.strip()) from error


def _cause(text: str, complaint: str) -> str:
    at = re.search(r"at line (\d+)", complaint)
    line = text.split("\n")[int(at[1]) - 1 if at else -1].partition("#")[0]
    return next((cause for sign, cause in _CAUSES.items() if re.search(sign, line)), "")
