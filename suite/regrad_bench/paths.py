"""Paths as users type them."""

import os
from pathlib import Path


def typed_path(text: str | os.PathLike[str]) -> Path:
    """With ~ expanded. A slip such as `~data/x` stays as it is, where Path.expanduser raises."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
