"""Paths as users type them."""

import os
from pathlib import Path

_start: Path | None = None


def start_paths_in(folder: Path) -> None:
    """Enter the folder. Typed paths start there even after a plug-in has left it."""
    global _start
    os.chdir(folder)
    _start = Path.cwd()


def typed_path(text: str | os.PathLike[str]) -> Path:
    """With ~ expanded. A slip such as `~data/x` stays as it is, where Path.expanduser raises."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    return _start / path if _start and _start != Path.cwd() else path
