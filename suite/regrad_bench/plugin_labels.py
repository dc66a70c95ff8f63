"""What records call a plug-in: its text, with each path cut down to the file's name."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from regrad_bench.paths import typed_path
from regrad_bench.plugins import file_of

_PATH_SETTING = re.compile(r"(?<==)\s*((?:/|~/)[^,]*)")


class Labels:
    """For the texts of one grid. Files that share a name keep the folders that tell them apart."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._files: set[Path] = set()
        for text in texts:
            _with_paths(text, self._note)

    def of(self, text: str) -> str:
        return _with_paths(text, self._name)

    def _note(self, typed: str) -> str:
        self._files.add(_located(typed))
        return typed

    def _name(self, typed: str) -> str:
        parts = _located(typed).parts
        others = [file.parts for file in self._files if file.parts != parts]
        count = 1
        while any(other[-count:] == parts[-count:] for other in others):
            count += 1
        return Path(*parts[-count:]).as_posix()


def with_full_path(text: str) -> str:
    """The text of a plug-in, for a process with any working directory."""
    if (file := file_of(text)) is None:
        return text
    return f"{_located(file)}{text.strip().removeprefix(file)}"


def _located(typed: str) -> Path:
    path = typed_path(typed)
    return path.parent.resolve() / path.name  # a link keeps the name that was typed


def _with_paths(text: str, change: Callable[[str], str]) -> str:
    """Change the plug-in's file, and each setting that is an absolute path."""
    file = file_of(text) or ""
    rest = _PATH_SETTING.sub(lambda found: change(found[1].strip()), text.strip()[len(file) :])
    return (file and change(file)) + rest
