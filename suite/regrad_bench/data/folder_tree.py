"""The images below a folder. Each folder is listed once, when it is first asked about."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from regrad_bench.data.image_files import images_among
from regrad_bench.errors import UserError
from regrad_bench.records import RECORDS_FILE

JUNK_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}
BESIDE_RECORDS = {".lock", "report.md", "report.html"}


class Folder:
    def __init__(self, path: Path, is_link: bool = False) -> None:
        self.path, self.name, self.is_link = path, path.name, is_link

    @cached_property
    def _listing(self) -> tuple[bool, list[str], list["Folder"]]:
        with os.scandir(self.path) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        names = {entry.name for entry in entries}
        is_run = bool(names & BESIDE_RECORDS) if RECORDS_FILE in names else names == {".lock"}
        files, folders = [], []
        for entry in entries:
            if entry.name.startswith(".") or entry.name in JUNK_FOLDERS:
                continue
            if entry.is_dir():
                folders.append(Folder(Path(entry), entry.is_symlink()))
            elif entry.is_file():
                files.append(entry.path)  # text takes a fraction of a Path's memory
            elif entry.is_symlink() and not Path(entry).exists():
                raise UserError(
                    f"Cannot read {entry.path}: No such file or folder as "
                    f"{Path(entry).readlink()}, which it links to. Mend or remove the link."
                )
        return is_run, [] if is_run else images_among(files), folders

    @property
    def images(self) -> list[str]:
        """Those directly in it."""
        return self._listing[1]

    @cached_property
    def subfolders(self) -> list["Folder"]:
        """Without regrad's own output."""
        return [folder for folder in self._listing[2] if not folder._is_output]

    @cached_property
    def _is_output(self) -> bool:
        """A run, or a folder such as results/latest that has runs and no other images."""
        if self._listing[0]:
            return True
        below = [folder for folder in self._listing[2] if not folder.is_link]
        return any(folder._is_output for folder in below) and not self.count

    @cached_property
    def count(self) -> int:
        """Of the images that `walk` gives."""
        if self._listing[0]:
            return 0
        below = (folder.count for folder in self._listing[2] if not folder.is_link)
        return len(self.images) + sum(below)

    def walk(self, links: list["Folder"]) -> Iterator[str]:
        """The images at any depth, by name. Links to folders are not followed, but collected."""
        found: dict[str, Folder | None] = dict.fromkeys(self.images)
        found |= {os.path.join(self.path, each.name): each for each in self.subfolders}  # noqa: PTH118
        for path, folder in sorted(found.items()):
            if folder is None:
                yield path
            elif folder.is_link:
                links.append(folder)
            else:
                yield from folder.walk(links)
