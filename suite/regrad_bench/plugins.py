"""A user's own code, named as `mine.py:name`. Each process that needs the file runs it once."""

import re
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable
from functools import cache
from hashlib import md5
from importlib.metadata import EntryPoint, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from regrad_bench.errors import UserError, unknown

_PLUGIN = re.compile(r"(?P<plugin>(?P<file>.+?\.py)(?::(?P<name>[^:]*))?)(?::(?P<rest>.*))?", re.S)


def split_plugin(text: str) -> tuple[str, str] | None:
    """`mine.py:name:rest` as ("mine.py:name", "rest"); None if the text names no Python file."""
    found = _PLUGIN.fullmatch(text.strip())
    if found is None or "=" in found["file"].rpartition("/")[2]:  # a setting that ends in .py
        return None
    return found["plugin"], found["rest"] or ""


def load_plugin(plugin: str) -> Callable[..., Any]:
    """The class or function that `mine.py:name` names."""
    found = _PLUGIN.fullmatch(plugin)
    assert found
    file, name = found["file"], (found["name"] or "").strip()
    if not name:
        raise UserError(f"Name a class or function in {file}, as in {file}:MyName.")
    path = Path(file).expanduser()
    if not path.is_file():
        beside = sorted(map(str, path.parent.glob("*.py")))
        raise unknown("file", file, beside)
    if path.read_bytes().startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise UserError(f"{file} is saved as UTF-16, which Python cannot run. Save it as UTF-8.")
    try:
        defined = _run(path.resolve())
    except (Exception, SystemExit) as error:
        raise UserError(f"{file} fails when it is run: {type(error).__name__}: {error}") from error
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
    try:
        loaded = entry.load()
    except (Exception, SystemExit) as error:
        raise UserError(f"{what} fails to load: {type(error).__name__}: {error}") from error
    if not callable(loaded):
        raise UserError(f"{what} must be a class or function, not {type(loaded).__name__}.")
    return loaded


@cache
def _run(path: Path) -> dict[str, Any]:
    name = f"regrad_plugin_{md5(bytes(path), usedforsecurity=False).hexdigest()}"
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)  # dataclasses look their module up
    sys.path.append(str(path.parent))  # as a script does, it may import the files beside it
    spec.loader.exec_module(module)
    return vars(module)
