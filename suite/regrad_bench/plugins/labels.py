"""What records call a plug-in: its text, with no credential and each path cut down to a name."""

from collections.abc import Callable, Iterable
from pathlib import Path

from regrad_bench.core.paths import typed_path
from regrad_bench.core.privacy import folder_name, is_secret
from regrad_bench.core.private_settings import Aliases, with_values
from regrad_bench.plugins.loading import file_of


class Labels:
    """For the texts of one grid. Files that share a name keep the folders that tell them apart."""

    def __init__(self, texts: Iterable[str]) -> None:
        texts = list(texts)
        self._files: set[Path] = set()
        for text in texts:
            _with_paths(text, self._note)
        self._aliases = Aliases(_with_paths(text, self._name) for text in texts)

    def of(self, text: str) -> str:
        return self._aliases.of(_with_paths(text, self._name))

    def _note(self, typed: str) -> str:
        self._files.add(_located(typed))
        return typed

    def _name(self, typed: str) -> str:
        file = _located(typed)
        parts, others = file.parts, [other.parts for other in self._files if other != file]
        count = 1
        while any(other[-count:] == parts[-count:] for other in others):
            count += 1
        folders = [*reversed(file.parents), file][-count:]
        names = [folder_name(folder) for folder in folders if folder.name]
        if "~" in names:  # a user's name would have told it apart
            number = sorted(self._files).index(file) + 1
            names[names.index("~")] = f"home{number}"
        return "/".join(names)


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

    def setting(name: str, value: str) -> str:
        is_path = value.startswith(("/", "~/")) and not is_secret(name, value)
        return change(value) if is_path else value

    file = file_of(text) or ""
    return (file and change(file)) + with_values(text.strip()[len(file) :], setting)
