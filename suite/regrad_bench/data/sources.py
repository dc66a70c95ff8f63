"""From what the user typed to a data set."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from regrad_bench.core.paths import typed_path
from regrad_bench.core.privacy import encodable, folder_name
from regrad_bench.data.cache import origin_in_command
from regrad_bench.data.downloads import download_source
from regrad_bench.data.identity import DataIdentity, remember, remembered
from regrad_bench.data.idx import idx_source
from regrad_bench.data.image_folder import image_folder_source
from regrad_bench.data.loading import DataSource
from regrad_bench.data.plugin import plugin_source
from regrad_bench.data.splits import Data
from regrad_bench.errors import UserError, near_choices, unknown
from regrad_bench.plugins.labels import with_full_path
from regrad_bench.plugins.loading import (
    installed,
    load_installed,
    load_plugin,
    split_name,
    split_plugin,
)

DEFAULT_DATA = "fashion-mini"
ENTRY_POINTS = "regrad.data"
ARCHIVE_SUFFIXES = {".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"}
FOLDER_READERS = (idx_source, image_folder_source)
LAYOUTS = "a folder of IDX files, or a folder with one subfolder of images per class"


def _from_folder(label: str, folder: Path) -> DataSource:
    for reader in FOLDER_READERS:
        if source := reader(folder, label):
            return source
    if any(folder.glob("data_batch_*")) or any(folder.glob("cifar-*-py*")):
        raise UserError(
            f"{folder} holds CIFAR as pickles, which can run code and so are never read by path. "
            "Use --data cifar10 or --data cifar100."
        )
    raise UserError(f"Found no data set in {folder}. Pass {LAYOUTS}.")


# Each entry is called with its name.
NAMED: dict[str, Callable[[str], DataSource]] = {
    DEFAULT_DATA: partial(_from_folder, folder=Path(__file__).parent / "fashion_mini"),
    "mnist": partial(download_source, class_name="MNIST", side=28),
    "fashion-mnist": partial(download_source, class_name="FashionMNIST", side=28),
    "cifar10": partial(download_source, class_name="CIFAR10", side=32),
    "cifar100": partial(download_source, class_name="CIFAR100", side=32),
}


def data_names() -> list[str]:
    return list(dict.fromkeys([*NAMED, *sorted(installed(ENTRY_POINTS))]))


def data_plugin(source: str) -> str | None:
    """The plug-in's name, if the data comes from one."""
    if source in NAMED:
        return None
    in_file = split_plugin(source) is not None and not os.path.isdir(typed_path(source))  # noqa: PTH112 (never raises)
    return split_name(source)[0] if in_file or source in installed(ENTRY_POINTS) else None


def resolve_data(name_or_path: str | Path) -> DataSource:
    """Find and check a data set without loading it. A name wins over a folder of the same name."""
    source = _find(name_or_path)
    source.check()
    return source


@lru_cache(maxsize=1)
def load_data(source: str, size: int, token: str | None = None) -> Data:
    """The last set stays loaded, since the next cell most likely wants it too.

    Processes that give one `command_token` share the decoding of a streamed set from code.
    """
    return _load(_find(source), source, size, token)


def identify_data(source: str, size: int, token: str | None = None) -> DataIdentity:
    """Files that are as they were when they were last loaded are only listed, not read."""
    found = _find(source)
    known = remembered(found.origin, size) if found.origin else None
    return known or DataIdentity.of(_load(found, source, size, token))


def _load(found: DataSource, source: str, size: int, token: str | None) -> Data:
    if found.origin:
        remember(found.origin, size, data := found.load(size))
        return data
    if token:
        found = replace(found, origin=origin_in_command(with_full_path(source), token))
    return found.load(size)


def _find(name_or_path: str | Path) -> DataSource:
    if isinstance(name_or_path, str):
        if name_or_path in NAMED:
            return NAMED[name_or_path](name_or_path)
        if entry := installed(ENTRY_POINTS).get(name_or_path):
            return plugin_source(name_or_path, partial(load_installed, entry))
    if not name_or_path:
        raise unknown("data set", "", data_names())
    path = typed_path(name_or_path)
    try:
        if path.is_dir():
            return _from_folder(_label(path), path)
        if plugin := split_plugin(str(name_or_path)):
            return _from_file(*plugin)
        raise _not_a_folder(path) if path.exists() else _not_found(str(name_or_path), path)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _from_file(plugin: str, settings: str) -> DataSource:
    label = encodable(Path(plugin).name)
    if settings:
        raise UserError(
            f"A data set takes no settings, and {label} has {settings!r}. "
            "Write a function for each variant, so that records tell them apart."
        )
    return plugin_source(label, partial(load_plugin, plugin))


def _label(folder: Path) -> str:
    folder = folder.resolve()
    return folder_name(folder.parent if folder.name == "raw" else folder)


def _not_a_folder(path: Path) -> UserError:
    if path.suffix.lower() in ARCHIVE_SUFFIXES and "ubyte" not in path.name:
        return UserError(f"{path} is an archive. Unpack it, and pass the folder.")
    return UserError(f"{path} is a file. Pass {LAYOUTS}.")


def _not_found(typed: str, path: Path) -> UserError:
    if typed == path.name:  # a bare word: a mistyped name, or a mistyped folder in this one
        folders = [f"./{name}" for name in near_choices(typed, _subfolders(Path()))]
        return unknown("data set", typed, [*data_names(), *folders])
    missing = next(part for part in (path, *path.parents) if part.parent.exists())
    if not missing.parent.is_dir():
        return _not_a_folder(missing.parent)
    message = f"There is no folder {missing}."
    if near := near_choices(missing.name, _subfolders(missing.parent)):
        message += f" Did you mean {' or '.join(str(missing.parent / name) for name in near)}?"
    return UserError(message)


def _subfolders(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_dir()]
