"""A user's own code: `mine.py:name`, or an entry point. Each process runs a file once."""

import re
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from importlib.util import decode_source
from pathlib import Path
from typing import Any

import torch

from regrad_bench.core.paths import typed_path
from regrad_bench.errors import UserError, unknown
from regrad_bench.plugins import modules
from regrad_bench.plugins.sibling_imports import importing_from, is_sibling

_PLUGIN = re.compile(r"(?P<plugin>(?P<file>.+?\.py)(?::(?P<name>[^:]*))?)(?::(?P<rest>.*))?", re.S)

_packages: set[str] = set()  # those of the entry points in use


def split_plugin(text: str) -> tuple[str, str] | None:
    """`mine.py:name:rest` as ("mine.py:name", "rest"); None if the text names no Python file."""
    found = _PLUGIN.fullmatch(text.strip())
    if found is None or "=" in found["file"].rpartition("/")[2]:  # a setting that ends in .py
        return None
    return found["plugin"], found["rest"] or ""


def split_name(text: str) -> tuple[str, str]:
    """The name of a built-in or a plug-in, and the settings after it."""
    name, rest = split_plugin(text) or text.partition(":")[::2]
    return name.strip(), rest.strip()


def file_of(text: str) -> str | None:
    """The Python file that the text starts with, as typed."""
    found = _PLUGIN.fullmatch(text.strip())
    return found["file"] if found and split_plugin(text) else None


def find_plugin(kind: str, name: str, built_in: Collection[str]) -> Callable[..., Any]:
    """The "task", "model", "rule" or "method" of a name that is not built in."""
    if split_plugin(name):
        return load_plugin(name)
    entries = installed(group_of(kind))
    if name not in entries:
        raise unknown(kind, name, dict.fromkeys([*built_in, *entries]))
    return load_installed(entries[name])


def plugin_name(kind: str, text: str, built_in: Collection[str]) -> str | None:
    """The plug-in's name, unless the text is that of something built in."""
    name = split_name(text)[0]
    if name in built_in:
        return None
    return name if split_plugin(text) or name in installed(group_of(kind)) else None


def group_of(kind: str) -> str:
    return f"regrad.{kind}s"


def call_plugin(where: str, builder: Callable[..., Any], settings: Mapping[str, Any]) -> Any:
    try:
        with threads_kept():
            return builder(**settings)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{where}: {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """Its type and message, and the last line of a plug-in's code that it came through."""
    return f"{type(error).__name__}: {error}{user_line(error)}"


def user_line(error: BaseException) -> str:
    """Such as " (mine.py, line 3)"; empty if the error came through no plug-in."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = str(frame.f_globals.get("__name__"))
        own = module.startswith(modules.PREFIX) or module.partition(".")[0] in _packages
        if own or is_sibling(frame.f_globals):
            place = f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return place


def load_plugin(plugin: str) -> Callable[..., Any]:
    """The class or function that `mine.py:name` names."""
    found = _PLUGIN.fullmatch(plugin)
    assert found
    file, name = found["file"], (found["name"] or "").strip()
    if not name:
        raise UserError(f"Name a class or function in {file}, as in {file}:MyName.")
    path = typed_path(file)
    if not path.is_file():
        beside = sorted(map(str, path.parent.glob("*.py")))
        raise unknown("file", file, beside)
    try:
        decode_source(path.read_bytes())
    except (SyntaxError, UnicodeError) as error:
        raise UserError(f"Python cannot decode {file}: {error}. Save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    try:
        with _threads_and_seed_kept(), importing_from((path := path.resolve()).parent):
            defined = vars(modules.import_file(path))
    except (Exception, SystemExit) as error:
        raise UserError(f"{file} fails when it is run: {describe_error(error)}") from error
    choices = [key for key, value in defined.items() if callable(value)]
    if name not in choices:
        raise unknown(f"class or function in {file}:", name, choices)
    return defined[name]


def installed(group: str) -> dict[str, EntryPoint]:
    """The entry points of a group by name. None is loaded, so a broken one does no harm here."""
    return {entry.name: entry for entry in entry_points(group=group)}


def load_installed(entry: EntryPoint) -> Callable[..., Any]:
    """The class or function that an entry point names."""
    what = f"The plug-in '{entry.name}' ({entry.value}, in {entry.group})"
    if rivals := {e.value for e in entry_points(group=entry.group, name=entry.name)} - {
        entry.value
    }:
        raise UserError(f"{what} shares its name with {min(rivals)}. Uninstall one of them.")
    _packages.add(entry.module.partition(".")[0])
    try:
        with _threads_and_seed_kept():
            loaded = entry.load()
    except (Exception, SystemExit) as error:
        raise UserError(f"{what} fails to load: {describe_error(error)}") from error
    if not callable(loaded):
        raise UserError(f"{what} must be a class or function, not {type(loaded).__name__}.")
    return loaded


@contextmanager
def threads_kept() -> Iterator[None]:
    """Scripts often set torch's threads, but a record states its own."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


@contextmanager
def _threads_and_seed_kept() -> Iterator[None]:
    with threads_kept(), torch.random.fork_rng(devices=[]):
        yield
